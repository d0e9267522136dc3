"""LoRA, against PEFT. Its gradients are in test_trainer.py."""

import shutil
import subprocess
import sys

import pytest
import torch
from gradient_worker import samples
from helpers import (
    ROOT,
    SMALL_RUN,
    lines,
    merge,
    outcome,
    plain_logits,
    random_adapter,
    random_checkpoint,
    script,
    wait_for,
)
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from test_model import IDS, ours, theirs
from transformers import AutoModelForCausalLM

from experiments.make_moe import MoEFlags, make_moe
from itersynth.distributed import Ranks
from itersynth.files.card import TINY, locate
from itersynth.files.config import read_config
from itersynth.files.errors import UserError
from itersynth.files.storage import read_json, write_json
from itersynth.settings import TrainFlags, resolve
from itersynth.trainer import Trainer
from train_rdpo import RDPOFlags
from train_sft import SFTFlags

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = [*SMALL_RUN, "--lora-rank", 8, "--steps", 4, "--save-every", 1, "--kl", 0.01]


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model.eval()(torch.tensor([ids])).logits[0]


def in_peft(adapter, ids=IDS):
    """Onto the base that the adapter names."""
    name = read_json(adapter / "adapter_config.json")["base_model_name_or_path"]
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return logits_of(PeftModel.from_pretrained(base, adapter), ids)


def from_peft(base, folder, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "qwen3_moe"])
def test_peft_loads_our_adapter_and_transformers_its_merge(tmp_path, family):
    base = random_checkpoint(tmp_path / "base", family=family)
    adapter = random_adapter(base, tmp_path / "adapter")
    logits = ours(adapter)
    assert (logits - in_peft(adapter)).abs().max() < 1e-4
    assert (logits - theirs(merge(adapter, tmp_path / "merged"))).abs().max() < 1e-4
    assert (logits - ours(base)).abs().max() > 0.1


@pytest.mark.parametrize(
    "options",
    [
        {},  # PEFT's default adapts only q and v
        dict(target_modules="all-linear", r=3, lora_alpha=12, lora_dropout=0.1),
        dict(target_modules=["k_proj", "up_proj"], use_rslora=True, layers_to_transform=[1]),
    ],
)
def test_we_load_what_peft_wrote(checkpoint, tmp_path, options):
    expected = logits_of(from_peft(checkpoint, tmp_path, **options))
    assert (
        (ours(tmp_path) - expected).abs().max() < 1e-4 < (ours(checkpoint) - expected).abs().max()
    )

    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)  # and beside its base
    assert (ours(tmp_path) - expected).abs().max() < 1e-4


