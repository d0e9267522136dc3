"""The decode step on a GPU: a Triton attention kernel, and a CUDA graph around it all.

Decoding reads all weights and all cached keys for one token a row, so it is bound by memory
traffic, provided that Python stays out of the way. Replaying a graph is one launch, however many
kernels it holds.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from itersynth.attention import by_head
from itersynth.kv_cache import BLOCK, KVCache, Lease
from itersynth.model import Model, fused

PROGRAMS = 1024  # enough to keep every multiprocessor of a large card reading


@triton.jit
def _attend_part(
    q: tl.tensor,  # [B, G, R, D], where R query heads share a key head
    keys: tl.tensor,  # [G, slots, D]
    values: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,  # [B, width]: the first slot of each of a row's blocks
    width: tl.tensor,
    positions: tl.tensor,  # [B]
    outputs: tl.tensor,  # [B, G, parts, R, D]
    log_sums: tl.tensor,  # [B, G, parts, R]
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    PADDED_R: tl.constexpr,  # tl.dot takes powers of two, from 16 up
    PADDED_D: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program: a part of one row's keys, for one key head and the query heads it serves."""
    head = tl.program_id(0)
    row = tl.program_id(1)
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    r = tl.arange(0, PADDED_R)
    d = tl.arange(0, PADDED_D)
    real = (r < R)[:, None] & (d < D)[None, :]
    query = tl.load(q + ((row * G + head) * R + r[:, None]) * D + d[None, :], mask=real, other=0.0)
    length = tl.load(positions + row).to(tl.int32) + 1
    share = tl.cdiv(tl.cdiv(length, parts), TILE) * TILE
    end = tl.minimum(length, (part + 1) * share)

    # Online softmax: the running maximum m, the sum s of exp(score − m), and the values weighted
    # likewise.
    m = tl.full([PADDED_R], -1e30, tl.float32)
    s = tl.zeros([PADDED_R], tl.float32)
    out = tl.zeros([PADDED_R, PADDED_D], tl.float32)

    for start in range(part * share, end, TILE):
        n = start + tl.arange(0, TILE)
        slot = tl.load(table + row * width + n // PAGE, mask=n < end, other=0) + n % PAGE
        at = (head * slots + slot[:, None]) * D + d[None, :]
        there = (n < end)[:, None] & (d < D)[None, :]
        k = tl.load(keys + at, mask=there, other=0.0)
        v = tl.load(values + at, mask=there, other=0.0)
        score = tl.dot(query, tl.trans(k), input_precision="ieee") * D**-0.5
        score = tl.where((n < end)[None, :], score, -1e30)
        new_m = tl.maximum(m, tl.max(score, 1))
        p = tl.exp(score - new_m[:, None])
        fade = tl.exp(m - new_m)
        s = s * fade + tl.sum(p, 1)
        out = out * fade[:, None] + tl.dot(p.to(v.dtype), v, input_precision="ieee")
        m = new_m

    s = tl.maximum(s, 1e-30)  # a part past the row's end saw no key, and gets no weight
    here = ((row * G + head) * parts + part) * R + r
    tl.store(outputs + here[:, None] * D + d[None, :], out / s[:, None], mask=real)
    tl.store(log_sums + here, m + tl.log(s), mask=r < R)


@fused
def _merge_parts(outputs: Tensor, log_sums: Tensor, dtype: torch.dtype) -> Tensor:
    return (outputs * log_sums.softmax(2)[..., None]).sum(2).to(dtype)


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor
) -> Tensor:
    """Attention for one query a row, reading the cache where it lies.

    Few rows are split into more parts.
    """
    B, H, D = q.shape
    G = keys.shape[1]
    R = H // G
    parts = max(2, min(32, PROGRAMS // (B * G)))
    outputs = q.new_empty(B, G, parts, R, D, dtype=torch.float32)
    log_sums = q.new_empty(B, G, parts, R, dtype=torch.float32)
    padded = [max(16, triton.next_power_of_2(size)) for size in (R, D)]
    tile = 128 // q.element_size()
    cache = by_head(keys), by_head(values), len(keys)
    arguments = q.contiguous(), *cache, table, table.stride(0), positions, outputs, log_sums
    _attend_part[G, B, parts](*arguments, G, R, D, *padded, BLOCK, tile)
    return _merge_parts(outputs, log_sums, q.dtype).view(B, H, D)


@functools.cache
def _capture_stream(config_id: int) -> torch.cuda.Stream:
    """One for each model, shared by its snapshots.

    Each stream has a cuBLAS workspace, which a graph may free.
    """
    return torch.cuda.Stream()


class DecodeGraphs:
    """A graph for each power of two of rows, captured when first needed.

    A graph always reads the same buffers.
    """

    def __init__(
        self, model: Model, cache: KVCache, draw: Callable[..., tuple[Tensor, Tensor]], window: int
    ) -> None:
        self.model = model
        self.cache = cache
        self.draw = draw
        self.device = model.embedding.device
        self.columns = 3 + triton.cdiv(window, BLOCK)
        self.captured: dict[int, tuple[Any, ...]] = {}  # by rows: inputs, numbers, replay, results
        self.pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    def run(
        self, tokens: list[int], leases: list[Lease], uniform: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        size = triton.next_power_of_2(len(tokens))
        # A row is its token, position and slot, then its blocks. Unused rows read and write the
        # spare slot.
        width = 3 + max(len(lease.blocks) for lease in leases)
        rows = np.full((size, width), self.cache.spare_slot)
        rows[:, :2] = 0
        for row, token, lease in zip(rows, tokens, leases, strict=False):
            row[:3] = token, lease.filled, lease.slots[lease.filled]
            row[3 : 3 + len(lease.blocks)] = lease.slots[: lease.filled + 1 : BLOCK]

        if size not in self.captured:
            self._capture(size)
        inputs, numbers, replay, (drawn, logprobs) = self.captured[size]
        inputs[:, : rows.shape[1]].copy_(torch.from_numpy(rows))
        numbers[: len(tokens)].copy_(torch.from_numpy(uniform))
        replay()
        return drawn[: len(tokens)], logprobs[: len(tokens)]

    def _capture(self, size: int) -> None:
        # The closures must not hold self: a cycle would keep the cache alive.
        model = self.model
        cache = self.cache
        draw = self.draw
        inputs = torch.full((size, self.columns), cache.spare_slot, device=self.device)
        inputs[:, :2] = 0
        numbers = torch.ones(size, device=self.device)
        results = (
            torch.zeros(size, dtype=torch.long, device=self.device),
            torch.zeros(size, device=self.device),
        )

        def step() -> None:
            tokens, positions, slots = inputs[:, :3].T.contiguous()

            def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                keys, values = cache.write(layer, slots, k, v)
                return decode_attention(q, keys, values, inputs[:, 3:], positions)

            logits = model(tokens, positions, attend, lambda states, head: head(states))
            for result, value in zip(results, draw(logits, numbers), strict=True):
                result.copy_(value)

        # Under Triton's interpreter, which is how a CPU tests this file, there is no graph.
        replay = step
        if self.device.type == "cuda":
            step()  # compile the kernels first: that can't happen during a capture
            graph = torch.cuda.CUDAGraph()
            # thread_local, since NCCL's watchdog makes CUDA calls of its own meanwhile
            with torch.cuda.graph(
                graph,
                self.pool,
                _capture_stream(id(model.config)),
                capture_error_mode="thread_local",
            ):
                step()
            replay = graph.replay
        self.captured[size] = inputs, numbers, replay, results
