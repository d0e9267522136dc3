"""Running an experiment over its seeds, and keeping each seed's figures in experiments/results.

NAME.json holds each arm's accuracies, from 0 to 1, in the order of the seeds. NAME-other.json
holds any other figure in the same way, under "ARM: FIGURE".
"""

import contextlib
import io
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from itersynth.episode import Episode
from itersynth.files.storage import read_json, write_text

RESULTS = Path(__file__).with_name("results")

Arms = dict[str, list[Episode]]  # the held-out episodes of each arm, for one seed
Scores = dict[str, list[float]]  # a figure for each seed, in order


class Experiment(NamedTuple):
    run: Callable[[int], Arms]  # of a seed
    seeds: range
    minutes: int  # for all of them, on two cores
    figures: Mapping[str, Callable[[Episode], float]] = {}  # to average, beside accuracy


def files(name: str) -> tuple[Path, Path]:
    return RESULTS / f"{name}.json", RESULTS / f"{name}-other.json"


def read_scores(name: str) -> Scores:
    scores: Scores = {}
    for path in filter(Path.exists, files(name)):
        scores |= read_json(path)
    return scores


def fill(name: str, experiment: Experiment) -> None:
    """Run the seeds that have no scores yet. Each is saved as it comes."""
    scores = read_scores(name)
    done = min(map(len, scores.values()), default=0)
    seeds = experiment.seeds[done:]

    os.environ["OMP_NUM_THREADS"] = "1"  # a core for each seed
    with ProcessPoolExecutor(int(os.environ.get("JOBS", 2)), max_tasks_per_child=1) as pool:
        for seed, figures in zip(seeds, pool.map(partial(measure, experiment), seeds), strict=True):
            for key, value in figures.items():
                scores[key] = [*scores.get(key, [])[:done], value]
            done += 1
            write_scores(name, scores)
            print(f"{name}: seed {seed} is done, {done} of {len(experiment.seeds)}", flush=True)


def measure(experiment: Experiment, seed: int) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        arms = experiment.run(seed)

    figures = {}
    for arm, episodes in arms.items():
        figures[arm] = fmean(bool(episode.correct) for episode in episodes)
        for name, figure in experiment.figures.items():
            figures[f"{arm}: {name}"] = fmean(map(figure, episodes))
    return {key: round(value, 3) for key, value in figures.items()}


def write_scores(name: str, scores: Scores) -> None:
    accuracies, others = files(name)
    for path, other in [(others, True), (accuracies, False)]:
        keys = [key for key in scores if (": " in key) == other]
        lines = [f"  {json.dumps(key)}: {json.dumps(scores[key])}" for key in keys]
        if lines:
            write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
