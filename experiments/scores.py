"""Running arms over seeds. Each score is saved as it comes, so the work can go on elsewhere."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from experiments.hard import world_files
from experiments.runs import RUNS
from itersynth.files.storage import read_json, write_text

RESULTS = Path(__file__).with_name("results")


class Figures(NamedTuple):
    accuracy: float  # from 0 to 1
    tokens: float  # of an episode's prompts and replies


Arm = Callable[[int, Path], Figures]  # of a seed, and a folder to work in
Scores = dict[str, list[float]]  # arm → a figure for each seed, in order


def read_scores(name: str) -> Scores:
    path = RESULTS / f"{name}.json"
    return read_json(path) if path.exists() else {}


def fill(name: str, arms: Mapping[str, Arm], seeds: Sequence[int]) -> None:
    """Run what results/NAME.json and NAME-tokens.json lack, a seed at a time."""
    scores = read_scores(name)
    tokens = read_scores(f"{name}-tokens")
    todo = [
        (arm, seed) for i, seed in enumerate(seeds) for arm in arms if i >= len(scores.get(arm, ()))
    ]

    world_files()
    os.environ["OMP_NUM_THREADS"] = "1"  # a core for each run
    with ProcessPoolExecutor(int(os.environ.get("JOBS", 2)), max_tasks_per_child=1) as pool:
        running = [
            pool.submit(_quietly, arms[arm], seed, RUNS / name / arm / str(seed))
            for arm, seed in todo
        ]
        for (arm, seed), run in zip(todo, running, strict=True):
            figures = run.result()
            print(f"{name}: {arm}, seed {seed}: {figures.accuracy:.1%}", flush=True)
            scores.setdefault(arm, []).append(figures.accuracy)
            tokens.setdefault(arm, []).append(round(figures.tokens, 1))
            _write(f"{name}-tokens", tokens)
            _write(name, scores)


def _quietly(arm: Arm, seed: int, out: Path) -> Figures:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return arm(seed, out)


def _write(name: str, scores: Scores) -> None:
    """An arm a line."""
    lines = [f"  {json.dumps(arm)}: {json.dumps(values)}" for arm, values in scores.items()]
    write_text(RESULTS / f"{name}.json", "{\n" + ",\n".join(lines) + "\n}\n")
