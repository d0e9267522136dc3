"""The GPU's path on a CPU, for test_rehearsals.py. Each part needs a process of its own."""

import json
import sys
from dataclasses import replace
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from itersynth import attention, losses, model
from itersynth.files.config import Config
from itersynth.model import Model
from itersynth.packing import Batch, Sample
from itersynth.trainer import batch_logprobs, shard

# hidden, MLP, layers, query heads, tied
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "32B": (5120, 25600, 64, 64, False),
}


def qwen3(name):
    """As 8B, or as 8B+16 with adapters of that rank."""
    if "+" in name:
        name, rank = name.split("+")
        return replace(qwen3(name), lora_rank=int(rank), lora_scale=1.0)
    if name == "30B-A3B":
        dense = Config(151936, 2048, 768, 48, 32, 4, 128, 1e-6, 1e6, 40960, False, True)
        return replace(dense, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True)
    hidden, mlp, layers, heads, tied = SHAPES[name]
    return Config(151936, hidden, mlp, layers, heads, 8, 128, 1e-6, 1e6, 40960, tied, True)


def memory(name, ranks, *passes):
    """The peak of one rank's update, on fake tensors, for each pass of tokens:recomputed layers."""
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from itersynth.distributed import tensor_mesh

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=int(ranks))
    tensor_mesh()
    losses.CHUNK["cpu"] = losses.CHUNK["cuda"]
    attention.causal_attention = lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(
        q[None].transpose(1, 2), k, v, enable_gqa=True
    )[0].transpose(0, 1)
    # A fused kernel keeps only its inputs.
    as_fused = partial(partial, checkpoint, use_reentrant=False)
    model.rotate, model.swiglu = as_fused(model.rotate), as_fused(model.swiglu)
    norm = torch.nn.RMSNorm.forward
    torch.nn.RMSNorm.forward = lambda self, x: as_fused(norm)(self, x)

    peaks = []
    with FakeTensorMode(allow_non_fake_inputs=True):
        network = Model(qwen3(name), 151669)
        shard(network, torch.bfloat16)
        optimizer = torch.optim.AdamW(network.trained().values())
        for parameter in network.trained().values():
            parameter.grad = torch.zeros_like(parameter)  # as after a step's first micro-batch
        optimizer.step()
        for tokens, recomputed in (map(int, one.split(":")) for one in passes):
            sample = Sample([1] * (tokens - tokens // 4 + 1), [2] * (tokens // 4))
            with FSDPMemTracker(network, optimizer) as tracker:
                batch = Batch([sample], torch.device("cpu"))
                batch_logprobs(network, batch, 1.0, recomputed)[0].sum().backward()
            peaks.append(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
    return peaks


def kernel(*architectures):
    """Compile the decode kernel, with 8B's heads, for GPUs that are not here."""
    import triton
    from triton.backends.compiler import GPUTarget

    from itersynth.devices import gpu_decode

    class Driver:
        def get_current_device(self):
            return int(architecture)

        def get_current_stream(self, device=None):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", int(architecture), 32)

    class CompileOnly:
        def __getitem__(self, grid):
            return lambda *arguments: compiled.append(real.warmup(*arguments, grid=grid))

    triton.runtime.driver.set_active(Driver())
    real, gpu_decode._attend_part, compiled = gpu_decode._attend_part, CompileOnly(), []
    for architecture in architectures:  # noqa: B007
        q, keys = (torch.zeros(64, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
        table = torch.zeros(64, 259, dtype=torch.long)
        gpu_decode.decode_attention(q, keys, keys, table[:, 3:], table[:, 1].contiguous())
    return [(k.metadata.shared, len(k.asm["cubin"]), "mma" in k.asm["ptx"]) for k in compiled]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
