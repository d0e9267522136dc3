"""Each turn's reward and advantage, written out so that a reader can check them with a pencil."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any

from itersynth import rewards
from itersynth.advantages import Algorithm, by_question, groups, grpo, moments, rdpo
from itersynth.episode import Episode, Turn

# What is normalised as one: a reward, and the turns that share its advantage.
Entry = tuple[float, list[Turn]]


def explain(
    step: Sequence[Episode], algorithm: Algorithm, settings: dict[str, Any]
) -> dict[int, list[str]]:
    """A few lines for each turn of a step, by its id()."""
    lines = defaultdict(list)
    pools: dict[tuple[str, Hashable], list[Entry]] = defaultdict(list)

    for group in groups(step):
        for episode in group:
            for turn, t in zip(episode.turns, episode.round_numbers(), strict=True):
                if turn.reward is not None:
                    parts = _parts(turn, t, episode, group, algorithm, settings)
                    lines[id(turn)].append(f"r = {parts} = {_n(turn.reward, 6)}")
                    if not algorithm.pool and algorithm.rule not in (rdpo, grpo):
                        lines[id(turn)].append(f"A = {_n(turn.advantage)}, by your own rule")
            for pool, entry in _entries(episode, algorithm):
                pools[pool].append(entry)

    for (members, _), entries in pools.items():
        mu, sigma = moments([r for r, _ in entries])
        digits = 5 - min(0, int(math.log10(sigma or 1)))  # in a narrow pool, r − μ needs more
        about = f"Pool: {len(entries)} {members}, μ = {_n(mu, digits)}, σ = {_n(sigma)}"
        for r, turns in entries:
            numbers = f"({_n(r, digits)} − {_n(mu, digits)}) / ({_n(sigma)} + 1e-6)"
            A = f"(r − μ) / (σ + 1e-6) = {numbers}"
            A = f"{A} = {_n(turns[0].advantage)}" if sigma > 1e-12 else "0, as the pool is flat"
            for turn in turns:
                lines[id(turn)] += [about, f"A = {A}"]
    return lines


def _entries(
    episode: Episode, algorithm: Algorithm
) -> Iterator[tuple[tuple[str, Hashable], Entry]]:
    """With their pools: what the members are called, and a key. A user's own rule has none."""
    question = episode.question.id
    judged = [(turn.reward, [turn]) for turn in episode.turns if turn.reward is not None]
    for r, (turn,) in judged:
        if algorithm.pool is by_question:
            yield ("turns of this question", question), (r, [turn])
        elif algorithm.pool:
            yield ("turns with this key of yours", algorithm.pool(episode, turn)), (r, [turn])
        elif algorithm.rule is rdpo:
            yield (f"{turn.role} turns of this question", question), (r, [turn])

    if judged and not algorithm.pool and algorithm.rule is grpo:
        entry = fmean(r for r, _ in judged), [turn for _, (turn,) in judged]
        yield ("episodes of this question", question), entry


def _parts(
    turn: Turn,
    t: int,
    episode: Episode,
    group: rewards.Group,
    algorithm: Algorithm,
    settings: dict[str, Any],
) -> str:
    r_acc = _n(rewards.r_acc(episode))
    alpha = _n(settings["alpha"])
    match algorithm.reward:
        case rewards.composite:
            return f"r_acc + α · r_rubric = {r_acc} + {alpha} × {_n(turn.rubric)}"
        case rewards.discounted:
            return f"γ^(T−t) · r_acc = {settings['gamma']}^({episode.rounds}−{t}) × {r_acc}"
        case rewards.release if episode.correct:
            m = rewards.mean_rubric([episode], turn.role)
            c = rewards.mean_rubric([other for other in group if other.correct], turn.role)
            return f"1 + α (m − c) = 1 + {alpha} × ({_n(m)} − {_n(c)})"
        case rewards.outcome | rewards.release:
            return "r_acc"
    return f"your own reward, with r_acc = {r_acc} and r_rubric = {_n(turn.rubric)},"


def _n(number: float | None, digits: int = 4) -> str:
    return "none" if number is None else f"{round(number, 12) + 0.0:.{digits}g}".replace("-", "−")
