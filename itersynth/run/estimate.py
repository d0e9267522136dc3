"""What a training run will need, from the model's config alone, and refusing what can't fit.

tests/test_rehearsals.py holds the update's memory to a rehearsal of it on fake tensors.
"""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from itersynth.distributed import Ranks, compute_dtype, local_device
from itersynth.files.card import is_checkpoint, locate
from itersynth.files.config import Config, read_config
from itersynth.files.errors import UserError
from itersynth.losses import CHUNK
from itersynth.model import Fast
from itersynth.packing import Budget
from itersynth.weights import empty_model

GIB = 2**30
USABLE = 0.9  # of a card; the rest goes to CUDA, NCCL and fragmentation
# Any model beside the policy keeps its cache through the update, so it gets a small one.
HELPER_CACHE = 1 / 8  # of --kv-cache-gb
# Tokens in a pass. We stop at 8,192, whose matrix products should already keep a card busy.
GPU_BUDGETS = (8192, 6144, 4096, 2048, 1024, 512)
# A CPU gains little from longer passes, and its memory has other users.
CPU_BUDGETS = (2048, 1024, 512, 256)
CPU_ACTIVATIONS = 2 * GIB
UNFUSED = 1.7  # times the activations, when each elementwise operation keeps its own


@dataclass
class Needs:
    """Of one rank. Every size is in bytes."""

    config: Config
    ranks: int
    memory: float  # of its card, or its share of the machine's
    device: str  # cpu or cuda
    width: int  # of a number in the compute dtype
    max_context: int
    reference: bool  # whether there is a KL term
    fused: bool  # whether it is on a GPU's fast path
    helpers: float = 0  # a local judge, extractor or swapped role, each whole, with its KV cache

    def __post_init__(self) -> None:
        model = empty_model(self.config, 1)
        self.parameters = sum(p.numel() for p in model.parameters())
        trained = {name: p.numel() for name, p in model.trained().items()}
        self.trained = sum(trained.values())
        self.in_a_layer = sum(trained[name] for name in trained if name.startswith("layers.0."))
        self.window = min(self.max_context, self.config.max_position_embeddings)

    def state(self) -> float:
        """Its shard of the float32 weights and Adam's two moments, and what is never trained."""
        base = self.width * (self.parameters - self.trained)
        reference = self.width * self.reference * self.trained
        if not base:  # without LoRA, the reference is sharded too
            reference //= self.ranks
        return 12 * self.trained / self.ranks + base + reference + self.helpers

    def activations(self) -> float:
        """What one layer keeps of one token, for the backward pass."""
        return self.width * self.config.activations * (1 if self.fused else UNFUSED)

    def one_pass(self, tokens: int, recomputed: int) -> float:
        """The peak of a forward and backward pass."""
        c = self.config
        gradients = 4 * self.trained / self.ranks
        # FSDP holds the embedding and the head whole, with their gradients, and a few layers.
        outer = self.trained - c.num_hidden_layers * self.in_a_layer
        whole = self.width * (2 * outer + 4 * self.in_a_layer)

        kept = (c.num_hidden_layers - recomputed + 1) * self.activations()
        inputs = recomputed * c.hidden_size * self.width
        logits = 12 * min(CHUNK[self.device], tokens * c.vocab_size)
        return self.state() + gradients + whole + tokens * (kept + inputs) + logits

    def update(self, tokens: int) -> float:
        """The peak under this --micro-batch-tokens, whatever the lengths of the turns."""
        budget = Budget(tokens, self.config.num_hidden_layers)
        lengths = (tokens, budget.most, self.window)
        return max(self.one_pass(length, budget.recomputed(length)) for length in lengths)

    def rollout(self) -> float:
        """With a whole copy of what is trained, and the least KV cache: one full context."""
        c = self.config
        cached = 2 * c.num_hidden_layers * c.num_key_value_heads * c.head_dim * self.width
        prefill = self.activations() + cached
        return self.state() + self.width * self.trained + self.window * prefill

    def budget(self) -> int:
        """The most tokens that a pass can take without recomputing."""
        if self.device == "cpu":
            room = CPU_ACTIVATIONS / self.activations() / self.config.num_hidden_layers
            return next((n for n in CPU_BUDGETS if n <= room), CPU_BUDGETS[-1])
        fitting = (n for n in GPU_BUDGETS if self.update(n) <= USABLE * self.memory)
        return next(fitting, GPU_BUDGETS[-1])

    def spare(self, tokens: int) -> float:
        """What a card has left beside the update. A CPU has no graphs to spend it on."""
        return USABLE * self.memory - self.update(tokens) if self.device == "cuda" else 0

    def fits(self, tokens: int, rolls_out: bool) -> bool:
        peak = max(self.update(tokens or self.budget()), self.rollout() * rolls_out)
        return peak <= USABLE * self.memory


