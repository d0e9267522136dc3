"""Summaries with room for two facts, on questions that join two chains: where `recall` can help.

The last search needs the end of both chains. There are three ways to have them:

    search again  the summary keeps the two newest facts; a dropped end is looked for anew
    recall        the same summary; the dropped end comes from examples/recall.py
    choose        the summary holds on to the first chain's end, so nothing needed is dropped

SFT teaches the start each way, on the same questions and for as many steps.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

from filelock import FileLock

import itersynth
from examples.recall import recall, with_recall
from experiments.hard import LIMITS, RUNS, START, WORDS, with_more_words
from itersynth.agents import Player
from itersynth.episode import Action, Episode, Message, Turn
from itersynth.matching import shows
from itersynth.parsing import render_action
from itersynth.policy import estimate_tokens
from itersynth.world import World

JOINS = World(seed=2, people=1152, min_hops=4, max_hops=6, joins=1.0, train=4000, test=1000)
HELD_OUT = 500  # of the test questions. On the others, `choose` alone decided JOINS and SFT_STEPS.
SFT_STEPS = 600
TIGHT = 24  # tokens in a reply: two facts fit, and three don't
NEW_WORDS = ['<tool_call>{"name": "recall", "arguments": {"query": "', '"}}</tool_call>', "For"]
WAYS: dict[str, list[Any]] = {  # and the tools of each
    "search again": ["search"],
    "recall": ["search", recall],
    "choose": ["search"],
}


class TightTeacher:
    """A policy for one episode. Like a student, it acts on what its summary holds."""

    window = LIMITS["max_context"]

    def __init__(self, episode: Episode, way: str) -> None:
        self.episode = episode
        self.way = way
        self.hops = episode.question.hops
        # Hops go by their number: the first chain's, the second chain's, and then the link.
        self.first_end = episode.question.text.split(" and ")[0].count("'s") - 1
        self.second_end = len(self.hops) - 2
        self.link = len(self.hops) - 1
        self.kept: list[int] = []
        self.sought = 0

    def count(self, messages: list[Message]) -> int:
        return estimate_tokens(messages)

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        turn.response = render_action(self.plan()) if turn.role == "planner" else self.summarise()
        return True

    def plan(self) -> Action:
        newest = self.kept[-1] if self.kept else -1
        if newest == self.link:
            return Action("answer", {"text": self.hops[newest].answer})

        if sorted(self.kept) == [self.first_end, self.second_end]:
            self.sought = self.link
        elif newest != self.second_end:
            self.sought = newest + 1
        elif self.way == "recall":  # by the relation alone, which the question gives
            self.sought = self.first_end
            return Action("recall", {"query": self.hops[self.sought].query.split()[0]})
        else:
            self.sought = 0
        return Action("search", {"query": [self.hops[self.sought].query]})

    def summarise(self) -> str:
        if shows(self.episode.turns[-1].observation, self.hops[self.sought]):
            holds_on = self.way == "choose" and self.first_end in self.kept
            older = [self.first_end] if holds_on else self.kept[-1:]
            self.kept = [*older, self.sought]
        notes = [f"{self.hops[i].query}: {self.hops[i].answer}." for i in self.kept]
        return f"<summary> {' '.join(notes) or 'empty'}</summary>"


def play(way: str, split: str, **settings: Any) -> itersynth.Result:
    corpus, train, test = JOINS.generate()
    splits = {"train": train, "validation": test[HELD_OUT:], "test": test[:HELD_OUT]}
    return itersynth.evaluate(
        data=splits[split], corpus=corpus, tools=WAYS[way], results=3, max_rounds=8, **settings
    )


def lessons(way: str) -> itersynth.Result:
    async def teach(player: Player) -> str | None:
        teacher = TightTeacher(player.episode, way)
        player.policies = defaultdict(lambda: teacher)
        return await with_recall(player)

    out = RUNS / "teacher" / way
    with FileLock(f"{out}.lock"):  # two seeds may want them at once
        return play(way, "train", model="teacher", agent=teach, prompts="brief", out=out)


def taught(way: str, seed: int, out: Path, split: str = "test") -> list[Episode]:
    trained = itersynth.run_sft(
        model=with_more_words(START, [*WORDS, *NEW_WORDS], out / "start"),
        data=[lessons(way).out],
        optimizer="muon",
        lr=3e-3,
        batch_size=12,
        steps=SFT_STEPS,
        save_every=0,
        seed=seed,
        out=out / "trained",
    )
    settings = dict(model=trained.model, agent=with_recall, max_new_tokens=TIGHT, temperature=0)
    return play(way, split, out=out / "scored", **settings).episodes
