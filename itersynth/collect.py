"""Filling OUT/episodes.jsonl, for rollout.py and eval.py. The same command carries on where it stopped."""

import gc
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from itersynth.distributed import Ranks
from itersynth.episode import Episode, Question, Turn, read_episodes
from itersynth.errors import Outage
from itersynth.metrics import episode_stats
from itersynth.records import json_lines
from itersynth.report import write_report
from itersynth.run_folder import lock_run_folder
from itersynth.runner import Runner, question_jobs
from itersynth.settings import CollectFlags
from itersynth.storage import FORMAT, append_line, atomic, digest, drop_torn_line, read_json, write_json

MAX_FAILED_IN_A_ROW = 32


def collect(
    settings: CollectFlags, ranks: Ranks, questions: list[Question], on_turn: Callable[[Turn], None] | None = None
) -> dict[str, Any]:
    """Run each question `group_size` times, and return the summary."""
    gc.collect()  # the model of an earlier run, which a cycle may still hold
    runner = Runner(settings, ranks)
    policy = runner.open("model")
    with lock_run_folder(settings, ranks, runner.fingerprints | {"data": digest(questions)}) as out:
        path, lock = out / "episodes.jsonl", FileLock(out / ".episodes.lock")
        jobs = {(j.question.id, j.sample): j for j in question_jobs(questions, settings.group_size, settings.seed)}
        ends = ranks.on_rank_zero(lambda: _tidy(path, list(jobs)) if path.exists() else {})
        # Second tries come last, and prove no outage: a server may refuse some questions for ever.
        untried, failed = ([job for key, job in jobs.items() if ends.get(key) == end] for end in (None, "failed"))
        mine = [*ranks.my_slice(untried), *ranks.my_slice(failed)]
        if done := len(ends) - len(failed):
            ranks.print(f"{done} of {len(jobs)} episodes are already done")

        progress = ranks.progress(len(mine), "episode", hidden=bool(on_turn))
        failed_in_a_row = 0

        def store(episode: Episode) -> None:
            nonlocal failed_in_a_row
            with lock:
                append_line(path, episode.to_record(settings.keep_tokens))
            progress.update()
            if (episode.question.id, episode.sample) not in ends:
                failed_in_a_row = failed_in_a_row + 1 if episode.end == "failed" else 0
            if failed_in_a_row == MAX_FAILED_IN_A_ROW:
                raise Outage(f"{episode.error}. What is finished is saved; run the same command to go on")

        ranks.on_all_ranks(lambda: runner.run(policy, mine, on_turn=on_turn or (lambda turn: None), on_episode=store))
        progress.close()
        cost = runner.take_cost()

        def finish() -> dict[str, Any]:
            _tidy(path, list(jobs))
            judge = "rule (exact match)" if settings.judge == "rule" else settings.judge_api_model or settings.judge
            summary: dict[str, Any] = {"format": FORMAT} | episode_stats(read_episodes(path))
            summary |= {"agent": settings.agent, "model": settings.api_model or settings.model, "judge": judge}
            summary |= {"search": settings.search, "tools": list(runner.tools.signatures)}
            earlier = read_json(out / "summary.json")["cost"] if (out / "summary.json").exists() else {}
            summary["cost"] = dict(cost + Counter(earlier))
            write_json(out / "summary.json", summary)
            write_report(out)
            if summary["endings"]["failed"] == len(jobs):
                raise Outage(f"every episode failed: {next(read_episodes(path)).error}")
            return summary

        return ranks.on_rank_zero(finish)


def _tidy(path: Path, order: list[tuple[str, int]]) -> dict[tuple[str, int], str]:
    """Keep each episode's last whole line, in the order of the questions. Return how each one ended."""
    drop_torn_line(path)
    with path.open("rb") as file:
        starts = [file.tell() - len(line) for line in iter(file.readline, b"")]
        start_of, ends = {}, {}
        for row, record in json_lines(path, limit=None):
            key = record["question_id"], record["sample"]
            start_of[key], ends[key] = starts[row - 1], record["end"]
        with atomic(path) as scratch, scratch.open("wb") as tidy:
            for key in filter(ends.__contains__, order):
                file.seek(start_of[key])
                tidy.write(file.readline())
    return ends


def describe(summary: dict[str, Any]) -> str:
    lines = ["Episodes: " + ", ".join(f"{n} {end}" for end, n in summary["endings"].items() if n)]
    if summary["accuracy"] is not None:
        low, high = summary["interval"]
        lines.append(
            f"Accuracy {summary['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) "
            f"on {summary['questions']} questions; judge: {summary['judge']}"
        )
    if (k := len(summary["pass_at"])) > 1:
        lines.append(f"pass@{k} {summary['pass_at'][k]:.1%}")
    if summary["cost"]:
        lines.append("Cost: " + ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in summary["cost"].items()))
    if summary["endings"]["failed"]:
        lines.append("Failed episodes are left out of the score. Run the same command to try them again.")
    return "\n".join(lines)
