"""What can be known of the GPU's path without a GPU. None of it tests speed, NCCL or capture."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import ROOT, SMALL_RUN, script
from rehearsal_worker import qwen3
from test_gpu_decode import gpu_decode
from test_gpu_decode import pytestmark as needs_interpreter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from itersynth import model, sampler
from itersynth.distributed import Ranks, local_device
from itersynth.files.card import TINY
from itersynth.files.config import read_config
from itersynth.files.errors import UserError
from itersynth.files.storage import read_json, write_json
from itersynth.kv_cache import KVCache
from itersynth.model import Fast
from itersynth.packing import Batch, Budget, Sample
from itersynth.policy import Sampling
from itersynth.run.estimate import GIB, Needs
from itersynth.run.fast_path import check_fast_path
from itersynth.settings import TrainFlags
from itersynth.trainer import Trainer
from itersynth.weights import empty_model


def rehearse(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    env.pop("TRITON_INTERPRET", None)
    command = [sys.executable, ROOT / "tests/rehearsal_worker.py", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def test_8b_fits_one_rank_of_eight_and_the_estimate_is_within_15_percent():
    needs = Needs(qwen3("8B"), 8, 79 * GIB, "cuda", 2, 32768, False, True)
    assert needs.parameters == 8_190_735_360
    budget = Budget(needs.budget(), 36)
    passes = [(tokens, budget.recomputed(tokens)) for tokens in (budget.tokens, 32768)]
    peaks = rehearse("memory", "8B", 8, *(f"{tokens}:{layers}" for tokens, layers in passes))
    assert [needs.one_pass(*one) for one in passes] == pytest.approx(peaks, rel=0.15)
    assert max(peaks) < 0.9 * 79 * GIB


@pytest.mark.parametrize(
    ("name", "cards", "gib"), [("4B", 1, 22), ("8B", 1, 39), ("30B-A3B", 4, 79)]
)
def test_where_lora_fits(name, cards, gib):
    node = (cards, gib * GIB, "cuda", 2, 32768, False, True)
    assert Needs(qwen3(f"{name}+8"), *node).fits(0, True)
    assert not Needs(qwen3(name), *node).fits(0, True)


def test_the_estimate_knows_lora_and_experts():
    needs = Needs(qwen3("30B-A3B+8"), 8, 79 * GIB, "cuda", 2, 32768, False, True)
    (peak,) = rehearse("memory", "30B-A3B+8", 8, "2048:0")
    base = 2 * (needs.parameters - needs.trained)  # which would hide any error in the rest
    assert needs.one_pass(2048, 0) - base == pytest.approx(peak - base, rel=0.15)


def test_the_kernel_compiles_for_ampere_and_hopper():
    kernels = rehearse("kernel", 80, 86, 90)
    assert len(kernels) == 3
    for shared_memory, size, uses_tensor_cores in kernels:
        assert shared_memory < 99 * 1024 and size and uses_tensor_cores  # sm_86 has 99 KiB


class Watch(TorchDispatchMode):
    """Note each operation that a CUDA graph could not hold. The meta device stands for the GPU."""

    def __init__(self):
        super().__init__()
        self.count, self.faults = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if dynamic or any(x.is_cpu and x.ndim for x in tensors) or "cpu" in str(kwargs):
            self.faults.append(op)
            raise InterruptedError
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("planted", [None, "item", "nonzero", "cpu"])
@pytest.mark.parametrize("changes", [{}, dict(num_experts=8, num_experts_per_tok=2, lora_rank=8)])
@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(), Sampling(0.6, 20, 0.95)])
@torch.inference_mode()
def test_a_decode_step_never_waits_for_the_host(monkeypatch, sampling, changes, planted):
    def draw(logits, uniform):
        if planted:
            getattr(logits[0, 0], planted)()
        return sampler.draw(logits, uniform, sampling)

    class NoKernel:
        def __getitem__(self, grid):
            return lambda *arguments: None

    monkeypatch.setattr(gpu_decode, "_attend_part", NoKernel())
    network = empty_model(replace(read_config(TINY), **changes), 400).bfloat16()
    graphs = gpu_decode.DecodeGraphs(network, KVCache(network, 1024), draw, 1024)
    graphs._capture(16)
    with pytest.raises(InterruptedError) if planted else Watch() as watch, Watch():
        graphs.captured[16][2]()
    assert planted or watch.count > 100


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Fast, "enabled", True)
    monkeypatch.setattr(Fast, "devices", ["cpu", "cuda"])
    monkeypatch.setattr(gpu_decode, "PROGRAMS", 2)
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)


def test_no_fused_function_passes_its_limit_of_variants(checkpoint, monkeypatch):
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list as variants

    settings = TrainFlags(model=str(checkpoint), dtype="bfloat16", micro_batch_tokens=8)
    trainer = Trainer(settings, Ranks(), "grpo", kl=0.1)
    rollout = sampler.Sampler(trainer.snapshot(), Sampling(), (), 64, 0)
    rollout.graphs = None

    monkeypatch.setattr(Fast, "devices", ["cpu", "cuda"])
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    rotate = model.fused(model.rotate.__wrapped__)
    monkeypatch.setattr(model, "rotate", rotate)
    monkeypatch.setattr(model, "swiglu", model.swiglu.__wrapped__)
    # Were our own limit not in force at every call, this would raise.
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        rollout.generate([sampler.Request([3] * n, n, n) for n in (2, 5)])
        samples = [Sample([4] * n, [5, 6], 1.0, [-6.0] * 2) for n in (3, 20)]
        idle = Batch([], trainer.device)
        trainer.backward(samples, [*trainer.micro_batches(samples), idle])
    assert 2 < len(variants(rotate.__wrapped__)) <= 32


def off_by_one(q, keys, values, table, positions, real=gpu_decode.decode_attention):
    return real(q, keys, values, table, (positions - 1).clamp(min=0))


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler")


@needs_interpreter
@pytest.mark.parametrize(
    ("planted", "warning"), [(None, ""), (off_by_one, "is off by"), (no_compiler, "C compiler")]
)
def test_the_fast_path_checks_itself(as_on_a_gpu, monkeypatch, capsys, planted, warning):
    monkeypatch.setattr(gpu_decode, "decode_attention", planted or gpu_decode.decode_attention)
    check_fast_path.__wrapped__(read_config(TINY), torch.float32, local_device(), True)
    assert Fast.enabled == (not planted) and warning in capsys.readouterr().err


def test_a_run_goes_on_without_a_fast_path_that_fails(as_on_a_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gpu_decode, "decode_attention", no_compiler)
    check_fast_path.cache_clear()
    script("train_rdpo", *SMALL_RUN, "--steps", 1, "--out", tmp_path)
    assert "going on without it" in capsys.readouterr().err and (tmp_path / "final").exists()


@pytest.fixture
def config_only(tmp_path):
    config = read_json(TINY / "config.json") | vars(qwen3("8B"))
    write_json(tmp_path / "8B/config.json", config)
    return ["--model", tmp_path / "8B", "--out", tmp_path / "out"]


@pytest.mark.parametrize("name", ["train_rdpo", "train_sft"])
def test_a_dry_run_needs_only_the_config(config_only, tmp_path, capsys, name):
    script(name, *config_only, "--dry-run", "--cards", 8, "--card-gb", 80)
    said = capsys.readouterr().out
    # 8.19e9 parameters, at 12 bytes in a checkpoint and 4 in the final model
    assert (
        "8 × card of 80 GiB" in said
        and "305.1 GiB at most, for the final model and 3 × 91.5" in said
    )
    assert 40 < float(re.search(r"update ([\d.]+) GiB", said)[1]) < 72
    assert not (tmp_path / "out").exists()


def test_what_cannot_fit_is_refused_with_what_would(config_only):
    with pytest.raises(
        UserError, match=r"does not fit. What would: --lora-rank 8; or 4 cards \(--nproc-per-node\)"
    ):
        script("train_rdpo", *config_only, "--dry-run", "--card-gb", 80)


def test_a_local_judge_counts(config_only, capsys):
    script(
        "train_rdpo",
        *config_only,
        "--dry-run",
        "--cards",
        8,
        "--card-gb",
        80,
        "--judge",
        config_only[1],
    )
    assert "passes of 4,096 tokens" in capsys.readouterr().out  # without it, 8,192


def test_where_only_a_long_turn_would_not_fit_it_is_a_warning(config_only, capsys):
    script("train_sft", *config_only, "--dry-run", "--cards", 8, "--card-gb", 32)
    assert "a turn of 32,768 tokens does not fit. What would: --max-con" in capsys.readouterr().out


def test_a_small_disk_is_noticed_before_the_first_step(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match="is too small"):
        script("train_rdpo", "--out", tmp_path / "out")
