"""Causal attention over ragged sequences that may share their beginnings.

Keys and values lie in one flat array of slots: the packed batch in training, the KV cache in
sampling. A sequence is a list of slots, so two that start alike simply list the same ones.
All that this file computes is

    for span in spans:
        for each of its last `fresh` positions p, whose query is the next row of q:
            out = softmax(query · k[span.slots[: p + 1]]ᵀ / √D) · v[span.slots[: p + 1]]

The rest groups spans into buckets, to do that in few calls. A first reading can skip it.

Shapes: B rows, Q queries and K keys a row, H query heads, G key/value heads, D head size.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

LARGE_SPAN = 2**16  # from this many query-key pairs on, a span gets a call of its own
MIN_KEYS = 48  # shorter spans cost too little to sort any finer
TILE = 128  # queries at a time, so that their scores stay in a CPU's cache
KEPT_KEYS = 768  # backward computes longer rows of scores again, so that memory stays linear


class Span(NamedTuple):
    """A sequence whose last `fresh` tokens are computed now."""

    slots: np.ndarray  # where each position's key and value lie
    fresh: int


class Bucket(NamedTuple):
    """Spans that are computed in one call."""

    queries: np.ndarray  # [B, Q]: rows of q
    slots: np.ndarray  # [B, K]
    visible: np.ndarray | None  # [B, Q, K]; None for one large span, which is simply causal


class SpanAttention:
    """Built once for a pass, and called by every layer."""

    def __init__(self, spans: Sequence[Span], G: int, device: torch.device) -> None:
        self.buckets = list(buckets(spans))
        self.masks: dict[int, Tensor] = {}

        # The rows of q that each bucket needs, and the slot and head of its keys, as [B, G, K].
        queries = np.concatenate([bucket.queries.ravel() for bucket in self.buckets])
        pairs = [np.broadcast_arrays(b.slots[:, None], np.arange(G)[:, None]) for b in self.buckets]
        keys = np.concatenate([np.reshape(pair, (2, -1)) for pair in pairs], 1)

        # Padding repeats queries. This picks each one's first output, in the order of q.
        _, unpad = np.unique(queries, return_index=True)

        self.queries = torch.from_numpy(queries).to(device)
        self.slots, self.heads = torch.from_numpy(keys).to(device)
        self.unpad = torch.from_numpy(unpad).to(device)
        self.query_counts = [bucket.queries.size for bucket in self.buckets]
        self.key_counts = [bucket.slots.size * G for bucket in self.buckets]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = self.heads * len(k) + self.slots
        qs = q.index_select(0, self.queries).split(self.query_counts)
        ks = by_head(k).index_select(0, keys).split(self.key_counts)
        vs = by_head(v).index_select(0, keys).split(self.key_counts)
        outputs = [self._attend(i, qs[i], ks[i], vs[i]) for i in range(len(qs))]
        return torch.cat(outputs).index_select(0, self.unpad)

    def _attend(self, i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, slots, visible = self.buckets[i]
        B, K = slots.shape
        _, H, D = q.shape
        k = k.view(B, -1, K, D)
        v = v.view(B, -1, K, D)
        if visible is None:
            return causal_attention(q, k, v)

        if i not in self.masks:  # every layer uses the same
            mask = as_mask(torch.from_numpy(visible).to(q.device), q.dtype)
            self.masks[i] = mask.repeat_interleave(H // k.shape[1], 1)[:, None]
        return masked_attention(q, k, v, self.masks[i])


def by_head(x: Tensor) -> Tensor:
    """[S, G, D] → [G · S, D]: head g of slot s is row g · S + s. The cache lies so already."""
    return x.transpose(0, 1).flatten(0, 1)


def as_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """q is [B · Q, H, D], k and v are [B, G, K, D], and the mask is [B, 1, Q · H/G, K]."""
    B, G, _, D = k.shape
    Q = len(q) // B
    # The H/G query heads that share a key head count as more queries, so a key is read once.
    rows = q.view(B, Q, G, -1, D).transpose(1, 2).reshape(B, G, -1, D)

    # Attention(q, k, v) = softmax(q kᵀ / √D + mask) v
    if fused_is_slow(q):
        scores = rows / D**0.5 @ k.mT
        scores.detach()[..., -mask.shape[-1] :] += mask  # a constant, and perhaps for the last keys
        out = scores.softmax(-1) @ v
    else:
        out = F.scaled_dot_product_attention(rows, k, v, mask)
    return out.unflatten(2, (Q, -1)).transpose(1, 2).reshape(q.shape)


def fused_is_slow(q: Tensor) -> bool:
    """On a CPU in bfloat16, two plain products take half the time of PyTorch's fused kernel."""
    return q.is_cpu and q.dtype == torch.bfloat16


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For one span: q is [Q, H, D], and k and v are [1, G, K, D]."""
    Q, H, _ = q.shape
    _, G, K, _ = k.shape
    if fused_is_slow(q):
        return tiled_attention(q, k, v)
    if q.is_cuda and q.dtype == torch.float32:  # its one kernel wants a key head a query head
        k = k.repeat_interleave(H // G, 1)
        v = v.repeat_interleave(H // G, 1)

    # After a shared prefix the diagonal ends at the lower right. is_causal would start it top left.
    # Made at its real size, the mask would reserve Q · K floats that it never uses.
    mask = causal_lower_right(1, 1)
    mask.seq_len_q = Q
    mask.seq_len_kv = K
    q = q[None].transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=k.shape[1] < H)
    return out[0].transpose(0, 1)


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The same for a few queries at a time, over the keys that they can see."""
    Q, H, _ = q.shape
    _, G, K, _ = k.shape
    R = H // G
    # A tile sees all the keys before it, so only its own need a mask.
    causal = torch.full((TILE, TILE), -torch.inf, dtype=q.dtype).triu(1).repeat_interleave(R, 0)

    outputs = []
    seen = K - Q
    for tile in q.split(TILE):
        seen += len(tile)
        inputs = tile, k[:, :, :seen], v[:, :, :seen], causal[: len(tile) * R, : len(tile)]
        if q.requires_grad and seen > KEPT_KEYS:
            outputs.append(checkpoint(masked_attention, *inputs, use_reentrant=False))
        else:
            outputs.append(masked_attention(*inputs))
    return torch.cat(outputs)


