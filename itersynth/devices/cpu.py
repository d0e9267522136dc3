"""What makes a CPU fast, with no compiler. A first reading can skip it.

Shapes: B rows, K keys a row, H query heads, G key/value heads, D head size, S slots.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itersynth.attention import Span, as_mask, buckets, by_head

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
WORTH_PACKING = 2**17  # numbers in a matrix; below it, preparing for each new shape costs more


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, and the next layer then faults each page in again."""
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_THRESHOLD, 2**28):
            mallopt(M_TRIM_THRESHOLD, -1)


def packed(weight: Any) -> nn.Parameter:
    """A frozen matrix in oneDNN's own layout, into which it is otherwise copied at every use."""
    suited = ("AVX2", "AVX512") if weight.dtype == torch.float32 else ("AVX512",)
    pays = weight.numel() >= WORTH_PACKING and torch.backends.cpu.get_cpu_capability() in suited
    if not pays or weight.is_mkldnn or weight.ndim > 2:
        return weight
    return nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(weight, 16), requires_grad=False)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, for a packed matrix too."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class DecodeAttention:
    """SpanAttention for one query a span. It reads the values where they lie, with no copy."""

    def __init__(self, spans: Sequence[Span], H: int, cache: Tensor) -> None:
        *_, G, S, _ = cache.shape
        self.buckets = []
        for queries, slots, visible in buckets(spans):
            # The rows of by_head(k) that each span and head reads.
            keys = torch.from_numpy(np.arange(G)[:, None] * S + slots[:, None]).int()  # [B, G, K]
            values = keys.repeat_interleave(H // G, 1).flatten(0, 1)  # [B · H, K]
            mask = as_mask(torch.from_numpy(visible), cache.dtype).repeat_interleave(G, 0)
            self.buckets.append((torch.from_numpy(queries[:, 0]), keys.flatten(), values, mask))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, H, D = q.shape
        out = torch.empty_like(q)
        for rows, keys, values, mask in self.buckets:
            my_q = q.index_select(0, rows).view(len(mask), -1, D)
            my_k = by_head(k).index_select(0, keys).view(len(mask), -1, D)
            scores = torch.baddbmm(mask, my_q, my_k.mT, alpha=D**-0.5)
            weights = scores.softmax(-1).view(values.shape)
            # A weighted sum of some rows of a table is just what embedding_bag computes.
            sums = F.embedding_bag(values, by_head(v), mode="sum", per_sample_weights=weights)
            out.index_copy_(0, rows, sums.view(-1, H, D))
        return out
