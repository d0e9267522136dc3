"""Filling OUT/episodes.jsonl, for rollout.py and eval.py: play what is missing, judge what is unjudged, summarise.

The same command carries on where it stopped.
"""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from itersynth.cost import total_cost
from itersynth.diagnosis import check_verdicts
from itersynth.distributed import Ranks
from itersynth.episode import Episode, Question, Turn, read_episodes
from itersynth.episode_file import Key, Line, put_in_order, read_lines
from itersynth.errors import Outage, ServiceDown, Unreachable
from itersynth.metrics import episode_stats
from itersynth.policy import PolicyOrTeacher
from itersynth.report import write_report
from itersynth.run_folder import from_first_release, lock_run_folder, read_anew
from itersynth.runner import Runner, question_jobs
from itersynth.settings import CollectFlags
from itersynth.standard_scores import standard_scores
from itersynth.storage import FORMAT, append_line, digest, read_json, write_json, write_lines
from itersynth.verdicts import RULE, Verdicts, broke_off, judge_name

MAX_FAILED_IN_A_ROW = 32


def collect(
    settings: CollectFlags, ranks: Ranks, questions: list[Question], on_turn: Callable[[Turn], None] | None = None
) -> dict[str, Any]:
    """Run each question `group_size` times, and return the summary."""
    gc.collect()  # the model of an earlier run, which a cycle may still hold
    run = Collection(settings, ranks, questions)
    # A new run shows that it can start before it makes a folder. An old one may need nothing but its judge.
    policy = None if run.path.exists() else run.open_policy()
    fingerprints = run.runner.fingerprints | {"data": digest(questions)}
    with lock_run_folder(settings, ranks, fingerprints, run.carry_over) as out:
        run.runner.services.counts.keep_in(out / ".cost" / f"rank-{ranks.rank}.jsonl")
        ranks.on_all_ranks(partial(run.play, ranks.on_rank_zero(run.lines), policy, on_turn))
        lines = ranks.on_rank_zero(run.lines)
        due = ranks.on_rank_zero(lambda: run.unjudged(lines))
        errors = [error for share in ranks.on_all_ranks(partial(run.judge, due)) for error in share]
        return ranks.on_rank_zero(lambda: run.finish(lines, dict(errors)))


