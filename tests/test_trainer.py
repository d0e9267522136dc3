import pytest
import torch
from gradient_worker import TEMPERATURE, cases, gradients, samples
from helpers import YARN, merge, plain_logits, random_adapter, random_checkpoint, torchrun, write
from transformers import AutoModelForCausalLM

from itersynth.chat import Chat
from itersynth.distributed import Ranks, local_device, tensor_mesh
from itersynth.files.card import TINY
from itersynth.files.errors import UserError
from itersynth.packing import Sample
from itersynth.policy import Sampling
from itersynth.run.checkpoint import Checkpoints
from itersynth.sampler import Request, Sampler
from itersynth.settings import TrainFlags
from itersynth.trainer import Trainer
from itersynth.weights import empty_model, load_model, stored_parts


def naive_gradients(folder, loss, kl, count):
    """transformers, one sample at a time, with the loss written out again."""
    model, reference = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    reference.requires_grad_(False).model.norm.weight.mul_(0.9)
    batch, total, vocabulary = samples(count, loss), 0, Chat(TINY).vocabulary
    tokens = sum(len(sample.response) for sample in batch)

    def logprobs(model, sample):
        logits = model(torch.tensor([sample.prompt + sample.response])).logits[
            0, len(sample.prompt) - 1 : -1
        ]
        return (logits[:, :vocabulary] / TEMPERATURE).log_softmax(-1)[
            range(len(sample.response)), sample.response
        ]

    for sample in batch:
        new = logprobs(model, sample)
        gap = new.detach() - torch.tensor(sample.logprobs)
        if loss == "sft":
            total -= new.sum() / tokens
        elif loss == "grpo":  # at ρ = 1, the gradient of ρ is that of log π
            total -= (gap.exp().clamp(max=2) * sample.advantage * new).sum() / tokens
        else:
            total -= gap.mean().exp().clamp(max=2) * sample.advantage * new.mean() / len(batch)
        ratio = (logprobs(reference, sample) - new).exp()
        total += kl * (ratio - ratio.log() - 1).sum() / tokens
    total.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def as_ours(theirs, name, config):
    """The gradient of one of our weights, from those of transformers'."""
    weight = empty_model(config, 1).get_parameter(name)
    if weight.ndim == 3:
        _, layer, part, _ = name.split(".")
        return theirs[f"model.layers.{layer}.mlp.experts.{part}_proj"]
    return torch.cat([theirs[stored] for stored in stored_parts(name, weight, config)])


def expected_gradient(theirs, name, model):
    """With W′ = W + s · B A, the chain rule gives ∂B = s · ∂W′ Aᵀ and ∂A = s · Bᵀ ∂W′."""
    if ".lora_" not in name:
        return as_ours(theirs, name, model.config)
    path = name.rpartition(".")[0]
    module = model.get_submodule(path)
    dWs = as_ours(theirs, f"{path}.weight", model.config).split(module.outputs, -2)
    As, Bs = module.lora_A.chunk(len(dWs), -2), module.lora_B.split(module.outputs, -2)
    parts = zip(dWs, As, Bs, strict=True)
    return 4 * torch.cat([dW @ A.mT if "_B" in name else B.mT @ dW for dW, A, B in parts], -2)


@pytest.fixture(scope="module")
def models(checkpoint, tmp_path_factory):
    """Each folder that we train, and the one that transformers does."""
    root = tmp_path_factory.mktemp("models")
    bases = [
        random_checkpoint(root / "biased", family="qwen2", rope_parameters=YARN),
        random_checkpoint(root / "moe", family="qwen3_moe"),
    ]
    adapters = [random_adapter(base, root / f"{base.name}-lora") for base in bases]
    merged = {adapter: merge(adapter, root / f"{adapter.name}-merged") for adapter in adapters}
    return {folder: folder for folder in [checkpoint, *bases]} | merged


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_raw_gradients_equal_a_naive_reference(models, tmp_path, ranks):
    folders = list(models)[: 1 if ranks == 3 else None]
    if ranks == 1:
        results = [gradients(str(folder), Ranks()) for folder in folders]
    else:
        path = tmp_path / "gradients.pt"
        gpus = torch.cuda.device_count() >= ranks
        torchrun(ranks, "tests/gradient_worker.py", path, *folders, gpus=gpus)
        results = torch.load(path)

    for folder, result in zip(folders, results, strict=True):
        model = load_model(folder, 1, torch.float32, torch.device("cpu"))
        for (loss, kl, _, count), ours in zip(cases(folder), result, strict=True):
            theirs = naive_gradients(models[folder], loss, kl, count)
            for name, gradient in ours.items():
                expected = expected_gradient(theirs, name, model)
                case = folder.name, loss, kl, count, name
                # A gradient that nearly cancels out keeps the rounding errors of its terms.
                assert (gradient - expected).norm() < 1e-4 * expected.norm() + 1e-6, case


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_every_expert_and_the_router_take_each_step(models, optimizer):
    (folder,) = (folder for folder in models if folder.name == "moe")
    trainer = trainer_for(folder, optimizer=optimizer, weight_decay=0)
    # Two tokens reach 6 of the 16 experts at most. The others go on by their momentum.
    for count in (9, -1):
        before = dict(trainer.weights(torch.float32))
        trainer.update([samples(count, "grpo")], 1e-3)
        for name, after in trainer.weights(torch.float32):
            if "router" in name or after.ndim == 3:
                assert (after != before[name]).flatten(1).any(1).all(), name


