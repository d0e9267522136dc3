"""Qwen3. SmolLM2 is the same without the q/k norm, and Qwen2.5 has a bias in its place.

One definition serves sampling and training. Tokens arrive as one flat sequence with no padding.
The caller brings the two things that differ: how queries find their keys, and what to make of the
last states.

Shapes: T tokens, C hidden size, H query heads, G key/value heads, D head size.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from itersynth.devices.cpu import linear, packed
from itersynth.files.config import Config, Yarn
from itersynth.lora import Projection, is_adapter
from itersynth.moe import mixture

Result = TypeVar("Result")
# (layer, q [T, H, D], k [T, G, D], v [T, G, D]) → [T, H, D]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def rope_table(positions: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """cos and sin, each [T, 1, D]. In float32, the angles at position 30,000 are off by 0.002."""
    D = config.head_dim
    j = torch.arange(D // 2, dtype=torch.float64, device=positions.device)
    # angle_{p,j} = p · θ^(−2j/D)
    angle = positions[:, None, None] * config.rope_theta ** (-2 * j / D)
    gain = 1.0
    if config.yarn:
        angle = angle * yarn_slowing(j, config.yarn, D, config.rope_theta)
        gain = config.yarn.gain
    cos = gain * angle.cos()
    sin = gain * angle.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def yarn_slowing(j: Tensor, yarn: Yarn, D: int, theta: float) -> Tensor:
    """YaRN stretches the window: fast pairs keep their pace, and slow ones fall to 1 / factor."""

    def pair_that_turns(times: float) -> float:
        return D / 2 * math.log(yarn.window / (2 * math.pi * times), theta)

    first = max(math.floor(pair_that_turns(yarn.fast)), 0)
    last = min(math.ceil(pair_that_turns(yarn.slow)), D - 1)
    ramp = ((j - first) / max(last - first, 1e-3)).clamp(0, 1)
    return 1 - ramp + ramp / yarn.factor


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
    warnings.filterwarnings("ignore", r"\s*Online softmax")  # the compiler's note on its own choice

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


class Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        C = config.hidden_size
        H = config.num_attention_heads
        G = config.num_key_value_heads
        D = config.head_dim
        E = config.num_experts
        inner = config.intermediate_size
        self.config = config
        self.index = index
        self.heads = [H, G, G]
        self.eps = config.rms_norm_eps

        # The parameters' names are a checkpoint's keys, so they must stay as they are.
        self.attention_norm = nn.RMSNorm(C, self.eps)
        self.qkv = Projection(config, C, [H * D, G * D, G * D], bias=config.qkv_bias)
        self.q_gain = nn.Parameter(torch.ones(D)) if config.qk_norm else None
        self.k_gain = nn.Parameter(torch.ones(D)) if config.qk_norm else None
        self.out = Projection(config, H * D, [C])

        self.mlp_norm = nn.RMSNorm(C, self.eps)
        self.router = nn.Linear(C, E, bias=False) if E else None
        self.gate_up = Projection(config, C, [inner, inner], E)
        self.down = Projection(config, inner, [C], E)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = qkv.view(len(x), sum(self.heads), -1).split(self.heads, 1)
        q = rotate(q, self.q_gain, self.eps, cos, sin)
        k = rotate(k, self.k_gain, self.eps, cos, sin)
        attended = attend(self.index, q, k, v)
        x = x + self.out(attended.flatten(1))

        normed = self.mlp_norm(x)
        if self.router:
            return x + mixture(normed, self.router(normed), self.mlp, self.config)
        return x + self.mlp(normed)

    def mlp(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        return self.down(swiglu(self.gate_up(x, ends)), ends)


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

        for name, parameter in self.named_parameters():  # under LoRA, only the adapters learn
            parameter.requires_grad = is_adapter(name) or not config.lora_rank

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

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def pack(self) -> None:
        """Lay the matrices out for a CPU's fastest products. The model can then only be run."""
        for module in self.modules():
            if isinstance(module, Projection):
                module.weight = packed(module.weight)
        head = packed(self.embedding if self.head is None else self.head)
        if head.is_mkldnn:  # a tied one is now a copy
            self.head = head

    def logits(self, states: Tensor) -> Tensor:
        head = self.embedding if self.head is None else self.head
        logits = linear(self.norm(states), head)
        # Spare rows are cut for sampler and loss alike, after a product whose shape is aligned.
        return logits[:, : self.vocabulary].float()
