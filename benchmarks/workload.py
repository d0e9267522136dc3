"""What is measured: the work, its floor on this machine, and a clock."""

import json
import multiprocessing
import random
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from itersynth.distributed import local_device
from itersynth.files.card import TINY
from itersynth.files.config import Config, read_config
from itersynth.files.storage import write_json
from itersynth.packing import Sample, shared_lengths
from itersynth.weights import empty_model, write_weights

# hidden, MLP, layers, query heads, tied. "test" is for trying the GPU benchmarks' logic on a CPU.
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "1.7B": (2048, 6144, 28, 16, True),
    "8B": (4096, 12288, 36, 32, False),
    "moe": (2048, 768, 4, 32, False),  # 4 of Qwen3-30B-A3B's 48 layers
    "test": (64, 128, 2, 8, False),
}


class Row(NamedTuple):
    prompt: list[int]
    response: list[int]  # a sampler must draw this many tokens; an update is trained on these


class Machine(NamedTuple):
    bandwidth: float  # bytes a second
    matmul: float  # FLOP a second, in `dtype`
    dtype: str  # the faster of the two


def _text(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(100, 40000) for _ in range(length)]


def rows(prompts: int, samples: int, seed: int = 0) -> list[Row]:
    """Prompts of 200 to 600 tokens, and responses of 20 to 100."""
    rng = random.Random(seed)
    texts = [_text(rng, 200 + 400 * i // max(1, prompts - 1)) for i in range(prompts)]
    return [Row(text, _text(rng, rng.randint(20, 100))) for text in texts for _ in range(samples)]


def even_rows(count: int, seed: int = 0) -> list[Row]:
    """Prompts of 512 tokens that share nothing, and responses of 64."""
    rng = random.Random(seed)
    return [Row(_text(rng, 512), _text(rng, 64)) for _ in range(count)]


def turns(episodes: int, seed: int = 0) -> list[list[Row]]:
    """One round of a group: its Planner turns, and then its Synthesizer turns.

    A state is 500 tokens of instructions and question, which the group shares, and 1,000 of
    summary. The Synthesizer reads it again, and then 3,000 tokens of results.
    """
    rng = random.Random(seed)
    question = _text(rng, 500)
    states = [question + _text(rng, 1000) for _ in range(episodes)]
    planner = [Row(state, _text(rng, rng.randint(100, 300))) for state in states]
    read = [state + _text(rng, 3000) for state in states]
    return [planner, [Row(prompt, _text(rng, rng.randint(200, 400))) for prompt in read]]


def warm_up_rows(work: list[Row]) -> list[Row]:
    """Other tokens, so that no cache helps.

    A GPU warms up on the same shapes, to compile for them. On a CPU the last four rows are enough.
    They are the longest, so the memory that a step needs has been touched, as in a long run.
    """
    short = 0 if torch.cuda.is_available() else len(work) - 4
    return [
        Row(prompt[:-17:-1], response[:3]) if i < short else Row(prompt[::-1], response)
        for i, (prompt, response) in enumerate(work)
    ]


def clock(work: Callable[[], object], repeats: int = 1) -> float:
    """Median seconds."""
    times = []
    for _ in range(repeats):
        start = now()
        work()
        times.append(now() - start)
    return median(times)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    # cuDNN's attention slows transformers' ragged decoding, as it would ours.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return function(*arguments), peak_gib()


def alone(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result and the peak memory, from a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_peak, function, *arguments).result()


def measure_machine() -> Machine:
    device = local_device()
    data = torch.ones(2**28, device=device)
    large = 8192 if device.type == "cuda" else 2048

    def rate(dtype: str, n: int) -> float:
        a = torch.randn(n, n, device=device).to(getattr(torch, dtype))
        return 2 * n**3 / clock(lambda: a @ a, 9)

    # On small matrices first: without the instructions for it, bfloat16 would take minutes.
    best = max(("float32", "bfloat16"), key=lambda dtype: rate(dtype, large // 4))
    return Machine(data.nbytes / clock(data.sum, 9), rate(best, large), best)


def sizes(config: Config) -> tuple[int, int, int]:
    """Parameters that a token meets in the layers and the head, and numbers cached for it."""
    config = replace(config, num_experts=config.num_experts_per_tok)
    layers = sum(parameter.numel() for parameter in empty_model(config, 1).layers.parameters())
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return layers, config.vocab_size * config.hidden_size, cached


def attention_flops(config: Config, pairs: float) -> float:
    return 4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * pairs


def floors(config: Config, waves: list[list[Row]], machine: Machine) -> dict[str, float]:
    """Seconds that the hardware needs if each distinct beginning is computed once, each distinct
    prompt is read once a step, and nothing else costs.
    """
    layers, head, cached = sizes(config)
    width = getattr(torch, machine.dtype).itemsize

    prefill = 0.0
    prompts = sorted(row.prompt for wave in waves for row in wave)
    lengths = shared_lengths([Sample(prompt, []) for prompt in prompts])
    for prompt, shared in zip(prompts, lengths, strict=True):
        pairs = (len(prompt) ** 2 - shared**2) / 2
        prefill += 2 * layers * (len(prompt) - shared) + attention_flops(config, pairs)

    sampler = prefill / machine.matmul
    forward = prefill
    for wave in waves:
        for t in range(max(len(row.response) for row in wave)):
            live = [tuple(row.prompt) for row in wave if len(row.response) > t]
            flops = sum(2 * (layers + head) + attention_flops(config, len(p) + t) for p in live)
            read = layers + head + cached * (sum(map(len, set(live))) + t * len(live))
            sampler += max(flops / machine.matmul, read * width / machine.bandwidth)
            forward += flops
    update = 3 * forward / machine.matmul
    lora_step = sampler + update * 2 / 3  # frozen matrices need no gradient
    return {"sampler": sampler, "update": update, "step": sampler + update, "lora_step": lora_step}


def random_qwen3(shape: str, folder: Path) -> Path:
    """A checkpoint in a published shape, with random weights and a tokenizer of the right size."""
    hidden, mlp, layers, heads, tied = SHAPES[shape]
    raw = json.loads((TINY / "config.json").read_text()) | {
        "hidden_size": hidden,
        "intermediate_size": mlp,
    }
    raw |= {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }
    raw |= {"vocab_size": 151936, "tie_word_embeddings": tied, "max_position_embeddings": 40960}
    if shape == "moe":
        raw.update(model_type="qwen3_moe", num_experts=128, num_experts_per_tok=8)
        raw.update(moe_intermediate_size=mlp, norm_topk_prob=True, num_key_value_heads=4)
        raw.update(vocab_size=49152)  # the whole head would outweigh so few layers
    write_json(folder / "config.json", raw)
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {
        f"spare{i}": i
        for i in range(len(tokenizer["model"]["vocab"]), min(151669, raw["vocab_size"]))
    }
    write_json(folder / "tokenizer.json", tokenizer)
    shutil.copy(TINY / "tokenizer_config.json", folder)
    config = read_config(folder)
    device = local_device()
    weights = (
        (
            name,
            torch.empty(p.shape, dtype=torch.bfloat16, device=device).normal_(
                float(p.ndim == 1), 0.02
            ),
        )
        for name, p in empty_model(config, 1).named_parameters()
    )
    write_weights(folder, config, weights)
    return folder
