"""Trying a GPU's fast path before it is trusted: the fused functions, the kernel and the graph."""

import functools
import sys
from dataclasses import replace

import numpy as np
import torch

from itersynth.attention import Span, SpanAttention
from itersynth.files.config import Config
from itersynth.model import Fast, Model
from itersynth.policy import Sampling
from itersynth.sampler import Request, Sampler

# The mean gap in log π that rounding explains in the stand-in, by the bytes of a number.
ROUNDING = {4: 0.01, 2: 0.1}


@functools.cache
def check_fast_path(config: Config, dtype: torch.dtype, device: torch.device, wanted: bool) -> None:
    """If it fails or differs from the plain path, say so, and leave it off."""
    Fast.enabled &= wanted
    if not Fast.on(device):
        return
    try:
        gap = _gap(_stand_in(config, dtype, device))
        fault = "" if gap <= ROUNDING[dtype.itemsize] else f"is off by {gap:.2g} in log π"
    except Exception as error:  # no C compiler or Python.h for Triton, an old card, and so on
        fault = f"failed ({type(error).__name__}: {str(error)[-300:]})"

    Fast.enabled = not fault
    if fault and device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.default_stream())  # a failed capture leaves its own
        torch.cuda.synchronize()  # after an illegal access this raises: only --no-fast-path helps
    if fault:
        print(f"warning: the GPU's fast path {fault}; going on without it", file=sys.stderr)


def _stand_in(config: Config, dtype: torch.dtype, device: torch.device) -> Model:
    """A small random model with the real one's heads, so that it runs the very same kernel."""
    sizes = dict(vocab_size=512, hidden_size=128, intermediate_size=128, num_hidden_layers=2)
    # Every expert is chosen, so that rounding can't change the choice.
    config = replace(config, num_experts=config.num_experts_per_tok, lora_scale=0.1)
    model = Model(replace(config, **sizes), 512).requires_grad_(False)  # type: ignore[arg-type]
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5, generator=generator)
    return model.to(device, dtype)


def _gap(model: Model) -> float:
    """Decode a few tokens on the fast path, and score them on the plain one."""
    requests = [Request(list(range(length)), 5, length) for length in (3, 70)]
    Sampler(model, Sampling(), (), 256, 0).generate(requests)

    Fast.enabled = False
    gaps = []
    for request in requests:
        tokens = torch.tensor(request.tokens, device=model.embedding.device)
        positions = torch.arange(len(tokens), device=tokens.device)
        span = Span(np.arange(len(tokens)), len(tokens))
        attention = SpanAttention([span], model.config.num_key_value_heads, tokens.device)
        logits = model(tokens, positions, attention, lambda states, head: head(states))

        drawn = positions[len(request.prompt) :]
        plain = logits.log_softmax(-1)[drawn - 1, tokens[drawn]]
        gaps.append(plain.cpu() - torch.tensor(request.logprobs))
    return torch.cat(gaps).abs().mean().item()
