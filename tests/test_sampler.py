import random

import pytest
import torch
from helpers import YARN, plain_logits, random_adapter, random_checkpoint

from itersynth.devices import cpu
from itersynth.policy import Sampling
from itersynth.sampler import Request, Sampler, draw
from itersynth.weights import load_model

VOCABULARY, WINDOW = 450, 400


@pytest.fixture(scope="module")
def model(checkpoint):
    return load_model(checkpoint, VOCABULARY, torch.float32, torch.device("cpu"))


def ragged_requests(count=12, longest_reply=40):
    """Lengths on and off block edges; some prompts equal, some sharing a beginning."""
    rng = random.Random(0)
    base = [rng.randrange(VOCABULARY) for _ in range(330)]
    prompts = [base[:n] for n in (330, 330, 1, 8, 16, 17, 64)] + [
        base[:n] + base[::-1][:m] for n, m in [(70, 260)] * 2
    ]
    prompts += [[rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 90))] for _ in range(30)]
    return [
        Request(prompt, rng.randint(1, longest_reply), seed)
        for seed, prompt in enumerate(prompts[:count])
    ]


def sampled(model, requests, sampling=None, stops=(), cache_gb=0.01):
    sampler = Sampler(model, sampling or Sampling(), stops, WINDOW, cache_gb)
    sampler.generate(requests)
    assert len(sampler.cache.free) == len(sampler.cache.users)  # every block came back
    return requests


def assert_matches_plain_forward(model, requests, temperature=1.0, tolerance=1e-4):
    for request in requests:
        logprobs = (plain_logits(model, request.tokens[:-1]) / temperature).log_softmax(-1)[
            len(request.prompt) - 1 :
        ]
        expected = logprobs[range(len(request.response)), request.response]
        assert request.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6, 20, 0.95)])
def test_cached_ragged_decoding_equals_the_plain_forward_pass(model, sampling):
    requests = sampled(model, ragged_requests(), sampling)
    assert_matches_plain_forward(model, requests, sampling.temperature)
    assert max(token for request in requests for token in request.response) < VOCABULARY


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_so_does_decoding_with_experts_biases_yarn_and_adapters(tmp_path, family):
    base = random_checkpoint(tmp_path / "base", family=family, rope_parameters=YARN)
    for folder in (base, random_adapter(base, tmp_path / "adapter")):
        model, plain = (
            load_model(folder, VOCABULARY, torch.float32, torch.device("cpu")) for _ in "ab"
        )
        assert_matches_plain_forward(plain, sampled(model, ragged_requests()))


def test_packed_matrices_decode_like_plain_ones(model, checkpoint, monkeypatch):
    monkeypatch.setattr(cpu, "WORTH_PACKING", 0)
    packed = load_model(checkpoint, VOCABULARY, torch.float32, torch.device("cpu"))
    assert_matches_plain_forward(model, sampled(packed, ragged_requests()))


def test_a_reply_depends_on_its_seed_and_not_on_its_company(model):
    together = sampled(model, ragged_requests())
    assert [r.response for r in together] == [
        sampled(model, [r])[0].response for r in ragged_requests()
    ]
    assert together[0].response[:3] != together[1].response[:3]  # one prompt, two seeds


def test_a_full_cache_makes_requests_wait_and_changes_nothing(model):
    def requests():
        # These outgrow the cache together.
        return ragged_requests(30, 70) + [Request([i], 150, i) for i in range(8)]

    tight, roomy = sampled(model, requests(), cache_gb=0), sampled(model, requests())
    assert [r.response for r in tight] == [r.response for r in roomy]
    assert_matches_plain_forward(model, tight)


def test_a_shared_prompt_is_computed_once(model):
    sizes = []
    with model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        sampler = Sampler(model, Sampling(), (), WINDOW, 0.01)
        sampler.generate([Request(list(range(81)), 1, seed) for seed in range(8)])
        sampler.generate([Request(list(range(90)), 1, 0)])
    assert sizes == [81 + 7, 10]


def test_either_stop_token_ends_a_turn_and_is_kept(model):
    free = [r.response for r in sampled(model, [Request([1], 20, seed) for seed in (0, 1)])]
    stopped = sampled(
        model, [Request([1], 20, seed) for seed in (0, 1)], stops={free[0][3], free[1][5]}
    )
    assert [r.response for r in stopped] == [free[0][:4], free[1][:6]]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),  # squared, and normalised again
        (Sampling(1, 2), [0, 4 / 7, 0, 3 / 7]),
        # 0.4 + 0.3 < 0.75, so a third token is needed.
        (Sampling(1, 0, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(1, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),  # within the top three, 7/9 is enough
        (Sampling(0), [0, 1, 0, 0]),
    ],
)
def test_distribution(sampling, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(10000, 4)
    tokens, _ = draw(logits, torch.arange(1, 10001) / 10000, sampling)
    assert (tokens.bincount(minlength=4) / 10000).tolist() == pytest.approx(expected, abs=2e-4)
