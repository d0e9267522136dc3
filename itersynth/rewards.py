"""The rewards. Each takes one question's judged episodes, and gives a reward for every turn."""

from collections.abc import Callable, Sequence
from statistics import fmean

from itersynth.episode import Episode

Group = Sequence[Episode]  # the episodes of one question
Rewards = list[list[float | None]]  # [episode i][turn t]; None leaves the pool and the loss
Reward = Callable[[Group, float, float], Rewards]  # group, α, γ


def r_acc(episode: Episode) -> float:
    return 1.0 if episode.correct else 0.0


def outcome(group: Group, alpha: float, gamma: float) -> Rewards:
    # Outcome reward:  r_{i,t} = r_acc,i ∈ {0, 1}
    return [[r_acc(episode) for _ in episode.turns] for episode in group]


def composite(group: Group, alpha: float, gamma: float) -> Rewards:
    """IterSynth's. Every turn gets the outcome; only the rubric tells an episode's turns apart."""
    rewards: Rewards = []
    for episode in group:
        rewards.append([])
        for turn in episode.turns:
            # Composite reward:  r_{i,t} = r_acc,i + α · r_rubric,i,t
            r = None if turn.rubric is None else r_acc(episode) + alpha * turn.rubric
            rewards[-1].append(r)
    return rewards


def discounted(group: Group, alpha: float, gamma: float) -> Rewards:
    """EAPO's. Of two right episodes, the shorter one's turns get more."""
    rewards: Rewards = []
    for episode in group:
        T = episode.rounds  # t counts rounds too, so the answer's turn has the exponent 0
        # Discounted reward:  r_{i,t} = γ^(T−t) · r_acc,i
        rewards.append([gamma ** (T - t) * r_acc(episode) for t in episode.round_numbers()])
    return rewards


def release(group: Group, alpha: float, gamma: float) -> Rewards:
    """What the IterSynth authors' code computes, which their paper does not describe."""

    def reward(episode: Episode, role: str) -> float:
        m = mean_rubric([episode], role)
        c = mean_rubric([other for other in group if other.correct], role)
        # Release reward:  r = 1 + α (m − c) if correct, else 0
        return 1 + alpha * (m - c) if episode.correct else 0.0

    return [
        [None if turn.rubric is None else reward(episode, turn.role) for turn in episode.turns]
        for episode in group
    ]


def mean_rubric(episodes: Group, role: str) -> float:
    """The mean, over these episodes, of the role's mean rubric score in each."""
    means = []
    for episode in episodes:
        if scores := [t.rubric for t in episode.turns if t.role == role and t.rubric is not None]:
            means.append(fmean(scores))
    return fmean(means) if means else 0.0
