"""The one rollout path, for all four scripts: many episodes at once, each judged as it goes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from itersynth.agents import Limits, Player
from itersynth.distributed import Ranks
from itersynth.episode import Episode, Question, Turn
from itersynth.files.errors import ServiceDown
from itersynth.files.storage import seed_from
from itersynth.policy import Policy, PolicyOrTeacher
from itersynth.run.build import Loaded, Parts
from itersynth.settings import Settings
from itersynth.teacher import Teacher


class Job(NamedTuple):
    """An episode to play."""

    question: Question
    sample: int
    seed: int


def question_jobs(questions: Iterable[Question], tries: int, seed: int) -> list[Job]:
    """A question's seeds depend on its id alone, so every evaluation draws the same numbers."""
    return [Job(q, i, seed_from(seed, q.id, i)) for q in questions for i in range(tries)]


class Runner:
    def __init__(self, settings: Settings, ranks: Ranks, loaded: Loaded | None = None) -> None:
        self.parts = Parts(settings, ranks, loaded)  # the agent, prompts, tools, judge and limits
        self.open = self.parts.open  # open("model") gives the policy that the settings name
        self.tools = self.parts.tools
        self.loop = self.parts.loop
        self.on_turn: Callable[[Turn], None] = lambda turn: None  # to watch an episode live
        self.judge_error = "the judge gave none"  # why a turn last went unjudged

    def run(self, policy: PolicyOrTeacher, jobs: Iterable[Job], **how: Any) -> list[Episode]:
        """`play` every job, many at a time, and return the episodes in order."""
        return self.loop.map(partial(self.play, policy, **how), jobs)

    async def play(
        self,
        policy: PolicyOrTeacher,
        job: Job,
        rubric: bool = False,
        outcome: bool = True,
        limits: Limits | None = None,
    ) -> Episode:
        """One episode. With `rubric` each turn is judged, and with `outcome` the answer."""
        limits = limits or self.parts.limits

        # Not-attempted resampling: rerun an episode that gave no answer, blind to the gold one.
        for attempt in range(1 + limits.resample_unanswered):
            episode = Episode(job.question, job.sample, *self.parts.names, attempts=attempt + 1)
            await self._play(episode, policy, seed_from(job.seed, attempt), rubric, outcome, limits)
            if episode.answer is not None or episode.end == "failed":
                break
        return episode

    async def _play(
        self,
        episode: Episode,
        policy: PolicyOrTeacher,
        seed: int,
        rubric: bool,
        outcome: bool,
        limits: Limits,
    ) -> None:
        parts = self.parts
        judging: list[asyncio.Task[None]] = []

        def turn_done(index: int) -> None:
            turn = episode.turns[index]
            self.on_turn(turn)
            if turn.role in parts.swapped:  # another model's tokens are not ours to train on
                turn.prompt_ids = []
                turn.response_ids = []
                turn.logprobs = []
            if rubric:  # judged while the episode goes on
                judging.append(asyncio.create_task(self._score(episode, index)))

        def cast(actor: PolicyOrTeacher) -> Policy:
            return Teacher(episode, limits.max_rounds) if actor == "teacher" else actor

        policies: dict[str, Policy] = defaultdict(partial(cast, policy))
        policies |= {role: cast(other) for role, other in parts.swapped.items()}
        player = Player(episode, policies, parts.tools, parts.prompts, limits, seed, turn_done)

        try:
            await player.play(parts.agent)
            if outcome and episode.question.answers:
                episode.correct = episode.answer is not None and await parts.judge.outcome(episode)
        except ServiceDown as error:
            # Void, not wrong: an outage says nothing about the policy.
            episode.end = "failed"
            episode.error = str(error) or repr(error)
        await asyncio.gather(*judging)

    async def _score(self, episode: Episode, index: int) -> None:
        turn = episode.turns[index]
        if turn.malformed:
            turn.rubric = -1.0
            turn.reasons = ["-1.00: it is malformed, or was cut off"]
            return
        try:
            turn.rubric = await self.parts.judge.rubric(episode, index)
        except ServiceDown as error:  # the turn stays unjudged, and is not trained on
            self.judge_error = str(error)
            turn.reasons = [f"unjudged: {error}"]