def trainer_for(checkpoint, loss="grpo", **settings):
    return Trainer(
        TrainFlags(model=str(checkpoint), **{"dtype": "float32"} | settings),
        Ranks(),
        loss,
        TEMPERATURE,
    )


def test_bfloat16_gradients_are_near_the_naive_reference(checkpoint):
    """On a GPU, this is the flash kernel that real training uses, with grouped heads and a shared
    beginning.
    """
    trainer, batch = trainer_for(checkpoint, dtype="bfloat16"), samples(9, "grpo")
    trainer.backward(batch, trainer.micro_batches(batch))
    theirs = naive_gradients(checkpoint, "grpo", 0, 9)
    for name, parameter in trainer.model.named_parameters():
        expected = as_ours(theirs, name, trainer.config)
        assert (parameter.grad.full_tensor().cpu() - expected).norm() < 0.05 * expected.norm(), name


def test_an_object_is_awaited_for_days_and_a_tensor_for_minutes():
    Ranks().connect()
    groups = torch.distributed.group.WORLD, tensor_mesh().get_group()
    objects, tensors = (g._get_backend(torch.device("cpu")).options._timeout for g in groups)
    assert (objects.days, tensors.total_seconds()) == (7, 1200)


def test_a_gpu_that_torch_cannot_use_stops_the_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match="there is a GPU"):
        local_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert local_device().type == "cpu"


def test_an_unknown_loss_is_refused(checkpoint):
    with pytest.raises(UserError, match="not ppo"):
        trainer_for(checkpoint, "ppo")


def draw_samples(model):
    requests = [Request(list(range(3, 40)), 12, seed) for seed in range(4)]
    Sampler(model, Sampling(TEMPERATURE), (), 64, 0.01).generate(requests)
    return [Sample(r.prompt, r.response, (-1.0) ** i, r.logprobs) for i, r in enumerate(requests)]


def whole(trainer):
    return torch.cat([tensor.flatten() for _, tensor in trainer.weights(torch.float32)])


def test_sample_step_sample_equals_a_fresh_load(checkpoint, tmp_path):
    trainer = trainer_for(checkpoint)
    used = {"agent": "react", "prompts": "full", "thinking": False}
    write(tmp_path / "settings.json", [{"settings": used}])
    before = draw_samples(trainer.snapshot())
    row = trainer.update([before], 1e-2)
    assert row["sampler_gap"] < 1e-5 and row["clip_share"] == 0  # at T = 0.6, the first ratio is 1
    fresh = load_model(
        Checkpoints(trainer, tmp_path, 1).export(),
        trainer.chat.vocabulary,
        torch.float32,
        trainer.device,
    )
    assert draw_samples(trainer.snapshot()) == draw_samples(fresh) != before
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "final")(
        torch.tensor([[5, 6, 7]])
    ).logits[0]
    assert (plain_logits(fresh, [5, 6, 7]).cpu() - theirs[:, : fresh.vocabulary]).abs().max() < 1e-4


def test_later_updates_are_measured_against_the_sampling_policy(checkpoint):
    trainer = trainer_for(checkpoint)
    batch = draw_samples(trainer.snapshot())
    row = trainer.update([batch, batch], 1e-2)
    assert row["updates"] == 2 and row["sampler_gap"] < 1e-5 and 0.2 < row["clip_share"] <= 0.5


def test_a_learning_rate_of_1e_6_moves_weights_under_bfloat16(checkpoint):
    trainer = trainer_for(checkpoint, dtype="bfloat16", weight_decay=0)
    before = whole(trainer)
    trainer.update([samples(9, "grpo")], 1e-6)
    moved = (whole(trainer) - before)[(before.abs() - 0.02).abs() < 0.005].abs()
    assert moved.median().item() == pytest.approx(1e-6, rel=0.05)
    assert {v.dtype for state in trainer.optimizers[0].state.values() for v in state.values()} == {
        torch.float32
    }


@pytest.mark.parametrize(("advantage", "dropped"), [(0.0, 0), (float("inf"), 1)])
def test_nothing_to_learn_or_a_bad_gradient_leaves_the_weights_alone(
    checkpoint, advantage, dropped
):
    trainer = trainer_for(checkpoint)
    before = whole(trainer)
    row = trainer.update([[Sample([1, 2], [3], advantage, [-6.0])], []], 1e-2)
    assert (row["updates"], row["non_finite_updates"]) == (0, dropped) and torch.equal(
        whole(trainer), before
    )


@pytest.mark.parametrize("share", [0.25, 4])
def test_a_gradient_is_clipped_to_the_norm_and_keeps_its_direction(checkpoint, share):
    batch = samples(9, "grpo")
    unclipped = trainer_for(checkpoint)
    unclipped.backward(batch, unclipped.micro_batches(batch))
    g = torch.cat([p.grad.full_tensor().flatten() for p in unclipped.model.parameters()])

    trainer = trainer_for(checkpoint, max_grad_norm=share * g.norm().item())
    row = trainer.update([batch], 1e-3)
    # After one step, Adam's first moment is 0.1 times the gradient that it was given.
    moments = [trainer.optimizers[0].state[p]["exp_avg"] for p in trainer.model.parameters()]
    given = 10 * torch.cat([moment.full_tensor().flatten() for moment in moments])
    assert (given - min(1, share) * g).norm() < 1e-4 * g.norm()
    assert row["gradient_norm"] == pytest.approx(g.norm().item(), rel=1e-4)