def needs_of(settings: Any, ranks: Ranks, kl: float = 0) -> Needs:
    """On this job's devices, or on those that --dry-run was told of."""
    device = local_device()
    if device.type == "cuda":
        # Not what another process holds, such as a retriever's.
        memory = min(ranks.gather(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()))
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    kind = "cuda" if settings.card_gb else device.type
    width = compute_dtype(settings.dtype, kind).itemsize

    helpers = 0.0
    for use, (model, _) in getattr(settings, "models", {}).items():
        if use != "model" and model and is_checkpoint(model):
            network = empty_model(read_config(locate(model, weights=False)), 1)
            helpers += width * sum(p.numel() for p in network.parameters())
            helpers += settings.kv_cache_gb * HELPER_CACHE * GIB * (kind == "cuda")

    return Needs(
        read_config(locate(settings.model, weights=False), settings.lora_rank),
        settings.cards or ranks.size,
        settings.card_gb * GIB or memory,
        kind,
        width,
        settings.max_context,
        kl > 0,
        kind == "cuda" and settings.fast_path and Fast.enabled,
        helpers,
    )


def check_room(settings: Any, ranks: Ranks, kl: float = 0, rolls_out: bool = False) -> None:
    """Print the memory and disk that the run takes, and stop it if they are not there."""
    needs = needs_of(settings, ranks, kl)
    tokens = settings.micro_batch_tokens or needs.budget()
    name = "CPU rank" if needs.device == "cpu" else "card"
    if needs.device == "cuda" and not settings.card_gb:
        name = torch.cuda.get_device_name()

    adapters = f", of which {needs.trained / 1e6:,.1f} are trained" * bool(needs.config.lora_rank)
    rollout = f"; rollout {_size(needs.rollout())}, and more KV cache where there is room"
    ranks.print(
        f"Device: {needs.ranks} × {name} of {needs.memory / GIB:.0f} GiB, "
        f"for {needs.parameters / 1e6:,.1f} million parameters{adapters}\n"
        f"Memory on each: update {_size(needs.update(tokens))}, "
        f"in passes of {tokens:,} tokens{rollout * rolls_out}"
    )
    if not needs.fits(settings.micro_batch_tokens, rolls_out):
        ways = f"What would: {_ways_out(needs, rolls_out)}"
        # A GPU's KV cache is allocated whole. Elsewhere, only a long turn takes that memory.
        least = needs if rolls_out and needs.device == "cuda" else replace(needs, max_context=1024)
        if not least.fits(settings.micro_batch_tokens, rolls_out):
            raise UserError(f"this does not fit. {ways}")
        ranks.print(f"warning: a turn of {needs.window:,} tokens does not fit. {ways}")
    ranks.on_rank_zero(_check_disk, settings, needs)


def _size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count > GIB else f"{count / 2**20:.0f} MiB"


def _ways_out(needs: Needs, rolls_out: bool) -> str:
    contexts = [n for n in (32768, 16384, 8192, 4096, 2048) if n < needs.window]
    choices = [
        {"the default --micro-batch-tokens": needs},
        {f"--max-context {n}": replace(needs, max_context=n) for n in contexts},
        {"--lora-rank 8": replace(needs, config=replace(needs.config, lora_rank=8))},
        {f"{n} cards (--nproc-per-node)": replace(needs, ranks=n) for n in (2, 4, 8, 16, 32, 64)},
        {f"cards of {n} GiB": replace(needs, memory=n * GIB) for n in (24, 40, 48, 80, 140, 180)},
    ]
    # Of each kind of change, the smallest that is enough.
    ways = [[way for way in kind if kind[way].fits(0, rolls_out)][:1] for kind in choices]
    return "; or ".join(ways[0] or sum(ways, [])) or "a smaller model"


def _check_disk(settings: Any, needs: Needs) -> None:
    out = Path(settings.out).absolute()
    # The oldest checkpoint is deleted only once the newest is whole.
    count = settings.keep_checkpoints + 1 if settings.save_every else 1
    count = min(count, settings.steps or count)
    needed = 12 * count * needs.trained + 4 * needs.parameters

    free = shutil.disk_usage(next(filter(Path.exists, [out, *out.parents]))).free
    free += sum(path.stat().st_size for path in out.glob("checkpoints/*/*.distcp"))
    print(
        f"Disk: {_size(needed)} at most, for the final model and {count} × "
        f"{_size(12 * needs.trained)} of checkpoints; {_size(free)} are free"
    )
    # A dry run for other cards is likely for another disk too.
    if needed > free and not settings.card_gb:
        raise UserError(
            f"the disk of {out} is too small. Choose another --out, a lower --keep-checkpoints, "
            "or --save-every 0, which saves one"
        )
