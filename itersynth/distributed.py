"""The ranks of a job. torchrun starts one for each GPU; plain `python` is a world of one.

Tensors travel by NCCL on GPUs and by gloo on CPUs, and are waited for only minutes. Python objects
always travel by gloo, whose wait for a slow rollout may last days, but which fails at once when a
rank dies. torch is imported only when needed.
"""

import atexit
import functools
import gc
import glob
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from itersynth.files.errors import UserError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
PATIENCE = timedelta(days=7)
TENSOR_PATIENCE = timedelta(minutes=20)  # then a stuck rank ends the job, and torchrun restarts it


class Ranks:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        # srun and mpirun start several tasks, each of which would take itself for the whole job.
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("OMPI_COMM_WORLD_SIZE")
        unaware = tasks not in (None, "1") and "WORLD_SIZE" not in os.environ
        if unaware or (self.size > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
            raise UserError(
                "start several ranks with torchrun, under srun once for each node. "
                "For tasks that are jobs of their own, set WORLD_SIZE=1"
            )
        if self.size > 1:
            self.connect()

    def connect(self) -> None:
        import torch.distributed as dist

        if dist.is_initialized():
            return
        store: dist.Store = dist.HashStore()
        if self.size > 1:
            store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
            # After a restart, torchrun's store still holds the addresses of the ranks that died.
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
            store = dist.PrefixStore(f"attempt-{restarts}", store)
            # FSDP keeps gloo's threads alive, and one that is still busy while Python shuts down
            # aborts a finished job.
            atexit.register(time.sleep, 0.5)

        backend = "cpu:gloo,cuda:nccl" if local_device().type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise UserError(f"rank {self.rank} stops because another rank did") from error
        return values

    def total(self, counts: Counter[str]) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in self.gather(Counter(counts)):
            total.update(part)  # unlike +, this keeps what is negative
        return total

    def on_all_ranks(self, work: Callable[..., T], *arguments: Any) -> list[T]:
        """Run `work` on every rank and gather the results. If it fails on one, it fails on all."""
        return self.agree(attempt(work, *arguments))

    def agree(self, outcome: T | Exception) -> list[T]:
        results = []
        for result in self.gather(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def on_rank_zero(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on rank 0 while the others wait for its result."""
        results: list[Any] = self.on_all_ranks(lambda: work(*arguments) if self.rank == 0 else None)
        return results[0]

    def my_slice(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part.

        Neighbours stay together, since a question's episodes share their prompts.
        """
        return even_part(items, self.rank, self.size)

    def print(self, text: str) -> None:
        if self.rank == 0:
            tqdm.write(text)

    def progress(self, total: int, unit: str, done: int = 0, hidden: bool = False) -> "tqdm[Any]":
        """Rank 0's progress bar. A log file gets an update now and then, not ten a second."""
        interval = 0.1 if sys.stderr.isatty() else 10
        hidden = hidden or self.rank > 0 or done >= total
        return tqdm(total=total, initial=done, unit=unit, mininterval=interval, disable=hidden)


def attempt(work: Callable[..., T], *arguments: Any) -> T | Exception:
    try:
        return work(*arguments)
    except (UserError, OSError) as error:
        return error


@functools.cache
def tensor_mesh() -> "torch.distributed.DeviceMesh":
    """The ranks, for sharding. They meet here only in step, right after passing an object."""
    import torch.distributed as dist

    return dist.DeviceMesh.from_group(dist.new_group(timeout=TENSOR_PATIENCE), local_device().type)


def even_part(items: Sequence[T], i: int, parts: int) -> Sequence[T]:
    """The i-th of so many parts, which differ in size by 1 at most."""
    start = len(items) * i // parts
    end = len(items) * (i + 1) // parts
    return items[start:end]


def local_device() -> "torch.device":
    import torch

    from itersynth.devices.cpu import keep_freed_memory

    if not torch.cuda.is_available():
        # With too old a driver, or a build for CPUs, torch would just go on without the GPU.
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and (glob.glob("/dev/nvidia[0-9]*") or torch.cuda.device_count()):
            raise UserError(
                f"there is a GPU, but torch {torch.__version__} can't use it. Install a build that "
                "suits the driver in nvidia-smi, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
            )
        keep_freed_memory()
        return torch.device("cpu")

    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"there are more ranks on this node than its {torch.cuda.device_count()} GPUs"
        )

    torch.cuda.set_device(index)
    # cuDNN's attention plans anew for each shape, and ours rarely repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def free_memory() -> None:
    """Hand a dropped KV cache back to the GPU.

    Left with torch's allocator, one small tensor could pin all of it.
    """
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def compute_dtype(name: str, device: str = "") -> "torch.dtype":
    import torch

    if name == "auto":
        name = "bfloat16" if (device or local_device().type) == "cuda" else "float32"
    on_cpu = (device or local_device().type) == "cpu"
    if name == "bfloat16" and on_cpu and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        warnings.warn("this CPU lacks bfloat16; --dtype float32 is many times faster", stacklevel=1)
    return getattr(torch, name)
