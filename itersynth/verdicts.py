"""OUT/verdicts.jsonl: what each LLM judge said of each answer.

It is kept apart from the episodes, so that a judge that fails or is changed costs only verdicts.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from itersynth.episode import Episode
from itersynth.matching import exact_match
from itersynth.records import json_lines
from itersynth.storage import FORMAT, append_line, drop_torn_line, write_lines

RULE = "rule"


def judge_name(settings: dict[str, Any], fingerprints: dict[str, str]) -> str:
    """A server is known by its URL and the model's name there, and a checkpoint by its content."""
    if settings["judge"] == RULE:
        return RULE
    return f"{fingerprints.get('judge', settings['judge'])} {settings['judge_api_model']}"


class Verdicts:
    def __init__(self, out: Path, judge: str) -> None:
        self.path, self.judge = out / "verdicts.jsonl", judge
        self.given: dict[tuple[str, str], bool] = {}  # by question and answer

    def load(self) -> None:
        if self.path.exists():
            drop_torn_line(self.path)
            rows = (row for _, row in json_lines(self.path) if row["judge"] == self.judge)
            self.given = {(row["question_id"], row["answer"]): row["correct"] for row in rows}

    def of(self, episode: Episode) -> bool | None:
        """None if there is no gold answer, if the episode broke off, or if the judge has yet to be asked."""
        if not episode.question.answers or broke_off(episode):
            return None
        if episode.answer is None:
            return False
        if exact_match(episode.answer, episode.question.answers):
            return True
        return False if self.judge == RULE else self.given.get((episode.question.id, episode.answer))

    def is_due(self, episode: Episode) -> bool:
        return bool(episode.question.answers) and episode.answer is not None and self.of(episode) is None

    def add(self, episode: Episode, correct: bool) -> None:
        append_line(self.path, self._row(episode, correct))

    def begin_with(self, episodes: Iterable[Episode]) -> None:
        judged = (self._row(e, e.correct) for e in episodes if e.answer is not None and e.correct is not None)
        write_lines(self.path, judged if self.judge != RULE else [])

    def _row(self, episode: Episode, correct: bool) -> dict[str, Any]:
        said = {"question_id": episode.question.id, "answer": episode.answer, "correct": correct}
        return {"format": FORMAT, "judge": self.judge} | said


def broke_off(episode: Episode) -> bool:
    """Whether it has to be played again. A void episode that has its answer lacks only a verdict."""
    return episode.end == "failed" and episode.answer is None
