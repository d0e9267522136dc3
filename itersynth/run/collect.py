"""Filling OUT/episodes.jsonl, for rollout.py and eval.py.

It plays what is missing, judges what is unjudged, and summarises. So the same command carries on
where it stopped.
"""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from itersynth.distributed import Ranks
from itersynth.episode import Episode, Question, Turn
from itersynth.files.errors import Outage, ServiceDown, Unreachable
from itersynth.files.flags import is_own
from itersynth.files.storage import FORMAT, append_line, read_json, write_json, write_lines
from itersynth.policy import PolicyOrTeacher
from itersynth.report.write import write_report
from itersynth.run.build import Loaded
from itersynth.run.diagnosis import check_verdicts
from itersynth.run.episodes import broke_off, read_episodes, to_record
from itersynth.run.first_release import from_first_release, read_anew
from itersynth.run.folder import has_pieces, lock_run_folder, questions_digest, stored_settings
from itersynth.run.metrics import breakdown, episode_stats
from itersynth.run.sorting import Line, put_in_order, read_lines
from itersynth.run.standard_scores import standard_scores
from itersynth.run.verdicts import Verdicts
from itersynth.runner import Job, Runner, question_jobs
from itersynth.services.cost import total_cost
from itersynth.settings import CollectFlags

MAX_FAILED_IN_A_ROW = 32
SCORES = """\
Accuracy {accuracy:.1%} (95% interval {interval[0]:.1%} to {interval[1]:.1%}) on {questions} \
questions; judge: {judge}
Standard exact match {exact_match:.1%}, F1 {f1:.1%}"""

Errors = dict[tuple[str, str | None], str]  # why a question's answer got no verdict


def collect(
    settings: CollectFlags,
    questions: list[Question],
    show: Callable[[Turn], None] | None = None,
    loaded: Loaded | None = None,
) -> dict[str, Any]:
    """Run each question `group_size` times, and print and return the summary."""
    gc.collect()  # the model of an earlier run, which a cycle may still hold
    ranks = Ranks()
    run = Collection(settings, ranks, questions, loaded)
    parts = run.runner.parts

    # A new run shows that it can start before it makes a folder. An old one may need only a judge.
    policy = None if run.path.exists() else parts.open("model")

    fingerprints = parts.fingerprints | {"data": questions_digest(questions, has_pieces(settings))}
    with lock_run_folder(settings, ranks, fingerprints, run.carry_over) as out:
        parts.services.counts.keep_in(out / ".cost" / f"rank-{ranks.rank}.jsonl")
        ranks.on_all_ranks(run.play, ranks.on_rank_zero(run.lines), policy, show)

        lines = ranks.on_rank_zero(run.lines)
        errors: Errors = {}
        for share in ranks.on_all_ranks(run.judge, ranks.on_rank_zero(run.unjudged, lines)):
            errors |= share
        summary = ranks.on_rank_zero(run.finish, lines, errors)

    ranks.print(f"{describe(summary)}\nWrote {run.path}, summary.json and report.html")
    return summary


