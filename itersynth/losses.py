"""The losses. Each returns a sum: the trainer divides by the count over all ranks and micro-batches.

Tensors have one entry per response token, but `advantages` has one per turn, and `turn` maps the two.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = {"cpu": 2**23, "cuda": 2**27}  # logits held at a time: 32 and 512 MiB


def token_logprobs(
    states: Tensor, head: Callable[[Tensor], Tensor], targets: Tensor, temperature: float, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """log π_θ(token) and the entropy there. Backward recomputes each chunk's logits and keeps none."""

    def scored(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # π_θ = softmax(logits / T): the policy that was sampled includes its temperature
        logprobs = (head(states) / temperature).log_softmax(-1)
        with torch.no_grad():
            entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs)
        return -F.nll_loss(logprobs, targets, reduction="none"), entropy

    rows = max(1, CHUNK[states.device.type] // vocabulary)
    if len(states) <= rows:
        return scored(states, targets)
    pieces = zip(states.split(rows), targets.split(rows), strict=True)
    logprobs, entropies = zip(*(checkpoint(scored, *piece, use_reentrant=False) for piece in pieces), strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def sft_loss(logprobs: Tensor) -> Tensor:
    # Cold-start SFT:  L = −mean over response tokens of log π_θ(token)
    return -logprobs.sum()


def grpo_loss(
    logprobs: Tensor, old: Tensor, sampler: Tensor, advantages: Tensor, turn: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum over tokens, and how many were clipped."""
    # GRPO:  ρ = π_θ(token) / π_old(token),  ε = 0.2 below and 0.28 above
    return clipped_objective(logprobs - old, old - sampler, advantages[turn], 0.2, 0.28)


def gspo_loss(
    logprobs: Tensor, old: Tensor, sampler: Tensor, advantages: Tensor, turn: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum over turns, and how many were clipped."""

    def turn_mean(values: Tensor) -> Tensor:
        return torch.zeros_like(advantages).index_add(0, turn, values) / turn.bincount()

    # GSPO:  ρ = exp(mean of a turn's token log-ratios),  ε = 3e-4 below and 4e-4 above
    return clipped_objective(turn_mean(logprobs - old), turn_mean(old - sampler), advantages, 3e-4, 4e-4)


def clipped_objective(log_ratio: Tensor, log_gap: Tensor, A: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    # Sampler correction:  w = min(π_old / π_sampler, 2), detached. The two differ by rounding alone.
    w = log_gap.detach().exp().clamp(max=2)
    # Clipped objective:  L = −w · min(ρA, clip(ρ, 1 − ε_low, 1 + ε_high) A)
    rho = log_ratio.exp()
    unclipped, clipped = rho * A, rho.clamp(1 - low, 1 + high) * A
    return -(w * torch.minimum(unclipped, clipped)).sum(), (clipped < unclipped).sum()


def kl_penalty(logprobs: Tensor, reference: Tensor) -> Tensor:
    # KL penalty:  KL = π_ref/π_θ − log(π_ref/π_θ) − 1
    log_ratio = reference - logprobs
    return (log_ratio.exp() - log_ratio - 1).sum()
