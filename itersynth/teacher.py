"""A scripted teacher.

It follows a question's gold hops, but writes down only what the tools really returned.
"""

import sys

from itersynth.episode import Action, Episode, Hop, Message, Turn
from itersynth.files.errors import UserError
from itersynth.matching import shows
from itersynth.parsing import render_action
from itersynth.policy import estimate_tokens


class Teacher:
    """A policy for one episode of any agent, in any role."""

    window = sys.maxsize

    def __init__(self, episode: Episode, max_rounds: int) -> None:
        if not episode.question.hops:
            raise UserError(
                f"the teacher follows gold hops, and question {episode.question.id} has none"
            )
        self.episode = episode
        self.max_rounds = max_rounds

    def count(self, messages: list[Message]) -> int:
        return estimate_tokens(messages)

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        notes, known, action = self._progress()
        if turn.role == "reader":  # it can't search, so its prompt must show every hop
            hops = self.episode.question.hops
            shown = all(shows(turn.prompt, hop) for hop in hops if hop.query)
            action = Action("answer", {"text": hops[-1].answer if shown else "unknown"})
        elif action is None or self.episode.rounds >= self.max_rounds:
            action = Action("answer", {"text": known})

        turn.response = render_action(action)
        if turn.role == "synthesizer":
            turn.response = f"<summary> {notes}</summary>"
        elif turn.role == "researcher":
            turn.response = f"<report> {notes}</report>{turn.response}"

        turn.prompt_tokens = self.count(turn.messages)
        turn.response_tokens = self.count([Message("assistant", turn.response)])
        return True

    def _progress(self) -> tuple[str, str, Action | None]:
        """The notes so far, the last fact found, and what to try next, if anything is left."""
        calls = [turn for turn in self.episode.turns if turn.action]
        notes: list[str] = []
        known = "unknown"
        question = self.episode.question
        for before, hop in zip((None, *question.hops), question.hops, strict=False):
            if not hop.query:  # a step of reasoning on the facts before it, which no page shows
                known = hop.answer
                continue

            # Each query is asked after the one before it, even if an earlier page happened to show
            # its answer.
            if before and before.queries[0] != hop.queries[0] and notes:
                calls = calls[1:]
            at = next((i for i, turn in enumerate(calls) if shows(turn.observation, hop)), None)
            asked = hop.queries[0]
            if at is None:
                taken = [turn.action for turn in calls]
                for action in _attempts(hop, question.text):
                    if action not in taken:
                        return " ".join(notes) or "empty", known, action
                    notes.append(f"{asked}: not found by {action.name}.")
                break

            known = " ".join(hop.answer.split())
            notes.append(f"{asked}: {known.removesuffix('.')}.")
            calls = calls[at:]
        return " ".join(notes), known, None


def _attempts(hop: Hop, question: str) -> list[Action]:
    """Search; open the document, if the query names it; and search with the question's words too.

    A student has no gold titles.
    """
    queries = hop.queries
    attempts = [Action("search", {"query": [query]}) for query in queries]
    if hop.title and hop.title.casefold() in queries[0].casefold():
        attempts.append(Action("visit", {"url": [hop.title], "goal": queries[0]}))
    if queries[0] != question:
        attempts.append(Action("search", {"query": [f"{queries[0]} {question}"]}))
    return attempts