class Collection:
    def __init__(self, settings: CollectFlags, ranks: Ranks, questions: list[Question]) -> None:
        self.settings, self.ranks, self.questions = settings, ranks, questions
        self.out = Path(settings.out)
        self.path, self.lock = self.out / "episodes.jsonl", FileLock(self.out / ".episodes.lock")
        self.runner = Runner(settings, ranks, check=False)
        self.verdicts = Verdicts(self.out, judge_name(vars(settings), self.runner.fingerprints))
        jobs = question_jobs(questions, settings.group_size, settings.seed)
        self.jobs = {(job.question.id, job.sample): job for job in jobs}
        self.failed_in_a_row = 0

    def open_policy(self) -> PolicyOrTeacher:
        self.runner.check()
        return self.runner.open("model")

    def lines(self) -> list[Line]:
        return read_lines(self.path, list(self.jobs)) if self.path.exists() else []

    def carry_over(self, before: dict[str, Any]) -> set[str]:
        """Another judge may take over, and more questions may follow those that are there."""
        free = {"judge", "judge_api_model", "rubrics"}
        if before["contents"]["data"] == digest(self.questions[: before["settings"]["limit"] or None]):
            free |= {"data", "limit"}
        if not from_first_release(before):
            return free

        # Release 0.1.0 kept verdicts only in the episodes, and the cost only in the summary.
        stored = [line.episode for line in self.lines()]
        now = {question.id: question._replace(hops=()) for question in self.questions}
        if all(e.question.id in now and e.question.text == now[e.question.id].text for e in stored):
            free |= read_anew(self.settings, before)
        earlier = Verdicts(self.out, judge_name(before["settings"], before["contents"]))
        if "data" in free:
            earlier.begin_with(episode for episode in stored if episode.question == now[episode.question.id])
        if (self.out / "summary.json").exists() and not (self.out / ".cost").exists():
            write_lines(self.out / ".cost" / "earlier.jsonl", [read_json(self.out / "summary.json")["cost"]])
        return free

    def play(self, lines: list[Line], policy: PolicyOrTeacher | None, on_turn: Callable[[Turn], None] | None) -> None:
        """This rank's share of the episodes that are missing or broke off."""
        stored = {line.key: line.episode for line in lines}
        untried = [job for key, job in self.jobs.items() if key not in stored]
        again = [job for key, job in self.jobs.items() if key in stored and broke_off(stored[key])]
        if done := len(stored) - len(again):
            self.ranks.print(f"{done} of {len(self.jobs)} episodes are already played")
        # Second tries come last, and prove no outage: a server may refuse some questions for ever.
        if not (mine := [*self.ranks.my_slice(untried), *self.ranks.my_slice(again)]):
            return

        def store(episode: Episode) -> None:
            episode.correct = self.verdicts.of(episode)
            with self.lock:
                append_line(self.path, episode.to_record(self.settings.keep_tokens))
            progress.update()
            if (episode.question.id, episode.sample) not in stored:
                self._stop_on_a_streak(episode.error)

        policy = policy or self.open_policy()
        with self.ranks.progress(len(mine), "episode", hidden=bool(on_turn)) as progress:
            self.runner.run(policy, mine, outcome=False, on_turn=on_turn or (lambda turn: None), on_episode=store)

    def unjudged(self, lines: list[Line]) -> list[Episode]:
        """One episode for each answer that the judge has yet to see."""
        self.verdicts.load()
        due = filter(self.verdicts.is_due, map(self._with_present_gold, lines))
        return list({(episode.question.id, episode.answer): episode for episode in due}.values())

    def _with_present_gold(self, line: Line) -> Episode:
        return replace(line.episode, question=self.jobs[line.key].question)

    def judge(self, due: list[Episode]) -> list[tuple[tuple[str, str | None], str]]:
        """Ask about this rank's share. Return each question and answer that got no verdict, with the reason."""
        errors, mine = [], self.ranks.my_slice(due)
        self.failed_in_a_row = 0

        async def ask(episode: Episode) -> None:
            try:
                correct = await self.runner.judge.outcome(episode)
            except ServiceDown as error:
                errors.append(((episode.question.id, episode.answer), str(error)))
                self._stop_on_a_streak(str(error) if isinstance(error, Unreachable) else "")
            else:
                self.failed_in_a_row = 0
                with self.lock:
                    self.verdicts.add(episode, correct)
            progress.update()

        with self.ranks.progress(len(mine), "verdict") as progress:
            self.runner.work_through(mine, ask)
        return errors

    def _stop_on_a_streak(self, error: str) -> None:
        self.failed_in_a_row = self.failed_in_a_row + 1 if error else 0
        if self.failed_in_a_row == MAX_FAILED_IN_A_ROW:
            raise Outage(f"{error}. What is finished is saved; run the same command to go on")

    def finish(self, lines: list[Line], errors: dict[tuple[str, str | None], str]) -> dict[str, Any]:
        """Write the verdicts into the episodes, and then the summary."""
        self.verdicts.load()
        edits: dict[Key, dict[str, Any]] = {}
        for line in {line.key: line for line in lines}.values():
            episode = self._with_present_gold(line)
            fields: dict[str, Any] = {"correct": self.verdicts.of(episode)}
            if self.verdicts.is_due(episode):
                fields |= {"end": "failed", "error": errors[episode.question.id, episode.answer]}
            elif episode.end == "failed" and not broke_off(episode):  # it was void for lack of this verdict
                fields |= {"end": "forced" if line.rounds > self.settings.max_rounds else "answered", "error": ""}
            if any(getattr(episode, name) != value for name, value in fields.items()):
                edits[line.key] = fields
            if (gold := episode.question.answers) != line.episode.question.answers:
                edits[line.key] = fields | {"gold": gold} | standard_scores(episode.answer, gold)
        put_in_order(self.path, lines, list(self.jobs), edits)

        s = self.settings
        judge = "rule (exact match)" if s.judge == RULE else s.judge_api_model or s.judge
        summary: dict[str, Any] = {"format": FORMAT} | episode_stats(read_episodes(self.path))
        summary |= {"agent": s.agent, "model": s.api_model or s.model, "judge": judge, "search": s.search}
        summary |= {"tools": list(self.runner.tools.signatures), "cost": total_cost(self.out / ".cost")}
        write_json(self.out / "summary.json", summary)
        write_report(self.out)
        if summary["endings"]["failed"] == len(self.jobs):
            raise Outage(f"every episode failed: {next(read_episodes(self.path)).error}")
        if errors:
            check_verdicts([line.episode for line in self.lines()])
        return summary


def describe(summary: dict[str, Any]) -> str:
    lines = ["Episodes: " + ", ".join(f"{n} {end}" for end, n in summary["endings"].items() if n)]
    if summary["accuracy"] is not None:
        low, high = summary["interval"]
        lines.append(
            f"Accuracy {summary['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) "
            f"on {summary['questions']} questions; judge: {summary['judge']}"
        )
        lines.append(f"Standard exact match {summary['exact_match']:.1%}, F1 {summary['f1']:.1%}")
    if (k := len(summary["pass_at"])) > 1:
        lines.append(f"pass@{k} {summary['pass_at'][k]:.1%}")
    if summary["cost"]:
        lines.append("Cost: " + ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in summary["cost"].items()))
    if unjudged := summary["unjudged_answers"]:
        lines.append(f"{unjudged} answers have no verdict, and are estimated from the others. Run the same command.")
    if summary["endings"]["failed"] > unjudged:
        lines.append("Failed episodes are left out of the score. Run the same command to try them again.")
    return "\n".join(lines)
