"""The KV cache: blocks of slots that requests borrow, and share where their tokens start alike."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from itersynth.model import Model

BLOCK = 8  # tokens


@dataclass
class Lease:
    """The blocks of one sequence."""

    slots: np.ndarray  # where each position's key and value lie; longer than the part in use
    blocks: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)  # of the full blocks, by which others find them
    filled: int = 0  # positions that it need not compute


class KVCache:
    def __init__(self, model: Model, tokens: int) -> None:
        # One more block takes the writes of a CUDA graph's unused rows.
        self.spare_slot = math.ceil(tokens / BLOCK) * BLOCK
        self.memory = model.embedding.new_empty(_shape(model, self.spare_slot + BLOCK))
        self.layers = [tuple(layer) for layer in self.memory.transpose(2, 3)]  # each [slot, G, D]
        self.clear()

    def clear(self) -> None:
        count = self.spare_slot // BLOCK
        self.users = [0] * count
        # A free block keeps its content until it is needed. The longest free goes first.
        self.free = OrderedDict.fromkeys(range(count))
        self.block_of: dict[int, int] = {}
        self.hash_of: dict[int, int] = {}

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all of the layer's."""
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, k), values.index_copy_(0, slots, v)

    def open(self, tokens: list[int], max_length: int) -> Lease:
        """Lease the longest cached beginning, short of the last token, whose logits are needed."""
        lease = Lease(np.empty(max_length + BLOCK, np.int64))
        while lease.filled + BLOCK < len(tokens):
            prefix = _next_hash(lease, tokens)
            if prefix not in self.block_of:
                break
            self._take(lease, self.block_of[prefix])
            lease.hashes.append(prefix)
            lease.filled += BLOCK
        return lease

    def extend(self, lease: Lease, tokens: list[int], spare: int = 0) -> bool:
        """Make room for all of `tokens`, if that leaves `spare` blocks free.

        Blocks get their hashes before they are computed, so a group that arrives together computes
        its prompt once. That is safe, since a step writes all of a layer's keys before it reads
        any.
        """
        needed = math.ceil(len(tokens) / BLOCK) - len(lease.blocks)
        if needed + spare > len(self.free):
            return False

        for _ in range(needed):
            block = next(iter(self.free))
            if block in self.hash_of:
                del self.block_of[self.hash_of.pop(block)]
            self._take(lease, block)

        while len(lease.hashes) < len(tokens) // BLOCK:
            prefix = _next_hash(lease, tokens)
            block = lease.blocks[len(lease.hashes)]
            lease.hashes.append(prefix)
            if prefix not in self.block_of:
                self.block_of[prefix] = block
                self.hash_of[block] = prefix
        return True

    def close(self, lease: Lease) -> None:
        for block in reversed(lease.blocks):  # others have less use for an end than a beginning
            self.users[block] -= 1
            if not self.users[block]:
                self.free[block] = None

    def _take(self, lease: Lease, block: int) -> None:
        self.free.pop(block, None)
        self.users[block] += 1
        start = len(lease.blocks) * BLOCK
        lease.slots[start : start + BLOCK] = range(block * BLOCK, (block + 1) * BLOCK)
        lease.blocks.append(block)


def _next_hash(lease: Lease, tokens: list[int]) -> int:
    """Of the next block's tokens and the hash before it, so that it stands for the whole prefix."""
    start = len(lease.hashes) * BLOCK
    return hash((*lease.hashes[-1:], *tokens[start : start + BLOCK]))


def _shape(model: Model, slots: int) -> tuple[int, ...]:
    """[layer, key or value, G, slot, D]. Each head's keys lie together, as they are read."""
    config = model.config
    return config.num_hidden_layers, 2, config.num_key_value_heads, slots, config.head_dim


def affordable_tokens(model: Model, window: int, cap_gb: float) -> int:
    weight = model.embedding
    room = 2.0 * 2**30
    if weight.is_cuda:
        torch.cuda.empty_cache()
        longest_prefill = window * model.config.activations * weight.element_size()
        room = 0.8 * (torch.cuda.mem_get_info(weight.device)[0] - longest_prefill)
    per_token = math.prod(_shape(model, 1)) * weight.element_size()
    return int(min(room, cap_gb * 2**30) // per_token)
