"""The KV cache: blocks of slots that requests borrow, and share wherever their tokens start alike."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch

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
        config, count = model.config, -(-tokens // BLOCK)
        # [layer, key or value, slot, G, D]. One spare block takes the writes of a CUDA graph's unused rows.
        shape = config.num_hidden_layers, 2, (count + 1) * BLOCK, config.num_key_value_heads, config.head_dim
        self.memory = model.embedding.new_empty(shape)
        self.layers = [tuple(layer) for layer in self.memory]
        self.spare_slot = count * BLOCK
        self.users = [0] * count
        # A free block keeps its content until it is needed. The one that has been free longest goes first.
        self.free = OrderedDict.fromkeys(range(count))
        self.block_of: dict[int, int] = {}
        self.hash_of: dict[int, int] = {}

    def write(self, layer: int, slots: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Store new keys and values, and return all of the layer's."""
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, k), values.index_copy_(0, slots, v)

    def open(self, tokens: list[int], max_length: int) -> Lease:
        """A lease on the longest cached beginning of `tokens`, short of the last: its logits are needed."""
        lease = Lease(np.empty(max_length + BLOCK, np.int64))
        while lease.filled + BLOCK < len(tokens) and (prefix := _next_hash(lease, tokens)) in self.block_of:
            self._take(lease, self.block_of[prefix])
            lease.hashes.append(prefix)
            lease.filled += BLOCK
        return lease

    def extend(self, lease: Lease, tokens: list[int], spare: int = 0) -> bool:
        """Make room for all of `tokens`, if that leaves `spare` blocks free.

        Blocks get their hashes before they are computed. That is safe, since a step writes all of a layer's keys
        before it reads any, and it lets a group that arrives together compute its prompt once.
        """
        needed = -(-len(tokens) // BLOCK) - len(lease.blocks)
        if needed + spare > len(self.free):
            return False
        for _ in range(needed):
            block = next(iter(self.free))
            if block in self.hash_of:
                del self.block_of[self.hash_of.pop(block)]
            self._take(lease, block)
        while len(lease.hashes) < len(tokens) // BLOCK:
            prefix, block = _next_hash(lease, tokens), lease.blocks[len(lease.hashes)]
            lease.hashes.append(prefix)
            if prefix not in self.block_of:
                self.block_of[prefix], self.hash_of[block] = block, prefix
        return True

    def close(self, lease: Lease) -> None:
        for block in reversed(lease.blocks):  # an ending is of less use to others than a beginning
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
    """Of the next block's tokens and of the hash before it, so that it stands for the whole prefix."""
    start = len(lease.hashes) * BLOCK
    return hash((*lease.hashes[-1:], *tokens[start : start + BLOCK]))


def affordable_tokens(model: Model, cap_gb: float) -> int:
    config, weight = model.config, model.embedding
    if weight.is_cuda:
        torch.cuda.empty_cache()
    room = 0.8 * torch.cuda.mem_get_info(weight.device)[0] if weight.is_cuda else 2 * 2**30
    per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * weight.element_size()
    return int(min(room, cap_gb * 2**30) // per_token)
