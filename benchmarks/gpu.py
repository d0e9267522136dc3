"""The GPU's own targets, on random weights in Qwen3's shapes.

`make gpu` runs this with every other GPU check.

python -m benchmarks.gpu (without a GPU, a toy shape tries the logic and the figures mean nothing)
"""

import random
import tempfile
from pathlib import Path

import torch

from benchmarks.workload import (
    Machine,
    alone,
    attention_flops,
    clock,
    measure_machine,
    random_qwen3,
    sizes,
)
from itersynth.distributed import Ranks, free_memory, local_device
from itersynth.packing import Batch, Sample
from itersynth.policy import Sampling
from itersynth.sampler import Request, Sampler
from itersynth.settings import Settings, TrainFlags
from itersynth.trainer import Trainer, batch_logprobs
from itersynth.weights import load_model

VOCABULARY = 151669


def _text(length: int) -> list[int]:
    return [random.randrange(100, VOCABULARY) for _ in range(length)]


def decode(folder: Path, machine: Machine, rows: int, length: int) -> float:
    """A whole step, with sampling and Python, as a share of the memory bandwidth."""
    model = load_model(folder, VOCABULARY, torch.bfloat16, local_device())
    sampler = Sampler(model, Sampling(), (), length + 64, Settings.kv_cache_gb)
    for seed in range(rows):
        sampler.add(Request(_text(length), 64, seed))
    while sampler.waiting:
        sampler.step()
    sampler.step()  # captures the graph
    layers, head, cached = sizes(model.config)
    seconds = clock(sampler.step, 21)
    assert len(sampler.running) == rows
    return 2 * (layers + head + cached * rows * length) / seconds / machine.bandwidth


def backward(folder: Path, machine: Machine, length: int) -> float:
    """Forward and backward over ragged turns, as a share of the matmul rate.

    One card can't hold 8B's optimiser.
    """
    model = load_model(folder, VOCABULARY, torch.bfloat16, local_device()).requires_grad_()
    samples = [
        Sample(_text(n - n // 4), _text(n // 4))
        for n in (length // 8, 3 * length // 8, length // 2)
    ]

    def run() -> None:
        batch_logprobs(model, Batch(samples, local_device()), 1.0)[0].sum().backward()

    run()
    layers, head, _ = sizes(model.config)
    pairs = sum(len(sample.inputs) ** 2 / 2 for sample in samples)
    flops = 3 * (2 * layers * length + 2 * head * length / 4 + attention_flops(model.config, pairs))
    return flops / clock(run, 5) / machine.matmul


def one_rank_of_eight(folder: Path, length: int) -> None:
    """Two steps at full context.

    The other seven ranks are faked, so only the memory is real, and NCCL's is missing.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    ranks = Ranks()
    ranks.size = 8
    ranks.gather = lambda value: [value]  # type: ignore[method-assign]
    trainer = Trainer(TrainFlags(model=str(folder), dtype="bfloat16"), ranks, "grpo")
    turns = [
        Sample(_text(length - length // 4), _text(length // 4), 1.0, [-10.0] * (length // 4))
        for _ in range(2)  # the second pass runs beside the gradients of the first
    ]

    def report(phase: str) -> None:
        if torch.cuda.is_available():
            peaks = (
                torch.cuda.max_memory_allocated() / 2**30,
                torch.cuda.max_memory_reserved() / 2**30,
            )
            print(
                "  {}: peak {:.1f} GiB allocated, {:.1f} reserved".format(phase, *peaks), flush=True
            )
            torch.cuda.reset_peak_memory_stats()

    for _ in range(2):  # the second cache must be as large as the first
        sampler = Sampler(trainer.snapshot(), Sampling(), (), length, Settings.kv_cache_gb)
        sampler.generate([Request(_text(length - 8), 8, seed) for seed in range(2)])
        report(f"rollout, with a cache of {sampler.cache.memory.nbytes / 2**30:.1f} GiB")
        del sampler
        free_memory()
        trainer.update([turns], 1e-6)
        report("update")


def main() -> None:
    gpu = torch.cuda.is_available()
    small, large, scale = ("0.6B", "8B", 1) if gpu else ("test", "test", 64)
    machine = alone(measure_machine)[0]
    print(f"{machine.bandwidth / 1e9:,.0f} GB/s, {machine.matmul / 1e12:,.1f} TFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            shape: alone(random_qwen3, shape, Path(scratch, shape))[0] for shape in {small, large}
        }
        for shape, rows, target in [(large, 64, 0.7), (small, 64, 0.6), (large, 8, 0.6)]:
            share = alone(decode, folders[shape], machine, rows, 2048 // scale)[0]
            print(
                f"decode, {shape}, {rows} rows: {share:.0%} of the bandwidth (target {target:.0%})",
                flush=True,
            )
        share = alone(backward, folders[large], machine, 4096 // scale)[0]
        print(
            f"forward and backward, {large}: {share:.0%} of the matmul rate (target 65%)",
            flush=True,
        )
        print(f"one rank of eight, {large} (an 80 GB card has 79 GiB):", flush=True)
        alone(one_rank_of_eight, folders[large], 32768 // scale)


if __name__ == "__main__":
    main()