def buckets(spans: Sequence[Span]) -> Iterator[Bucket]:
    # Where each span's queries start in q, and its keys in `all_slots`. Each is [spans, 1].
    fresh = np.array([span.fresh for span in spans])[:, None]
    lengths = np.array([len(span.slots) for span in spans])[:, None]
    first_query = fresh.cumsum(0) - fresh
    first_key = lengths.cumsum(0) - lengths
    all_slots = np.concatenate([span.slots for span in spans])

    for members in group_by_size(spans):
        q = padded_range(fresh[members])
        k = padded_range(lengths[members])
        queries = first_query[members] + q
        slots = all_slots[first_key[members] + k]

        if len(members) == 1 and q.size > 1 and q.size * k.size >= LARGE_SPAN:
            yield Bucket(queries, slots, None)
        else:
            # A query sees the keys up to its own position.
            positions = lengths[members] - fresh[members] + q
            visible = np.arange(k.shape[1]) <= positions[..., None]
            yield Bucket(queries, slots, visible)


def padded_range(counts: np.ndarray) -> np.ndarray:
    """[[2], [3]] → [[0, 1, 1], [0, 1, 2]]. Padding repeats, so it never reads an unwritten slot."""
    return np.minimum(np.arange(counts.max()), counts - 1)


def group_by_size(spans: Sequence[Span]) -> list[list[int]]:
    """Spans within a factor of 2 in queries and √2 in keys, so that padding wastes little."""
    groups = defaultdict(list)
    for i, (slots, queries) in enumerate(spans):
        keys = len(slots)
        size = queries.bit_length(), (max(keys, MIN_KEYS) ** 2).bit_length()
        alone = queries * keys >= LARGE_SPAN
        groups[i if alone else size].append(i)
    return list(groups.values())
