"""The rule judge: it scores what a program can check, so it needs no second model.

It goes by gold facts: the question's hops or, where the data has none, the gold answer alone.
What it can't check scores 0. An outcome-only algorithm never sees these facts.
"""

import re
import weakref
from collections.abc import Iterable
from statistics import fmean
from typing import Protocol

from itersynth.episode import Episode, Hop, Question, Turn
from itersynth.matching import (
    exact_match,
    hits,
    keeps,
    mentions,
    names_and_numbers,
    normalise,
    shows,
)
from itersynth.parsing import runs_on, split_thinking

Fact = tuple[Hop, ...]  # one gold fact, under each of its names
Check = tuple[float, str]  # a score, and why
# The prompt asks how certain each fact is, so "confidence 90%" is no claim about the world.
CERTAINTY = re.compile(
    r"(?i)(?:confiden|certain)\w{0,3}\W{0,3}\d{1,3}%|\d{1,3}% (?:confiden|certain|sure)"
)


class Judge(Protocol):
    """Either method raises ServiceDown if it can't tell."""

    async def outcome(self, episode: Episode) -> bool:
        """r_acc: whether the episode's answer is right."""

    async def rubric(self, episode: Episode, index: int) -> float | None:
        """r_rubric of one turn, from −1 to 1. None leaves it out."""


def gold_facts(question: Question) -> list[Fact]:
    """What a search should turn up. A hop without a query is reasoning, which no page shows."""
    if question.hops:
        return [(hop,) for hop in question.hops if hop.query]
    # To find "yes" on a page, or a name that the question itself offers, is no evidence.
    for answer in question.answers[:1]:
        if normalise(answer) in ("yes", "no") or mentions(question.text, answer):
            return []
    names = tuple(Hop("", name) for name in question.answers if not mentions(question.text, name))
    return [names] if names else []


class History:
    """The turn at which each fact was first found, and each request first made."""

    def __init__(self, question: Question) -> None:
        self.facts = gold_facts(question)
        self.found_at: dict[Fact, int] = {}
        self.asked_at: dict[tuple[str, str], int] = {}
        self.turns_read = 0

    def read(self, turns: list[Turn], up_to: int) -> None:
        """Each turn is read once, so a long episode costs no more for each round."""
        for index in range(self.turns_read, up_to):
            for fact in self.facts:
                if fact not in self.found_at and _shows(turns[index], fact):
                    self.found_at[fact] = index
            for request in _requests(turns[index]):
                self.asked_at.setdefault(request, index)
            self.turns_read = index + 1


class RuleJudge:
    def __init__(self) -> None:
        self.histories: dict[int, History] = {}  # by id(), for as long as the episode lives

    async def outcome(self, episode: Episode) -> bool:
        return exact_match(episode.answer or "", episode.question.answers)

    async def rubric(self, episode: Episode, index: int) -> float | None:
        history = self._history(episode)
        history.read(episode.turns, index)
        turn = episode.turns[index]
        found = [fact for fact in history.facts if history.found_at.get(fact, index) < index]
        missing = [fact for fact in history.facts if fact not in found]

        # Hops name every step, so any other move is a miss. With only an answer, we can't tell.
        # A miss scores above a fault of form, so that form still counts in a lost episode.
        miss = -0.5 if episode.question.hops else 0.0

        checks: list[Check] = []
        if turn.answer is not None:
            why = f"it answers with {len(found)} of {len(history.facts)} gold facts found"
            checks.append((miss if missing else 1.0 if found else 0.0, why))
        elif turn.action:
            due = _due(missing, episode.question)
            if any(history.asked_at.get(request, index) < index for request in _requests(turn)):
                checks.append((-1.0, "it repeats an earlier request"))
            elif not turn.observation:
                checks.append((-1.0, "it calls a tool after being told to answer"))
            elif runs_on(turn.response):
                # That is quoted in the next prompt and spoils it. Left free, the habit spreads.
                checks.append((-1.0, "it writes on after its call"))
            elif any(_shows(turn, fact) for fact in due):
                checks.append((1.0, "its results show the next gold fact"))
            elif any(_asks(turn, fact) for fact in due):
                # The right search can fail, and that is no fault of whoever made it.
                checks.append((1.0, "it asks the next gold query"))
            else:
                # Being new earns nothing. If it did, the Planner would put off answering.
                checks.append((miss, "its results don't show the next gold fact"))

        if turn.summary and turn.answer is None:
            previous = episode.turns[index - 1] if index else None
            checks.append(summary_score(turn, previous, found))

        turn.reasons = [f"{score:+.2f}: {why}" for score, why in checks]
        return fmean(score for score, _ in checks) if checks else 0.0

    def _history(self, episode: Episode) -> History:
        if id(episode) not in self.histories:
            self.histories[id(episode)] = History(episode.question)
            weakref.finalize(episode, self.histories.pop, id(episode))
        return self.histories[id(episode)]


def summary_score(turn: Turn, previous: Turn | None, found: list[Fact]) -> Check:
    """Facts come first: both faults together cost less than dropping one, so silence never wins."""
    summary = turn.summary or ""
    # A Planner's thinking is no evidence, since it may have been made up.
    thinking = split_thinking(previous.response)[0] if previous else ""
    evidence = turn.messages[-1].content.replace(thinking, "", 1)
    pasted = pasted_share(summary, previous.observation if previous else "", evidence)

    # A fact that was trimmed from the results, or dropped earlier, is not this turn's to keep.
    shown = [fact for fact in found if _mentions(evidence, fact)]
    if not shown:
        return 0.0 - pasted / 2, f"its prompt has no gold fact to keep; pasted {pasted:.2f}"

    n = len(shown)
    k = sum(_mentions(summary, fact) for fact in shown)
    claims = names_and_numbers(CERTAINTY.sub("", summary))
    invented = fmean(not mentions(evidence, claim) for claim in claims) if claims else 0.0

    # Summary credit:  credit = (k − invented / 4 − pasted / 2) / n
    credit = (k - invented / 4 - pasted / 2) / n
    # Summary score:  score = credit if k = n, else max(credit, 0) − 1
    score = credit if k == n else max(credit, 0.0) - 1
    return score, f"it keeps {k} of {n} gold facts; invented {invented:.2f}, pasted {pasted:.2f}"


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
    if len(words) < 4:
        return [tuple(words)]
    return zip(words, words[1:], words[2:], words[3:], strict=False)


def _due(missing: list[Fact], question: Question) -> list[Fact]:
    """The next fact, and any whose query the question gives, as for each side of a comparison."""
    named = [f for f in missing if f[0].query and mentions(question.text, f[0].queries[0])]
    return missing[:1] + named


def _shows(turn: Turn, fact: Fact) -> bool:
    return any(shows(turn.observation, hop) for hop in fact)


def _asks(turn: Turn, fact: Fact) -> bool:
    gold = {("search", normalise(query)) for hop in fact if hop.query for query in hop.queries}
    return bool(gold & _requests(turn))


def _mentions(text: str, fact: Fact) -> bool:
    return any(keeps(text, hop.answer) for hop in fact)


def _requests(turn: Turn) -> set[tuple[str, str]]:
    """What a turn asked for: each query, URL or program."""
    requests = set()
    for call in turn.action.calls if turn.action else []:
        first = next(iter(call.arguments.values()), "")
        # In a program, and for a tool of your own, every character of every argument counts.
        is_stock = call.name in ("search", "scholar", "visit") and isinstance(first, list)
        items = map(normalise, first) if is_stock else [str(call.arguments)]
        requests |= {(call.name, item) for item in items}
    return requests
