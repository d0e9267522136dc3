"""Causal attention over ragged sequences that may share their beginnings.

Keys and values lie in one flat array of slots: the packed batch in training, the KV cache in sampling.
A sequence is a list of slots, so two that start alike simply list the same ones. All that this file computes is

    for span in spans:
        for each of its last `fresh` positions p, whose query is the next row of q:
            out = softmax(query · k[span.slots[: p + 1]]ᵀ / √D) · v[span.slots[: p + 1]]

The rest groups spans into buckets, to do that in few calls. A first reading can skip it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

LARGE_SPAN = 2**16  # from this many query-key pairs on, a span gets a call of its own, with no padding or mask
MAX_SIBLINGS, MIN_SIBLING_KEYS = 8, 256  # for decoding spans that read their common beginning together
MIN_KEYS = 48  # shorter spans cost too little to sort any finer


class Span(NamedTuple):
    """A sequence whose last `fresh` tokens are computed now. Their queries follow those of the span before."""

    slots: np.ndarray  # where each position's key and value lie
    fresh: int


class Bucket(NamedTuple):
    """B rows of Q queries and K keys, which are computed in one call."""

    queries: np.ndarray  # [B, Q]
    slots: np.ndarray  # [B, K]
    visible: np.ndarray | None  # [B, Q, K]; None for a single span that is long enough to need no mask


def group_siblings(spans: Sequence[Span]) -> list[list[int]]:
    """Decoding spans with a long common beginning. As one row over all their keys, they read it once."""
    by_slot = defaultdict(list)
    for i, (slots, fresh) in enumerate(spans):
        if fresh == 1 and len(slots) >= MIN_SIBLING_KEYS:
            # Spans that share a slot share all before it. Look at a power of two, a third to two thirds of the way.
            by_slot[slots[2 ** int(math.log2(len(slots) * 2 // 3))]].append(i)
    groups = [group for group in by_slot.values() if len(group) > 1]
    return [group[start : start + MAX_SIBLINGS] for group in groups for start in range(0, len(group), MAX_SIBLINGS)]


def group_by_size(spans: Sequence[Span], indices: Iterable[int]) -> list[list[int]]:
    """Spans within a factor of 2 in queries and √2 in keys, so that padding them to one size wastes little."""
    groups = defaultdict(list)
    for i in indices:
        queries, keys = spans[i].fresh, len(spans[i].slots)
        size = queries.bit_length(), (max(keys, MIN_KEYS) ** 2).bit_length()
        groups[size if queries * keys < LARGE_SPAN else (i,)].append(i)
    return list(groups.values())


def buckets(spans: Sequence[Span]) -> Iterator[Bucket]:
    siblings = group_siblings(spans)
    others = group_by_size(spans, sorted(set(range(len(spans))).difference(*siblings)))
    counts, lengths = np.array([(span.fresh, len(span.slots)) for span in spans]).T[..., None]
    first_query, first_key = counts.cumsum(0) - counts, lengths.cumsum(0) - lengths
    all_slots = np.concatenate([span.slots for span in spans])
    for n, members in enumerate(siblings + others):
        # Padding repeats a span's last query and last key, so it never reads an unwritten slot.
        q = np.minimum(np.arange(counts[members].max()), counts[members] - 1)
        k = np.minimum(np.arange(lengths[members].max()), lengths[members] - 1)
        queries, slots = first_query[members] + q, all_slots[first_key[members] + k]
        if n < len(siblings):
            union, places = np.unique(slots, return_inverse=True)
            visible = np.zeros((len(members), len(union)), bool)
            np.put_along_axis(visible, places.reshape(slots.shape), True, 1)
            yield Bucket(queries.T, union[None], visible[None])
        elif len(members) == 1 and q.size * k.size >= LARGE_SPAN:
            yield Bucket(queries, slots, None)
        else:
            positions = lengths[members] - counts[members] + q
            yield Bucket(queries, slots, np.arange(k.shape[1]) <= positions[..., None])


class SpanAttention:
    """Built once for a pass, and called by every layer."""

    def __init__(self, spans: Sequence[Span], G: int, device: torch.device) -> None:
        self.buckets = list(buckets(spans))
        queries = np.concatenate([bucket.queries.ravel() for bucket in self.buckets])
        # Rows of k.flatten(0, 1), in the order [B, G, K] that the products want.
        keys = np.concatenate([(b.slots[:, None] * G + np.arange(G)[:, None]).ravel() for b in self.buckets])
        unpad = np.unique(queries, return_index=True)[1]
        self.queries, self.keys, self.unpad = (torch.from_numpy(x).to(device) for x in (queries, keys, unpad))
        self.masks: dict[int, Tensor] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        key_counts = [bucket.slots.size * k.shape[1] for bucket in self.buckets]
        qs = q.index_select(0, self.queries).split([bucket.queries.size for bucket in self.buckets])
        ks, vs = (x.flatten(0, 1).index_select(0, self.keys).split(key_counts) for x in (k, v))
        outputs = [self._attend(i, *tensors) for i, tensors in enumerate(zip(qs, ks, vs, strict=True))]
        return torch.cat(outputs).index_select(0, self.unpad)

    def _attend(self, i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Attention(q, k, v) = softmax(q kᵀ / √D + mask) v
        queries, slots, visible = self.buckets[i]
        (B, Q), K, (_, H, D) = queries.shape, slots.shape[1], q.shape
        k, v = k.view(B, -1, K, D), v.view(B, -1, K, D)
        G = k.shape[1]
        if visible is None:
            if q.is_cuda and q.dtype == torch.float32:  # the one kernel for that wants as many key heads as query heads
                k, v = k.repeat_interleave(H // G, 1), v.repeat_interleave(H // G, 1)
            # After a shared prefix the diagonal ends at the lower right; is_causal starts it at the upper left.
            mask = causal_lower_right(Q, K)
            out = F.scaled_dot_product_attention(q[None].transpose(1, 2), k, v, mask, enable_gqa=k.shape[1] < H)
            return out[0].transpose(0, 1)
        # The H/G query heads that share a key head count as more queries, so each key is read once.
        if i not in self.masks:
            seen = torch.from_numpy(visible).to(q.device).repeat_interleave(H // G, 1)[:, None]
            self.masks[i] = torch.where(seen, 0.0, -torch.inf).to(q.dtype)
        q = q.view(B, Q, G, -1, D).transpose(1, 2).reshape(B, G, -1, D)
        out = F.scaled_dot_product_attention(q, k, v, self.masks[i])
        return out.unflatten(2, (Q, -1)).transpose(1, 2).reshape(B * Q, H, D)
