"""From turns to micro-batches with no padding, in which a shared beginning is computed once.

A group's turns start alike: the same instructions, question, and often summary. Sorted, each sample shares
the most with the one just before it, so it borrows that one's slots and adds only the rest:

    sample   a b c d  |  a b c e f  |  a g          tokens   a b c d e f g
    slots    0 1 2 3  |  0 1 2 4 5  |  0 6

The gradient is exactly that of computing each sample alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from itersynth.attention import Span

SHARED_COST = 1 / 16  # a borrowed token is still attended to, which costs about this much of a fresh one


@dataclass
class Sample:
    prompt: list[int]
    response: list[int]
    advantage: float = 1.0
    logprobs: Sequence[float] = ()  # the sampler's; SFT has none

    def __post_init__(self) -> None:
        self.inputs = np.array(self.prompt + self.response[:-1])  # the last token is predicted, never read


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    n = min(len(a), len(b))
    differs = a[:n] != b[:n]
    return int(differs.argmax()) if differs.any() else n


class Batch:
    """One micro-batch. R is the number of response tokens, S of samples."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        # A rank with no work must still take part in FSDP's collectives, so it computes one token for nothing.
        self.idle = not samples
        samples = samples or [Sample([0], [0], 0.0, [0.0])]
        tokens, positions, spans, predictors = [], [], [], []
        previous = slots = np.empty(0, np.int64)
        size = 0
        for sample in samples:
            shared = shared_length(previous, sample.inputs)
            fresh = len(sample.inputs) - shared
            previous, slots = sample.inputs, np.concatenate([slots[:shared], np.arange(size, size + fresh)])
            size += fresh
            tokens.append(sample.inputs[shared:])
            positions.append(np.arange(shared, shared + fresh))
            spans += [Span(slots, fresh)] if fresh else []
            predictors.append(slots[len(sample.prompt) - 1 :])  # the state at position p predicts token p + 1

        def joined(parts: Sequence[Sequence[float] | np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        self.tokens, self.positions, self.spans = joined(tokens), joined(positions), spans  # [T]
        self.predictors, self.targets = joined(predictors), joined([s.response for s in samples])  # [R]
        self.sampler_logprobs = joined([s.logprobs for s in samples]).float()  # [R]
        self.turn = joined([np.full(len(s.response), i) for i, s in enumerate(samples)])  # [R]: each token's sample
        self.advantages = torch.tensor([s.advantage for s in samples], device=device)  # [S]
        self.old_logprobs: Tensor | None = None  # [R]; needed only once the weights have moved


def split_micro_batches(samples: Sequence[Sample], budget: int, ranks: int) -> list[list[list[Sample]]]:
    """Each rank's micro-batches: equally many, and about equal in tokens. Every rank works out the same plan."""
    ordered = sorted(samples, key=lambda sample: sample.prompt + sample.response)
    shared = [shared_length(ordered[i - 1].inputs, s.inputs) if i else 0 for i, s in enumerate(ordered)]
    costs = [len(sample.inputs) - n * (1 - SHARED_COST) for sample, n in zip(ordered, shared, strict=True)]

    def cut(limit: float) -> list[list[Sample]]:
        batches: list[list[Sample]] = []
        used = math.inf
        for sample, cost in zip(ordered, costs, strict=True):
            if used + cost > limit:  # a sample longer than the limit goes alone, and whole
                batches.append([])
                used, cost = 0, len(sample.inputs)
            batches[-1].append(sample)
            used += cost
        return batches

    # The budget says how many micro-batches there must be. The lowest limit that needs no more evens them out.
    count = math.ceil(len(cut(budget)) / ranks) * ranks
    low, high = 0, budget
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if len(cut(middle)) <= count else (middle, high)
    # Ranks move in step, so those of like size run side by side.
    batches = sorted(cut(high), key=lambda batch: -max(high, len(batch[0].inputs)))
    batches += [[] for _ in range(count - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]