def test_both_ways_on_smollm2s_real_weights(tmp_path):
    try:
        base = locate(SMOL)
    except UserError:
        pytest.skip("needs the model hub")
    ids = IDS[:12]
    adapter = random_adapter(base, tmp_path / "ours")
    assert read_json(adapter / "adapter_config.json")["base_model_name_or_path"] == SMOL
    assert (ours(adapter, ids) - in_peft(adapter, ids)).abs().max() < 1e-3

    written = from_peft(SMOL, tmp_path / "theirs", target_modules="all-linear")
    assert (ours(tmp_path / "theirs", ids) - logits_of(written, ids)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(use_dora=True), "use_dora"),
        (dict(bias="all"), "bias"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(rank_pattern={"q_proj": 4}), "rank_pattern"),
        (dict(init_lora_weights="pissa"), "pissa"),
        (dict(target_modules=["q_proj", "embed_tokens"]), "embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_kinds_of_adapter_are_refused_by_name(checkpoint, tmp_path, options, cause):
    from_peft(checkpoint, tmp_path, **options)
    with pytest.raises(UserError, match=cause):
        ours(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 4}, "shape"),
        ({"r": "8"}, "whole number"),
        ({"base_model_name_or_path": "/moved/away"}, "base_model_name_or_path is /moved/away"),
        ({"base_model_name_or_path": str(TINY)}, "shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(checkpoint, tmp_path, changes, cause):
    path = random_adapter(checkpoint, tmp_path) / "adapter_config.json"
    write_json(path, read_json(path) | changes)
    with pytest.raises(UserError, match=cause):
        ours(tmp_path)


def test_the_default_rate_is_ten_times_that_of_full_tuning(checkpoint, tmp_path):
    def rate(kind=RDPOFlags, script="train_rdpo", **given):
        return resolve(kind, given, script).lr

    assert rate(model=str(checkpoint), lora_rank=8) == 1e-5
    assert rate(SFTFlags, "train_sft", model=str(checkpoint), lora_rank=8) == 1e-4
    assert rate(lora_rank=8) == pytest.approx(10 * rate())  # the card's is for full tuning
    assert rate(lora_rank=8, lr=2e-6) == 2e-6

    adapter = str(random_adapter(checkpoint, tmp_path))
    assert rate(model=adapter) == 1e-5
    with pytest.raises(UserError, match="adapter of rank 8"):
        rate(model=adapter, lora_rank=16)


def trainer_for(model, kl=0, **given):
    return Trainer(
        resolve(TrainFlags, {"model": str(model), **given}, "test"), Ranks(), "grpo", kl=kl
    )


def test_the_base_is_held_once_and_only_adapters_have_masters(checkpoint):
    trainer = trainer_for(checkpoint, kl=0.1, lora_rank=8, dtype="bfloat16")
    trainer.update([samples(9, "grpo")], 1e-3)
    others = trainer.snapshot(), trainer.reference
    for name, parameter in trainer.model.named_parameters():
        if ".lora_" in name:
            assert parameter.dtype == torch.float32 and parameter in trainer.optimizers[0].state
        else:
            assert (
                parameter.dtype == torch.bfloat16 and parameter not in trainer.optimizers[0].state
            )
            assert {m.get_parameter(name).data_ptr() for m in others} == {parameter.data_ptr()}


def test_the_reference_is_the_adapter_that_training_began_with(checkpoint, tmp_path):
    trainer = trainer_for(random_adapter(checkpoint, tmp_path), kl=0.1, dtype="float32")
    first, second = (trainer.update([samples(9, "grpo")], 1e-2)["kl"] for _ in range(2))
    assert first < 1e-8 and second > 1e-3
    start = ours(tmp_path, vocabulary=trainer.chat.vocabulary)
    assert (plain_logits(trainer.reference, IDS).cpu() - start).abs().max() < 1e-4


def test_an_update_too_small_for_bfloat16_reaches_the_sampler(checkpoint):
    trainer = trainer_for(checkpoint, lora_rank=8, dtype="bfloat16")
    trainer.update([samples(9, "grpo")], 1e-5)
    projection = trainer.snapshot().layers[0].down
    W = projection.weight.double()
    update = projection.update(projection.lora_A.double(), projection.lora_B.double())
    assert ((W + update).bfloat16() == W).double().mean() > 0.9  # a merge would lose it

    # Each output is rounded, but over many, the change along the true one is whole.
    x = torch.randn(50000, W.shape[1], device=W.device).bfloat16()
    true = x.double() @ update.T
    seen = projection(x).double() - x.double() @ W.T
    share = (seen * true).sum() / true.square().sum()
    assert share.item() == pytest.approx(1, abs=0.05)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("lora")
    script("train_rdpo", *RUN, "--out", out)
    return out


def test_a_run_writes_an_adapter_and_its_merge(unbroken):
    logits = theirs(unbroken / "final")
    peft = AutoPeftModelForCausalLM.from_pretrained(unbroken / "adapter")
    assert (logits - logits_of(peft)).abs().max() < 1e-3 < (logits - theirs(TINY)).abs().max()

    # A checkpoint holds only the adapters and their two moments, and is a model too.
    adapter = load_file(unbroken / "adapter/adapter_model.safetensors")
    size = sum(path.stat().st_size for path in unbroken.glob("checkpoints/step-4/*.distcp"))
    assert size < 5 * sum(tensor.nbytes for tensor in adapter.values())
    assert torch.equal(
        ours(locate(str(unbroken / "checkpoints/step-4"))), ours(unbroken / "adapter")
    )


def test_a_killed_run_resumes_to_the_same_weights(unbroken, tmp_path):
    command = [sys.executable, "train_rdpo.py", *map(str, RUN), "--out", tmp_path]
    job = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
    wait_for((tmp_path / "checkpoints/step-1").exists, job)
    job.kill()
    job.wait()
    assert not (tmp_path / "final").exists()
    script("train_rdpo", *RUN, "--out", tmp_path)
    assert outcome(tmp_path) == outcome(unbroken)


def test_an_adapter_from_peft_takes_its_bases_card_and_is_trained_further(tmp_path):
    start = logits_of(from_peft(TINY, tmp_path / "peft", r=4, use_rslora=True))
    flags = "--model", tmp_path / "peft", "--limit", 8
    script("train_sft", *flags, "--steps", 1, "--lr", 1e-7, "--out", tmp_path / "sft")
    assert 0 < (in_peft(tmp_path / "sft/adapter") - start).abs().max() < 0.05
    assert read_config(tmp_path / "sft/adapter") == read_config(tmp_path / "peft")

    script("eval", *flags, "--out", tmp_path / "eval")
    assert read_json(tmp_path / "eval/settings.json")["settings"]["prompts"] == "brief"


def test_a_mixture_takes_rl_steps_with_adapters(tmp_path):
    moe = make_moe(MoEFlags(out=str(tmp_path / "moe")))
    assert (theirs(moe) - theirs(TINY)).abs().max() < 1e-3
    flags = *SMALL_RUN, "--model", moe, "--steps", 2, "--out", tmp_path / "out"
    with pytest.raises(UserError, match="rank that 8 divides"):
        script("train_rdpo", *flags, "--lora-rank", 4)

    script("train_rdpo", *flags, "--lora-rank", 8)
    assert all(row["sampler_gap"] < 1e-4 for row in lines(tmp_path / "out/metrics.jsonl")[1:])
    assert (theirs(tmp_path / "out/final") - theirs(moe)).abs().max() > 1e-3
