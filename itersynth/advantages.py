"""From rewards to advantages. An algorithm is a reward, a pool and a loss; the table is at the bottom."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from itersynth import rewards as R
from itersynth.episode import Episode, Turn

T = TypeVar("T")


def pooled_advantages(rewards: Sequence[float | None], pools: Sequence[Hashable]) -> list[float]:
    """Normalise each reward within its pool. None is left out of the statistics, and gets 0.

    RDPO is this function with the key (question, role).
    """
    if len(rewards) != len(pools):
        raise ValueError(f"{len(rewards)} rewards but {len(pools)} pool keys")
    members: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for i, (r, pool) in enumerate(zip(rewards, pools, strict=True)):
        if r is not None:
            if not math.isfinite(r):
                raise ValueError(f"reward {i} is {r}; use None for a missing reward")
            members[pool][i] = float(r)

    advantages = [0.0] * len(rewards)
    for rs in members.values():
        if math.isclose(min(rs.values()), max(rs.values()), rel_tol=1e-14, abs_tol=1e-14):
            continue  # a flat pool, or a pool of one, teaches nothing: exactly 0, not rounding noise
        # Pooled advantage:  A = (r − μ) / (σ + 1e-6),  μ and σ the pool's mean and population deviation
        mu = math.fsum(rs.values()) / len(rs)
        sigma = math.sqrt(math.fsum((r - mu) ** 2 for r in rs.values()) / len(rs))
        for i, r in rs.items():
            advantages[i] = (r - mu) / (sigma + 1e-6)
    return advantages


def by_question_and_role(episode: Episode, turn: Turn) -> Hashable:
    return episode.question.id, turn.role


def by_question(episode: Episode, turn: Turn) -> Hashable:
    return episode.question.id


class Algorithm(NamedTuple):
    reward: R.Reward
    pool: Callable[[Episode, Turn], Hashable]
    loss: str
    rubric: bool = False  # whether the reward needs each turn judged
    per_episode: bool = False  # one entry an episode, so that long episodes don't dominate the baseline
    alpha: float = 0.5  # α, unless a flag or a card gives it


def assign_advantages(episodes: Sequence[Episode], algorithm: Algorithm, alpha: float, gamma: float) -> float:
    """Set every turn's reward and advantage. Return the share of pools that are flat."""
    groups = defaultdict(list)
    for episode in episodes:
        if episode.correct is not None and episode.turns:  # a void episode is in no pool
            groups[episode.question.id].append(episode)

    entries: list[tuple[Hashable, list[Turn]]] = []  # a pool's key, and the turns that share the entry
    for group in groups.values():
        for episode, rewards in zip(group, algorithm.reward(group, alpha, gamma), strict=True):
            for turn, reward in zip(episode.turns, rewards, strict=True):
                turn.reward = reward
            turn_sets = [episode.turns] if algorithm.per_episode else [[turn] for turn in episode.turns]
            entries += [(algorithm.pool(episode, turns[0]), turns) for turns in turn_sets]

    advantages = pooled_advantages([turns[0].reward for _, turns in entries], [pool for pool, _ in entries])
    flat: dict[Hashable, bool] = {}
    for (pool, turns), advantage in zip(entries, advantages, strict=True):
        flat[pool] = flat.get(pool, True) and advantage == 0
        for turn in turns:
            turn.advantage = advantage
    return sum(flat.values()) / max(1, len(flat))


def downsample(episodes: Sequence[Sequence[T]], ranks: int, rng: random.Random) -> list[list[T]]:
    """Drop a few turns, evenly: no episode loses a second before each has lost one."""
    # Adaptive downsampling (EAPO):  N_kept = ⌊N / ranks⌋ · ranks
    kept = [list(turns) for turns in episodes]
    surplus = sum(map(len, kept)) % ranks
    while surplus:
        left = [turns for turns in kept if turns]
        for turns in rng.sample(left, min(surplus, len(left))):
            del turns[rng.randrange(len(turns))]
            surplus -= 1
    return kept


ALGORITHMS = {
    "rdpo": Algorithm(R.composite, by_question_and_role, "grpo", rubric=True),
    "rdpo-mixed": Algorithm(R.composite, by_question, "grpo", rubric=True),
    "rdpo-release": Algorithm(R.release, by_question_and_role, "grpo", rubric=True, alpha=0.7),
    "grpo": Algorithm(R.outcome, by_question, "grpo", per_episode=True),
    "eapo": Algorithm(R.discounted, by_question, "gspo"),
    "gspo": Algorithm(R.outcome, by_question, "gspo"),
}
