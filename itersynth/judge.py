"""The rule judge: it scores what a program can check, so it needs no second model.

It goes by gold facts: the question's hops or, where the data has none, the gold answer alone. What it can't check
scores 0. An outcome-only algorithm never sees these facts.
"""

import re
import weakref
from collections.abc import Iterable
from statistics import fmean
from typing import Protocol

from itersynth.episode import Episode, Hop, Question, Turn
from itersynth.matching import exact_match, hits, mentions, names_and_numbers, normalise, shows
from itersynth.parsing import runs_on, split_thinking

Fact = tuple[Hop, ...]  # one gold fact, under each of its names
# The prompt asks how certain each fact is, so "confidence 90%" is no claim about the world.
CERTAINTY = re.compile(r"(?i)(?:confiden|certain)\w{0,3}\W{0,3}\d{1,3}%|\d{1,3}% (?:confiden|certain|sure)")


class Judge(Protocol):
    last_error: str  # why a turn last went unjudged

    async def outcome(self, episode: Episode) -> bool:
        """r_acc: whether the episode's answer is right."""

    async def rubric(self, episode: Episode, index: int) -> float | None:
        """r_rubric of one turn, from −1 to 1. None if it could not be judged."""


def gold_facts(question: Question) -> list[Fact]:
    """What a search should turn up. A hop without a query is a step of reasoning, which no page shows."""
    if question.hops:
        return [(hop,) for hop in question.hops if hop.query]
    # To find "yes" on a page, or a name that the question itself offers, is no evidence.
    if any(normalise(answer) in ("yes", "no") or mentions(question.text, answer) for answer in question.answers[:1]):
        return []
    names = tuple(Hop("", answer) for answer in question.answers if not mentions(question.text, answer))
    return [names] if names else []


class History:
    """At which turn of an episode each fact was first found, and each request first made. Each turn is read once."""

    def __init__(self, question: Question) -> None:
        self.facts = gold_facts(question)
        self.found_at: dict[Fact, int] = {}
        self.asked_at: dict[tuple[str, str], int] = {}
        self.turns_read = 0

    def read(self, turns: list[Turn], up_to: int) -> None:
        for index in range(self.turns_read, up_to):
            for fact in self.facts:
                if fact not in self.found_at and _shows(turns[index], fact):
                    self.found_at[fact] = index
            for request in _requests(turns[index]):
                self.asked_at.setdefault(request, index)
            self.turns_read = index + 1


class RuleJudge:
    last_error = ""

    def __init__(self) -> None:
        self.histories: dict[int, History] = {}  # by the episode's id(), for as long as the episode lives

    async def outcome(self, episode: Episode) -> bool:
        return exact_match(episode.answer or "", episode.question.answers)

    async def rubric(self, episode: Episode, index: int) -> float | None:
        history = self._history(episode)
        history.read(episode.turns, index)
        turn = episode.turns[index]
        found = [fact for fact in history.facts if history.found_at.get(fact, index) < index]
        missing = [fact for fact in history.facts if fact not in found]
        # Hops name every step, so any other move is a miss. With only an answer, we can't tell.
        # A miss scores above a fault of form, so that form still counts in an episode that has lost its way.
        otherwise = -0.5 if episode.question.hops else 0.0

        if turn.action and turn.action.name == "answer":
            if not history.facts:
                return 0.0
            return otherwise if missing else 1.0

        scores = []
        if turn.action:
            repeated = any(history.asked_at.get(request, index) < index for request in _requests(turn))
            if repeated or not turn.observation:  # no observation: a call after being told to answer
                scores.append(-1.0)
            elif runs_on(turn.response):
                # What follows a call is quoted in the next prompt, and spoils it. Left free, the habit spreads.
                scores.append(-1.0)
            else:
                # Being new earns nothing: if any new query scored above an answer, the Planner would never stop.
                scores.append(1.0 if missing and _shows(turn, missing[0]) else otherwise)
        if turn.summary:
            scores.append(summary_score(turn, episode.turns[index - 1] if index else None, found))
        return fmean(scores) if scores else 0.0

    def _history(self, episode: Episode) -> History:
        if id(episode) not in self.histories:
            self.histories[id(episode)] = History(episode.question)
            weakref.finalize(episode, self.histories.pop, id(episode))
        return self.histories[id(episode)]


def summary_score(turn: Turn, previous: Turn | None, found: list[Fact]) -> float:
    """Facts come first: both faults together cost less than dropping one, so saying nothing never wins."""
    summary = turn.summary or ""
    # A Planner's thinking is no evidence, since it may have been made up.
    thinking = split_thinking(previous.response)[0] if previous else ""
    evidence = turn.messages[-1].content.replace(thinking, "", 1)
    pasted = pasted_share(summary, previous.observation if previous else "", evidence)

    # A fact that was trimmed from the results, or dropped in an earlier round, is not this turn's to keep.
    shown = [fact for fact in found if _mentions(evidence, fact)]
    if not shown:
        return 0.0 - pasted / 2
    kept = sum(_mentions(summary, fact) for fact in shown)
    claims = names_and_numbers(CERTAINTY.sub("", summary))
    invented = fmean(not mentions(evidence, claim) for claim in claims) if claims else 0.0

    # Summary score:  credit = (k − invented / 4 − pasted / 2) / n,  for k of n facts kept
    #                 score = credit if k = n, else max(credit, 0) − 1
    credit = (kept - invented / 4 - pasted / 2) / len(shown)
    return credit if kept == len(shown) else max(credit, 0.0) - 1


def pasted_share(summary: str, results: str, prompt: str) -> float:
    """From 0, for quoting a sentence or up to a third of the results, to 1 for copying them all."""
    # Results that did not fit the prompt end early, in the middle of a hit.
    lines = hits(results if results in prompt else prompt.partition("<results>")[2])
    offered = [normalise(line).split() for line in lines]
    if not offered:
        return 0.0
    written = set(_runs(normalise(summary).split()))
    copied = sum(sum(map(written.__contains__, _runs(words))) for words in offered)
    sizes = [max(1, len(words) - 3) for words in offered]  # in runs
    sentence = min(20, max(sizes))
    free = min(max(sentence, sum(sizes) / 3), sum(sizes) - 1)
    return max(0.0, (copied - free) / (sum(sizes) - free))


def _runs(words: list[str]) -> Iterable[tuple[str, ...]]:
    """Every four words in a row, or all of them if there are fewer."""
    return zip(words, words[1:], words[2:], words[3:], strict=False) if len(words) > 3 else [tuple(words)]


def _shows(turn: Turn, fact: Fact) -> bool:
    return any(shows(turn.observation, hop) for hop in fact)


def _mentions(text: str, fact: Fact) -> bool:
    return any(mentions(text, hop.answer) for hop in fact)


def _requests(turn: Turn) -> set[tuple[str, str]]:
    """What a turn asked for: each query, URL or program."""
    requests = set()
    for call in turn.action.calls if turn.action else []:
        first = next(iter(call.arguments.values()), "")
        items = map(normalise, first) if isinstance(first, list) else [first]  # in a program, punctuation counts
        requests |= {(call.name, item) for item in items}
    return requests
