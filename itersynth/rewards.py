"""The rewards. Each takes one question's judged episodes and gives a reward for every turn of each."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean

from itersynth.episode import Episode

Rewards = list[list[float | None]]  # [episode][turn]; None leaves the pool and the loss
Reward = Callable[[Sequence[Episode], float, float], Rewards]  # group, α, γ


def r_acc(episode: Episode) -> float:
    return 1.0 if episode.correct else 0.0


def outcome(group: Sequence[Episode], alpha: float, gamma: float) -> Rewards:
    # Outcome reward:  r_{i,t} = r_acc,i
    return [[r_acc(episode) for _ in episode.turns] for episode in group]


def composite(group: Sequence[Episode], alpha: float, gamma: float) -> Rewards:
    # Composite reward (IterSynth):  r_{i,t} = r_acc,i + α · r_rubric,i,t
    # Every turn gets the outcome; only the rubric tells an episode's turns apart.
    return [
        [None if turn.rubric is None else r_acc(episode) + alpha * turn.rubric for turn in episode.turns]
        for episode in group
    ]


def discounted(group: Sequence[Episode], alpha: float, gamma: float) -> Rewards:
    def rewards(episode: Episode) -> list[float | None]:
        T = episode.rounds
        # Discounted reward (EAPO):  r_{i,t} = γ^(T − t) · r_acc,i
        return [gamma ** (T - t) * r_acc(episode) for t in episode.round_numbers()]

    return [rewards(episode) for episode in group]


def release(group: Sequence[Episode], alpha: float, gamma: float) -> Rewards:
    """What the IterSynth authors' code computes, which their paper does not describe."""

    def m(episode: Episode, role: str) -> float | None:
        scores = [turn.rubric for turn in episode.turns if turn.role == role and turn.rubric is not None]
        return fmean(scores) if scores else None

    def reward(episode: Episode, role: str) -> float:
        # Release reward:  r = 1 + α (m − c) if correct, else 0
        # m is the role's mean rubric score in the episode, and c the mean of m over the correct episodes.
        if not episode.correct or (own := m(episode, role)) is None:
            return 0.0
        c = fmean(mean for other in group if other.correct and (mean := m(other, role)) is not None)
        return 1 + alpha * (own - c)

    return [[None if turn.rubric is None else reward(e, turn.role) for turn in e.turns] for e in group]


def thin_planner_rubric(episodes: Sequence[Episode], share: float, rng: random.Random) -> None:
    """For the experiment on sparse rewards: only `share` of the Planner's turns keep their score. The rest get 0."""
    for turn in (turn for episode in episodes for turn in episode.turns):
        if turn.role == "planner" and turn.rubric is not None and rng.random() >= share:
            turn.rubric = 0.0
