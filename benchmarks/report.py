"""The report's size, and its time to write and to open, for runs that are large in each way.

    python -m benchmarks.report RUN

RUN is a finished default job. It needs pip install ".[test]", and chromium on the PATH.
"""

import random
import shutil
import string
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from benchmarks.system import long_episodes
from benchmarks.workload import clock
from itersynth.advantages import ALGORITHMS
from itersynth.episode import Episode
from itersynth.files.records import json_lines
from itersynth.files.storage import write_json, write_lines
from itersynth.questions import load_questions
from itersynth.report.write import write_report
from itersynth.run.episodes import read_episodes, to_record
from itersynth.run.metrics import breakdown, episode_stats
from itersynth.settings import Settings


def evaluation(out: Path, episodes: Iterable[Episode]) -> Path:
    write_lines(out / "episodes.jsonl", map(to_record, episodes))
    summary = episode_stats(read_episodes(out / "episodes.jsonl")) | breakdown([], [])
    write_json(out / "summary.json", summary | {"judge": "rule", "cost": {}})
    write_json(out / "settings.json", {"settings": {"agent": "itersynth"}})
    return out


def with_long_questions(episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Each of 600 characters, as BrowseComp's are, and of random ones, which pack worst."""
    rng = random.Random(0)
    for i, episode in enumerate(episodes):
        text = "".join(rng.choices(string.ascii_lowercase + " " * 5, k=600))
        episode.question = episode.question._replace(id=str(i), text=text)
        yield episode


def longer_training(out: Path, run: Path, steps: int) -> Path:
    """The run's steps over and over, with an evaluation after every twentieth."""
    first, *rows = (row for _, row in json_lines(run / "metrics.jsonl"))
    repeated = [first]
    for kind in ("episodes", "held-out"):
        (out / kind).mkdir(parents=True)
    (out / "held-out/step-0.jsonl").symlink_to(run / "held-out/step-0.jsonl")

    for step, row in enumerate(islice(cycle(rows), steps), 1):
        row = rows[-1] if step % 20 == 0 else row
        repeated.append(row | {"step": step})
        for kind in ("episodes", "held-out"):
            (out / kind / f"step-{step}.jsonl").symlink_to(run / kind / f"step-{row['step']}.jsonl")

    write_lines(out / "metrics.jsonl", repeated)
    shutil.copy(run / "settings.json", out)
    return out


def show(page: Any, address: str) -> None:
    page.goto(address)
    page.wait_for_selector("main[data-address]")


def main(run: Path, scratch: Path) -> None:
    questions = [q for split in ("train", "test") for q in load_questions(Settings(), split)]
    held_out = list(read_episodes(run / "held-out/step-0.jsonl"))
    many = with_long_questions(islice(cycle(held_out), 50_000))
    runs = {
        "the default job": shutil.copytree(run, scratch / "default"),
        "1,000 steps": longer_training(scratch / "steps", run, 1000),
        "50,000 episodes": evaluation(scratch / "many", many),
        "500 episodes of 30 long rounds": evaluation(scratch / "long", long_episodes(500, 30)),
    }

    for name, out in runs.items():
        seconds = clock(partial(write_report, out, questions, ALGORITHMS["rdpo"]))
        file = out / "report.html"
        print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, written in {seconds:.1f} s")

        with sync_playwright() as playwright:
            quiet = ["--disable-background-networking", "--disable-component-update"]
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=quiet
            )
            for view in ("overview", "episodes", "episode&row=0"):
                page = browser.new_page()
                seconds = clock(partial(show, page, f"{file.as_uri()}#view={view}"))
                print(f"  opens at {view} in {seconds:.2f} s")
                page.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
