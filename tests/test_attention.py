"""Every way of computing attention, against its definition in float64."""

import numpy as np
import pytest
import torch

from itersynth.attention import Span, SpanAttention
from itersynth.devices import cpu
from itersynth.devices.cpu import DecodeAttention

H, G, D, SLOTS = 6, 2, 16, 2000
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.02}


def by_definition(spans, q, k, v):
    q, k, v = q.double(), *(x.double().repeat_interleave(H // G, 1) for x in (k, v))
    outputs = []
    for (slots, fresh), mine in zip(spans, q.split([span.fresh for span in spans]), strict=True):
        scores = torch.einsum("qhd,khd->hqk", mine, k[slots]) / D**0.5
        later = torch.arange(len(slots)) > torch.arange(len(slots) - fresh, len(slots))[:, None]
        weights = scores.masked_fill(later, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v[slots]))
    return torch.cat(outputs)


def example(sizes, dtype):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    spans = [Span(rng.permutation(SLOTS)[:keys], fresh) for keys, fresh in sizes]
    shapes = (sum(span.fresh for span in spans), H, D), (SLOTS, G, D), (SLOTS, G, D)
    return spans, [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def close(ours, exact, dtype):
    return (ours - exact).norm() < TOLERANCE[dtype] * exact.norm()


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_spans_of_every_kind_and_their_gradients(dtype):
    # Buckets; whole tiles and a last short one; a long prefix; fewer queries than a tile.
    sizes = [(5, 5), (40, 7), (41, 6), (90, 1), (256, 256), (300, 300), (1100, 390), (1500, 50)]
    spans, inputs = example(sizes, dtype)
    ours = SpanAttention(spans, G, torch.device("cpu"))(0, *inputs)
    exact = by_definition(spans, *inputs)
    for part in zip(*(x.split([fresh for _, fresh in sizes]) for x in (ours, exact)), strict=True):
        assert close(*part, dtype)

    weights = torch.randn(ours.shape)
    gradients = [torch.autograd.grad((x * weights).sum(), inputs) for x in (ours, exact)]
    assert all(close(*pair, dtype) for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("dtype", TOLERANCE)
@torch.no_grad()
def test_decoding_reads_only_its_own_slots(dtype):
    spans, (q, k, v) = example([(n, 1) for n in (1, 700, 3, 50, 55, 640)], dtype)
    unwritten = np.setdiff1d(range(SLOTS), np.concatenate([span.slots for span in spans]))
    k[unwritten] = v[unwritten] = torch.nan
    ours = DecodeAttention(spans, H, k.transpose(0, 1))(0, q, k, v)
    assert all(close(*row, dtype) for row in zip(ours, by_definition(spans, q, k, v), strict=True))


def test_what_backward_keeps_grows_no_faster_than_the_length():
    def kept(length):
        spans, inputs = example([(length, length)], torch.bfloat16)
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = SpanAttention(spans, G, torch.device("cpu"))(0, *inputs)
        return out.requires_grad * sum(storages.values())

    assert 0 < kept(2000) < 2 * kept(1000)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_packed_matrix_gives_the_same_product(dtype, rows):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, 300), (500, 300), (500,)])
    packed = cpu.packed(torch.nn.Parameter(weight, requires_grad=False))
    assert close(cpu.linear(x, packed, bias), x.double() @ weight.double().T + bias, dtype)
