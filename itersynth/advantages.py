"""From rewards to advantages: RDPO, and the algorithms beside it, in the table at the bottom."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from itersynth.episode import Episode, Turn
from itersynth.rewards import Group, Reward, composite, discounted, outcome, release

T = TypeVar("T")
Pool = Callable[[Episode, Turn], Hashable]  # turns with the same key are compared


def rdpo(group: Group) -> None:
    """Set the advantage of every turn in one question's episodes, from its reward."""
    turns = [turn for episode in group for turn in episode.turns]

    # RDPO:  A_{i,t} = (r_{i,t} − μ_role) / (σ_role + 1e-6)
    # μ_role and σ_role are over this question's turns of the same role. A Planner turn competes
    # only with Planner turns, so one role's easier rubric can't shift the other's baseline.
    rewards = [turn.reward for turn in turns]
    roles = [turn.role for turn in turns]
    advantages = pooled_advantages(rewards, pools=roles)

    for turn, advantage in zip(turns, advantages, strict=True):
        turn.advantage = advantage


def grpo(group: Group) -> None:
    """An episode is one entry, so that long ones don't dominate the baseline."""
    rewards = []
    for episode in group:
        known = [turn.reward for turn in episode.turns if turn.reward is not None]
        rewards.append(fmean(known) if known else None)

    # Group advantage:  A_{i,t} = (r_i − μ) / (σ + 1e-6)
    advantages = pooled_advantages(rewards, pools=["all"] * len(group))

    for episode, advantage in zip(group, advantages, strict=True):
        for turn in episode.turns:
            turn.advantage = advantage


def pooled_advantages(rewards: Sequence[float | None], pools: Sequence[Hashable]) -> list[float]:
    """Normalise each reward within its pool. None is left out of the statistics, and gets 0.

    Over a whole batch, RDPO is this function with the key (question, role).
    """
    if len(rewards) != len(pools):
        raise ValueError(f"{len(rewards)} rewards but {len(pools)} pool keys")

    members: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for i, r in enumerate(rewards):
        if r is None:
            continue
        if not math.isfinite(r):
            raise ValueError(f"reward {i} is {r}; use None for a missing reward")
        members[pools[i]][i] = float(r)

    advantages = [0.0] * len(rewards)
    for pool in members.values():
        rs = pool.values()
        # A flat pool, or a pool of one, teaches nothing: exactly 0, and not rounding noise.
        if math.isclose(min(rs), max(rs), rel_tol=1e-14, abs_tol=1e-14):
            continue

        mu, sigma = moments(rs)
        for i, r in pool.items():
            # Pooled advantage:  A = (r − μ) / (σ + 1e-6)
            advantages[i] = (r - mu) / (sigma + 1e-6)
    return advantages


def moments(rewards: Collection[float]) -> tuple[float, float]:
    """μ, and σ: the population's deviation."""
    mu = fmean(rewards)
    return mu, math.sqrt(fmean((r - mu) ** 2 for r in rewards))


def by_question(episode: Episode, turn: Turn) -> Hashable:
    """One mixed pool, for the turns of every role."""
    return episode.question.id


class Algorithm(NamedTuple):
    """A reward, a way to turn it into advantages, and a loss."""

    reward: Reward
    pool: Pool | None = None  # in place of `rule`: a key, which pools turns over the whole batch
    loss: str = "grpo"  # or gspo
    rubric: bool = False  # whether the reward needs each turn judged
    rule: Callable[[Group], None] = rdpo  # sets the advantages of one question's episodes
    alpha: float = 0.5  # α, unless a flag or a card gives it


def groups(episodes: Sequence[Episode]) -> list[Group]:
    """The episodes of each question. A void one is in no group, and so in no pool."""
    by_id = defaultdict(list)
    for episode in episodes:
        if episode.correct is not None and episode.turns:
            by_id[episode.question.id].append(episode)
    return list(by_id.values())


def assign_rewards(episodes: Sequence[Episode], reward: Reward, alpha: float, gamma: float) -> None:
    for group in groups(episodes):
        for episode, rewards in zip(group, reward(group, alpha, gamma), strict=True):
            for turn, r in zip(episode.turns, rewards, strict=True):
                turn.reward = None if r is None else float(r)


def normalise(episodes: Sequence[Episode], algorithm: Algorithm) -> None:
    """Set each turn's advantage from the rewards."""
    if algorithm.pool is None:
        for group in groups(episodes):
            algorithm.rule(group)
        return

    turns = []
    pools = []
    for group in groups(episodes):
        for episode in group:
            turns += episode.turns
            pools += [algorithm.pool(episode, turn) for turn in episode.turns]

    advantages = pooled_advantages([turn.reward for turn in turns], pools)
    for turn, advantage in zip(turns, advantages, strict=True):
        turn.advantage = advantage


def assign_advantages(
    episodes: Sequence[Episode], algorithm: Algorithm, alpha: float, gamma: float
) -> None:
    """Both steps: set every turn's reward, and then its advantage."""
    assign_rewards(episodes, algorithm.reward, alpha, gamma)
    normalise(episodes, algorithm)


def downsample(episodes: Sequence[Sequence[T]], ranks: int, rng: random.Random) -> list[list[T]]:
    """EAPO drops a few turns, evenly: no episode loses a second before each has lost one."""
    kept = [list(turns) for turns in episodes]
    N = sum(map(len, kept))

    # Adaptive downsampling:  N_kept = ⌊N / ranks⌋ · ranks
    surplus = N - N // ranks * ranks
    while surplus:
        left = [turns for turns in kept if turns]
        for turns in rng.sample(left, min(surplus, len(left))):
            del turns[rng.randrange(len(turns))]
            surplus -= 1
    return kept


ALGORITHMS = {
    "rdpo": Algorithm(composite, rule=rdpo, rubric=True),
    "rdpo-mixed": Algorithm(composite, pool=by_question, rubric=True),
    "rdpo-release": Algorithm(release, rule=rdpo, rubric=True, alpha=0.7),
    "grpo": Algorithm(outcome, rule=grpo),
    "eapo": Algorithm(discounted, pool=by_question, loss="gspo"),
    "gspo": Algorithm(outcome, pool=by_question, loss="gspo"),
}
