"""Running the project's own scripts for the experiments.

A finished run is kept, so an experiment can carry on.
"""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from itersynth.files.records import json_lines
from itersynth.files.storage import read_json

RUNS = Path("runs/claims")
AGENTS = ("itersynth", "iterresearch", "react")
SEEDS = range(1, 7)
TEACHER = "rollout --model teacher --prompts brief --results 3"


def _run(name: str, command: str) -> None:
    # After any other command, the script resumes the run or refuses it.
    done = RUNS / name / "command.txt"
    if not done.exists() or done.read_text() != command:
        sys.argv = [*command.split(), "--out", str(RUNS / name)]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module(sys.argv[0]).main()
        done.write_text(command)
        print("finished", name, file=sys.stderr)


def run(commands: Mapping[str, str]) -> None:
    """Each command writes to the folder that is its key."""
    os.environ["OMP_NUM_THREADS"] = "1"  # a core for each run
    with ProcessPoolExecutor(int(os.environ.get("JOBS", 2))) as pool:
        list(pool.map(_run, commands, commands.values()))


def seeded(arms: Mapping[str, str], seeds: Sequence[int] = SEEDS) -> dict[str, str]:
    """A run in ARM/SEED for each arm and seed."""
    return {
        f"{arm}/{s}": f"{line.replace('SEED', str(s))} --seed {s}"
        for s in seeds
        for arm, line in arms.items()
    }


def score(arms: Iterable[str], flags: str = "", seeds: Sequence[int] = SEEDS) -> None:
    """Evaluate each arm's models, in ARM-eval."""
    run(
        seeded(
            {f"{arm}-eval": f"eval --model {RUNS}/{arm}/SEED/final {flags}" for arm in arms}, seeds
        )
    )


def metrics(name: str) -> list[dict[str, Any]]:
    return [row for _, row in json_lines(RUNS / name / "metrics.jsonl")]


def summary(name: str) -> dict[str, Any]:
    return read_json(RUNS / name / "summary.json")


def scored(arm: str, seeds: Sequence[int] = SEEDS) -> list[float]:
    return [summary(f"{arm}/{seed}")["accuracy"] for seed in seeds]
