"""OUT/verdicts.jsonl: what each judge, other than the rule judge, said of each answer.

It is kept apart from the episodes, so that a judge that fails or is changed costs only verdicts.
"""

from pathlib import Path

from itersynth.episode import Episode
from itersynth.files.flags import OWN
from itersynth.files.records import json_lines
from itersynth.files.storage import FORMAT, append_line, drop_torn_line
from itersynth.run.episodes import broke_off
from itersynth.run.metrics import matches_gold


class Verdicts:
    def __init__(self, out: Path, judge: str) -> None:
        self.path = out / "verdicts.jsonl"
        self.judge = judge
        self.given: dict[tuple[str, str], bool] = {}  # by question and answer
        self.replies: dict[tuple[str, str | None], str] = {}

    def load(self) -> None:
        if self.path.exists():
            drop_torn_line(self.path)
            for _, row in json_lines(self.path):
                if row["judge"] == self.judge:
                    self.given[row["question_id"], row["answer"]] = row["correct"]
                    self.replies[row["question_id"], row["answer"]] = row.get("reply", "")

    def of(self, episode: Episode) -> bool | None:
        """None if there is no gold answer, the episode broke off, or the judge is yet to say."""
        if not episode.question.answers or broke_off(episode):
            return None
        if episode.answer is None:
            return False

        # A user's own judge may be stricter than the match, so it sees every answer.
        if not self.judge.startswith(OWN) and matches_gold(episode):
            return True
        if self.judge == "rule":
            return False
        return self.given.get((episode.question.id, episode.answer))

    def is_due(self, episode: Episode) -> bool:
        has_both = bool(episode.question.answers) and episode.answer is not None
        return has_both and self.of(episode) is None

    def add(self, episode: Episode, correct: bool) -> None:
        row = {"format": FORMAT, "judge": self.judge, "question_id": episode.question.id}
        row.update(answer=episode.answer, correct=correct, reply=episode.judge_reply)
        append_line(self.path, row)
