"""Qwen3-MoE's mixture of experts: each token goes through k of a layer's E MLPs.

Shapes: T tokens, C hidden size.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from itersynth.files.config import Config


def route(logits: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [T, k]."""
    # Routing:  g = the top k of softmax(W_router x)
    p = logits.softmax(-1, dtype=torch.float32)
    gates, chosen = p.topk(config.num_experts_per_tok)
    if config.norm_topk_prob:
        gates = gates / gates.sum(-1, keepdim=True)
    return chosen, gates.to(logits.dtype)


def mixture(
    x: Tensor, logits: Tensor, mlp: Callable[[Tensor, Tensor], Tensor], config: Config
) -> Tensor:
    chosen, gates = route(logits, config)
    T, k = chosen.shape

    # Sort the T · k choices by expert, so that each expert's rows lie together. No shape depends on
    # the choices, so a CUDA graph can hold this. An expert with no row gets a gradient of zero.
    experts, order = chosen.flatten().sort(stable=True)
    each = torch.arange(config.num_experts, device=x.device)
    ends = torch.searchsorted(experts, each, right=True, out_int32=True)
    outputs = mlp(x.index_select(0, order // k), ends)

    # Mixture:  y = Σ over the chosen experts of g_e · MLP_e(x)
    outputs = outputs.index_select(0, order.argsort()).view(T, k, -1)
    return (gates[..., None] * outputs).sum(1)
