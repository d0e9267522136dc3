"""The GPU's decode path.

Without a GPU, Triton's interpreter runs the kernel's logic, and no graph is captured.
"""

from importlib.metadata import version

import pytest
import torch
from helpers import SMALL_RUN, lines, script
from packaging.version import Version
from test_sampler import VOCABULARY, WINDOW, assert_matches_plain_forward, ragged_requests

from itersynth.distributed import free_memory, local_device
from itersynth.kv_cache import BLOCK
from itersynth.policy import Sampling
from itersynth.sampler import Request, Sampler
from itersynth.weights import load_model

gpu_decode = pytest.importorskip("itersynth.devices.gpu_decode", reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = local_device()
pytestmark = pytest.mark.skipif(
    DEVICE.type == "cpu"
    and Version(version("triton")) < Version("3.7")
    and Version(version("numpy")) >= Version("2.4"),
    reason="the interpreter of Triton 3.6, which torch 2.11 brings, needs numpy below 2.4",
)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter runs them one by one
        monkeypatch.setattr(gpu_decode, "PROGRAMS", 8)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
)
@pytest.mark.parametrize(("H", "G", "D"), [(8, 2, 128), (3, 1, 24)])
def test_decode_kernel_equals_plain_attention(dtype, H, G, D):
    torch.manual_seed(0)
    lengths = [1, 8, 65, 200]
    q = torch.randn(4, H, D, device=DEVICE).to(dtype)
    # Unwritten: never read.
    keys, values = torch.full((2, 100 * BLOCK, G, D), torch.nan, device=DEVICE, dtype=dtype)
    table = torch.randperm(100, device=DEVICE).view(4, 25) * BLOCK
    slots = (table[..., None] + torch.arange(BLOCK, device=DEVICE)).flatten(1)
    expected = []
    for row, n in enumerate(lengths):
        k, v = keys[slots[row, :n]], values[slots[row, :n]] = torch.randn(
            2, n, G, D, device=DEVICE
        ).to(dtype)
        k, v = (x.float().repeat_interleave(H // G, 1) for x in (k, v))
        weights = (torch.einsum("hd,nhd->hn", q[row].float(), k) / D**0.5).softmax(-1)
        expected.append(torch.einsum("hn,nhd->hd", weights, v))
    out = gpu_decode.decode_attention(
        q, keys, values, table, torch.tensor(lengths, device=DEVICE) - 1
    )
    assert (out - torch.stack(expected)).abs().max() < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("cache_gb", "sampling"), [(0.01, Sampling(0.6, 20, 0.95)), (0, Sampling())]
)
def test_graph_decoding_equals_the_plain_forward_pass(checkpoint, cache_gb, sampling):
    model = load_model(checkpoint, VOCABULARY, torch.float32, DEVICE)
    sampler = Sampler(model, sampling, (), WINDOW, cache_gb)
    sampler.graphs = gpu_decode.DecodeGraphs(model, sampler.cache, sampler.draw, WINDOW)
    requests = [*ragged_requests(7, 5), Request([3, 4], 12, 0)]
    sampler.generate(requests)
    assert len(sampler.graphs.captured) > 1
    assert_matches_plain_forward(model, requests, sampling.temperature)


@needs_gpu
def test_bfloat16_training_agrees_with_its_sampler_and_frees_its_cache(tmp_path):
    script("train_rdpo", *SMALL_RUN, "--steps", 3, "--out", tmp_path)
    assert all(row["sampler_gap"] < 0.05 for row in lines(tmp_path / "metrics.jsonl")[1:])
    free_memory()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() < 0.125 * 2**30  # less than one of the run's caches