class Collection:
    def __init__(
        self, settings: CollectFlags, ranks: Ranks, questions: list[Question], loaded: Loaded | None
    ) -> None:
        self.settings = settings
        self.ranks = ranks
        self.questions = questions
        self.out = Path(settings.out)
        self.path = self.out / "episodes.jsonl"
        self.lock = FileLock(self.out / ".episodes.lock")
        self.runner = Runner(settings, ranks, loaded)
        self.verdicts = Verdicts(self.out, self.runner.parts.judge_name)
        jobs = question_jobs(questions, settings.group_size, settings.seed)
        self.jobs = {(job.question.id, job.sample): job for job in jobs}
        self.failed_in_a_row = 0

    def lines(self) -> list[Line]:
        return read_lines(self.path, list(self.jobs)) if self.path.exists() else []

    def carry_over(self, before: dict[str, Any]) -> set[str]:
        """Another judge may take over, and more questions may follow those that are there."""
        free = {"judge", "judge_api_model", "judge_api_body", "rubrics"}
        old = before["settings"]
        first = self.questions[: old["limit"] or None]
        if before["contents"]["data"] == questions_digest(first, is_own(list(old.values()))):
            free |= {"data", "limit"}

        if not from_first_release(before):
            return free

        # Release 0.1.0 kept verdicts only in the episodes, and the cost only in the summary.
        stored = [line.episode for line in self.lines()]
        now = {question.id: question[:3] for question in self.questions}  # id, text and gold
        if all(e.question[:2] == now.get(e.question.id, ())[:2] for e in stored):
            free |= read_anew(self.settings, before)

        if "data" in free and old["judge"] != "rule":
            judge = before["contents"].get("judge", old["judge"])
            earlier = Verdicts(self.out, f"{judge} {old['judge_api_model']}")
            earlier.load()  # this drops a torn line, if we were stopped here before
            for e in stored:
                if e.question[:3] == now[e.question.id] and None not in (e.answer, e.correct):
                    earlier.add(e, bool(e.correct))

        if (self.out / "summary.json").exists() and not (self.out / ".cost").exists():
            cost = read_json(self.out / "summary.json")["cost"]
            write_lines(self.out / ".cost" / "earlier.jsonl", [cost])
        return free

    def play(
        self, lines: list[Line], policy: PolicyOrTeacher | None, show: Callable[[Turn], None] | None
    ) -> None:
        """This rank's share of the episodes that are missing or broke off."""
        stored = {line.key: line.episode for line in lines}
        untried = [job for key, job in self.jobs.items() if key not in stored]
        again = [job for key, job in self.jobs.items() if key in stored and broke_off(stored[key])]
        if done := len(stored) - len(again):
            self.ranks.print(f"{done} of {len(self.jobs)} episodes are already played")

        # Second tries come last, and prove no outage: a server may refuse some questions for ever.
        if not (mine := [*self.ranks.my_slice(untried), *self.ranks.my_slice(again)]):
            return

        play = partial(self.runner.play, policy or self.runner.open("model"), outcome=False)
        self.runner.on_turn = show or self.runner.on_turn

        async def play_and_store(job: Job) -> None:
            episode = await play(job)
            episode.correct = self.verdicts.of(episode)
            with self.lock:
                append_line(self.path, to_record(episode, self.settings.keep_tokens))
            progress.update()
            if (job.question.id, job.sample) not in stored:
                self._stop_on_a_streak(episode.error)

        with self.ranks.progress(len(mine), "episode", hidden=bool(show)) as progress:
            self.runner.loop.map(play_and_store, mine)

    def unjudged(self, lines: list[Line]) -> list[Episode]:
        """One episode for each answer that the judge has yet to see."""
        self.verdicts.load()
        due = filter(self.verdicts.is_due, map(self._with_present_gold, lines))
        return list({(episode.question.id, episode.answer): episode for episode in due}.values())

    def _with_present_gold(self, line: Line) -> Episode:
        return replace(line.episode, question=self.jobs[line.key].question)

    def judge(self, due: list[Episode]) -> Errors:
        """Ask about this rank's share."""
        errors = {}
        mine = self.ranks.my_slice(due)
        self.failed_in_a_row = 0

        async def ask(episode: Episode) -> None:
            try:
                correct = await self.runner.parts.judge.outcome(episode)
            except ServiceDown as error:
                errors[episode.question.id, episode.answer] = str(error)
                self._stop_on_a_streak(str(error) if isinstance(error, Unreachable) else "")
            else:
                self.failed_in_a_row = 0
                with self.lock:
                    self.verdicts.add(episode, correct)
            progress.update()

        with self.ranks.progress(len(mine), "verdict") as progress:
            self.runner.loop.map(ask, mine)
        return errors

    def _stop_on_a_streak(self, error: str) -> None:
        self.failed_in_a_row = self.failed_in_a_row + 1 if error else 0
        if self.failed_in_a_row == MAX_FAILED_IN_A_ROW:
            raise Outage(f"{error}. What is finished is saved; run the same command to go on")

    def finish(self, lines: list[Line], errors: Errors) -> dict[str, Any]:
        """Write the verdicts into the episodes, and then the summary."""
        self.verdicts.load()
        last = {line.key: line for line in lines}
        edits = {key: self._edits(line, errors) for key, line in last.items()}
        put_in_order(self.path, lines, list(self.jobs), edits)

        s = stored_settings(self.settings)
        judge = s["judge_api_model"] or s["judge"]
        summary = episode_stats(read_episodes(self.path))
        summary |= breakdown(read_episodes(self.path), self.questions)
        summary.update(
            format=FORMAT,
            agent=s["agent"],
            model=s["api_model"] or s["model"],
            judge="rule (exact match)" if judge == "rule" else judge,
            search=s["search"],
            tools=list(self.runner.tools.signatures),
            cost=total_cost(self.out / ".cost"),
        )
        write_json(self.out / "summary.json", summary)
        write_report(self.out, self.questions)

        if summary["endings"]["failed"] == len(self.jobs):
            raise Outage(f"every episode failed: {next(read_episodes(self.path)).error}")
        if errors:
            check_verdicts([line.episode for line in self.lines()])
        return summary

    def _edits(self, line: Line, errors: Errors) -> dict[str, Any]:
        """The fields of a stored episode that are out of date."""
        episode = self._with_present_gold(line)
        fields: dict[str, Any] = {"correct": self.verdicts.of(episode)}
        fields["judge_reply"] = self.verdicts.replies.get((episode.question.id, episode.answer), "")
        if self.verdicts.is_due(episode):
            fields.update(end="failed", error=errors[episode.question.id, episode.answer])
        elif episode.end == "failed" and not broke_off(episode):  # it lacked only this verdict
            forced = line.rounds > self.settings.max_rounds
            fields.update(end="forced" if forced else "answered", error="")

        edits = {name: value for name, value in fields.items() if getattr(episode, name) != value}
        if (gold := episode.question.answers) != line.episode.question.answers:
            edits.update(standard_scores(episode.answer, gold), gold=gold)
        return edits


def describe(summary: dict[str, Any]) -> str:
    endings = [f"{n} {end}" for end, n in summary["endings"].items() if n]
    lines = ["Episodes: " + ", ".join(endings)]
    if summary["accuracy"] is not None:
        lines.append(SCORES.format(**summary))

    if summary["evidence_recall"] is not None:
        lines.append(f"Evidence recall {summary['evidence_recall']:.1%}")
    for kind, scores in summary["by_type"].items():
        lines.append(f"  {kind!r}: {scores['accuracy']:.1%} of {scores['questions']}")

    if (k := len(summary["pass_at"])) > 1:
        lines.append(f"pass@{k} {summary['pass_at'][k]:.1%}")
    if costs := [f"{n:,} {name.replace('_', ' ')}" for name, n in summary["cost"].items()]:
        lines.append("Cost: " + ", ".join(costs))

    if unjudged := summary["unjudged_answers"]:
        lines.append(
            f"{unjudged} answers have no verdict, and are estimated. Run the same command."
        )

    if summary["endings"]["failed"] > unjudged:
        lines.append("Failed episodes are not scored. Run the same command to try them again.")
    return "\n".join(lines)
