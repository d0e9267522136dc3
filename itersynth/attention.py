"""Causal attention over ragged sequences that may share their beginnings.

Keys and values lie in one flat array of slots: the packed batch in training, the KV cache in sampling.
A sequence is a list of slots, so two that start alike simply list the same ones.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

ALONE = 2**16  # from this many query-key pairs on, a span gets a call of its own, with no padding or mask


def fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a GPU, compile a run of elementwise operations into one kernel."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def call(x: Tensor, *rest: Any) -> Tensor:
        return (compiled() if x.is_cuda else function)(x, *rest)

    return call


class Span(NamedTuple):
    """A sequence whose last `fresh` tokens are computed now. Their queries follow those of the span before."""

    slots: np.ndarray  # where each position's key and value lie
    fresh: int


class SpanAttention:
    """Spans of like size are padded into a bucket, which is one SDPA call. The plan serves every layer."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        buckets = defaultdict(list)
        for i, (slots, fresh) in enumerate(spans):
            size = fresh.bit_length(), (max(len(slots), 48) ** 2).bit_length()
            buckets[size if fresh * len(slots) < ALONE else i].append(i)

        fresh_counts = np.array([span.fresh for span in spans])
        lengths = np.array([len(span.slots) for span in spans])
        first_query, first_key = fresh_counts.cumsum() - fresh_counts, lengths.cumsum() - lengths
        all_slots = np.concatenate([span.slots for span in spans])
        queries, keys = [], []
        self.positions: list[Tensor] = []  # per bucket, [B, Q]: the last key that each query may see
        for members in buckets.values():
            fresh_here, length = fresh_counts[members, None], lengths[members, None]
            # Padding repeats a span's last query and last key, so it never reads an unwritten slot.
            q = np.minimum(np.arange(fresh_here.max()), fresh_here - 1)
            k = np.minimum(np.arange(length.max()), length - 1)
            queries.append((first_query[members, None] + q).ravel())
            keys.append(all_slots[first_key[members, None] + k].ravel())
            self.positions.append(torch.from_numpy(length - fresh_here + q).to(device))
        self.query_sizes, self.key_sizes = [len(q) for q in queries], [len(k) for k in keys]
        order = np.concatenate(queries)
        self.queries = torch.from_numpy(order).to(device)
        self.keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self.unpad = torch.from_numpy(np.unique(order, return_index=True)[1]).to(device)
        self.masks: dict[int, Tensor] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qs = q.index_select(0, self.queries).split(self.query_sizes)
        ks = k.index_select(0, self.keys).split(self.key_sizes)
        vs = v.index_select(0, self.keys).split(self.key_sizes)
        outputs = [self._bucket(i, *tensors) for i, tensors in enumerate(zip(qs, ks, vs, strict=True))]
        return torch.cat(outputs).index_select(0, self.unpad)

    def _bucket(self, i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Attention(q, k, v) = softmax(q kᵀ / √D + mask) v
        (B, Q), (_, H, D), G = self.positions[i].shape, q.shape, k.shape[1]
        k, v = k.view(B, -1, G, D).transpose(1, 2), v.view(B, -1, G, D).transpose(1, 2)
        K = k.shape[2]
        if Q * K >= ALONE and B == 1:
            # After a shared prefix the diagonal ends at the lower right; is_causal starts it at the upper left.
            mask = causal_lower_right(Q, K)
            out = F.scaled_dot_product_attention(q[None].transpose(1, 2), k, v, mask, enable_gqa=True)
            return out[0].transpose(0, 1)
        if i not in self.masks:
            hidden = torch.arange(K, device=q.device) > self.positions[i].repeat_interleave(H // G, 1)[:, None, :, None]
            self.masks[i] = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        # The H/G query heads that share a key head count as more queries, so each key is read once.
        q = q.view(B, Q, G, -1, D).transpose(1, 2).reshape(B, G, -1, D)
        out = F.scaled_dot_product_attention(q, k, v, self.masks[i])
        return out.unflatten(2, (Q, -1)).transpose(1, 2).reshape(B * Q, H, D)
