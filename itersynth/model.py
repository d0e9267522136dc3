"""Qwen3, and SmolLM2, which is the same without the q/k norm.

One definition serves sampling and training. Tokens arrive as one flat sequence with no padding.
The caller brings the two things that differ: how queries find their keys, and what to make of the
last states.

Shapes: T tokens, C hidden size, H query heads, G key/value heads, D head size.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from itersynth.cpu import linear, packed

Result = TypeVar("Result")
# (layer, q [T, H, D], k [T, G, D], v [T, G, D]) → [T, H, D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Config:
    """Named as in a checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_position_embeddings: int
    tie_word_embeddings: bool
    qk_norm: bool


def rope_table(positions: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """cos and sin, each [T, 1, D]. In float32, the angles at position 30,000 are off by 0.002."""
    D = config.head_dim
    two_j = torch.arange(0, D, 2, dtype=torch.float64, device=positions.device)
    # angle_{p,j} = p · θ^(−2j/D)
    angle = positions[:, None, None] * config.rope_theta ** (-two_j / D)
    cos = angle.cos()
    sin = angle.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


class Fast:
    """Whether to use the GPU's fast path. run/fast_path.py turns it off if it fails its check."""

    enabled = True
    devices = ["cuda"]

    @classmethod
    def on(cls, device: torch.device) -> bool:
        return cls.enabled and device.type in cls.devices


def fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On the fast path, compile a run of elementwise operations into one kernel."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def call(x: Tensor, *rest: Any) -> Tensor:
        if not Fast.on(x.device):
            return function(x, *rest)
        # Each dtype, grad mode and size of 1 is a variant. Past 8, the rest would run uncompiled.
        # The limit holds only in the thread or task that sets it, so every call does.
        with torch._dynamo.config.patch(recompile_limit=64):
            return compiled()(x, *rest)

    return call


@fused
def rotate(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """Normalise each head (Qwen3 only), then apply RoPE, which pairs channel j with j + D/2."""
    if gain is not None:
        x = F.rms_norm(x, gain.shape, gain, eps)
    # (x₁, x₂) → (x₁ cos − x₂ sin, x₂ cos + x₁ sin)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


@fused
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        C = config.hidden_size
        H = config.num_attention_heads
        G = config.num_key_value_heads
        D = config.head_dim
        self.index = index
        self.heads = [H, G, G]
        self.eps = config.rms_norm_eps

        # The parameters' names are a checkpoint's keys, so they must stay as they are.
        self.attention_norm = nn.RMSNorm(C, self.eps)
        self.qkv = Linear(C, (H + 2 * G) * D, bias=False)
        self.q_gain = nn.Parameter(torch.ones(D)) if config.qk_norm else None
        self.k_gain = nn.Parameter(torch.ones(D)) if config.qk_norm else None
        self.out = Linear(H * D, C, bias=False)

        self.mlp_norm = nn.RMSNorm(C, self.eps)
        self.gate_up = Linear(C, 2 * config.intermediate_size, bias=False)
        self.down = Linear(config.intermediate_size, C, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = qkv.view(len(x), sum(self.heads), -1).split(self.heads, 1)
        q = rotate(q, self.q_gain, self.eps, cos, sin)
        k = rotate(k, self.k_gain, self.eps, cos, sin)
        attended = attend(self.index, q, k, v)
        x = x + self.out(attended.flatten(1))

        hidden = swiglu(self.gate_up(self.mlp_norm(x)))
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, config: Config, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary  # the tokenizer's size; the head may have spare rows
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        # A tied head is no second parameter, so sharding can't untie it.
        tied = config.tie_word_embeddings
        self.head = None if tied else nn.Parameter(torch.empty_like(self.embedding))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        readout: Callable[[Tensor, Callable[[Tensor], Tensor]], Result],
        recomputed: int = 0,
    ) -> Result:
        """Returns readout(states [T, C], head), where head(some states) gives their logits.

        So only the positions that are needed get projected, while FSDP still holds the head whole.
        """
        x = F.embedding(tokens, self.embedding)
        cos, sin = (table.to(x.dtype) for table in rope_table(positions, self.config))
        for index, layer in enumerate(self.layers):
            if index < recomputed:  # keep only the layer's input, and run it again in backward
                x = checkpoint(layer, x, cos, sin, attend, use_reentrant=False)
            else:
                x = layer(x, cos, sin, attend)
        return readout(x, self.logits)

    def pack(self) -> None:
        """Lay the matrices out for a CPU's fastest products. The model can then only be run."""
        for module in self.modules():
            if isinstance(module, Linear):
                module.weight = packed(module.weight)
        head = packed(self.embedding if self.head is None else self.head)
        if head.is_mkldnn:  # a tied one is now a copy
            self.head = head

    def logits(self, states: Tensor) -> Tensor:
        head = self.embedding if self.head is None else self.head
        logits = linear(self.norm(states), head)
        # Spare rows are cut for sampler and loss alike, after a product whose shape is aligned.
        return logits[:, : self.vocabulary].float()
