"""The rule judge: it scores what a program can check, so it needs no second model.

It sees the gold hops where the data has them. An outcome-only algorithm never does.
"""

from statistics import fmean
from typing import Protocol

from itersynth.episode import Episode, Turn
from itersynth.matching import exact_match, mentions, names_and_numbers, normalise, shows
from itersynth.parsing import split_thinking


class Judge(Protocol):
    async def outcome(self, episode: Episode) -> bool:
        """r_acc: whether the episode's answer is right."""

    async def rubric(self, episode: Episode, index: int) -> float | None:
        """r_rubric of one turn, from −1 to 1. None if it could not be judged."""


class RuleJudge:
    async def outcome(self, episode: Episode) -> bool:
        return exact_match(episode.answer or "", episode.question.answers)

    async def rubric(self, episode: Episode, index: int) -> float | None:
        turn, earlier = episode.turns[index], episode.turns[:index]
        passed = action_checks(episode, turn, earlier) if turn.action else []
        passed += summary_checks(episode, turn, earlier) if turn.summary else []
        return 2 * fmean(passed) - 1 if passed else 0.0


def action_checks(episode: Episode, turn: Turn, earlier: list[Turn]) -> list[float]:
    assert turn.action
    hops = episode.question.hops
    missing = [hop for hop in hops if not any(shows(other.observation, hop) for other in earlier)]
    if turn.action.name == "answer":
        return [not missing] if hops else []  # no answer before the chain is closed
    is_new = not _requests(turn) & {request for other in earlier for request in _requests(other)}
    if not is_new or not turn.observation:  # a repeat, or a call after being told to answer
        return [False]
    # Being new earns nothing: if any new query scored above an answer, the Planner would learn never to stop.
    return [bool(missing) and shows(turn.observation, missing[0])] if hops else []


def summary_checks(episode: Episode, turn: Turn, earlier: list[Turn]) -> list[float]:
    assert turn.summary
    checks: list[float] = []
    # It keeps every gold fact seen so far. One that was trimmed from the results was never seen.
    found = [hop for hop in episode.question.hops if any(shows(other.observation, hop) for other in earlier)]
    if seen := [hop for hop in found if any(mentions(t.messages[-1].content, hop.answer) for t in [turn, *earlier])]:
        checks.append(all(mentions(turn.summary, hop.answer) for hop in seen))
    # Its names and numbers come from the question, the old summary, the action or the results: not from a Planner's
    # thinking, which may have made them up.
    thinking = split_thinking(earlier[-1].response)[0] if earlier else ""
    evidence = turn.messages[-1].content.replace(thinking, "", 1)
    if claims := names_and_numbers(turn.summary):
        checks.append(fmean(mentions(evidence, claim) for claim in claims))
    return checks


def _requests(turn: Turn) -> set[tuple[str, str]]:
    """What a call asked for: each query, URL or program."""
    if not turn.action:
        return set()
    first = next(iter(turn.action.arguments.values()), "")
    items = map(normalise, first) if isinstance(first, list) else [first]  # in a program, punctuation counts
    return {(turn.action.name, item) for item in items}
