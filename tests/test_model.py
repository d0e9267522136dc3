"""The model and its files, against transformers."""

import json
import math
import shutil

import pytest
import torch
from helpers import USED, YARN, plain_logits, random_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from itersynth import weights
from itersynth.chat import Chat
from itersynth.episode import Message
from itersynth.files.card import TINY, locate
from itersynth.files.config import Config, read_config
from itersynth.files.errors import UserError
from itersynth.model import rope_table, yarn_slowing
from itersynth.run.export import export_model
from itersynth.weights import empty_model, load_model

IDS = [(37 * i + 5) % 400 for i in range(300)]


def ours(folder, ids=IDS, vocabulary=None):
    model = load_model(
        folder, vocabulary or read_config(folder).vocab_size, torch.float32, torch.device("cpu")
    )
    return plain_logits(model, ids)


@torch.no_grad()
def theirs(folder, ids=IDS):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
        torch.tensor([ids])
    ).logits[0]


def edited(checkpoint, folder, drop=(), **changes):
    shutil.copytree(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in drop})
    )
    return folder


@pytest.mark.parametrize(("tied", "shard_size"), [(True, "1GB"), (False, "1GB"), (False, "50KB")])
def test_logits_match_transformers(tmp_path, tied, shard_size):
    folder = random_checkpoint(tmp_path, shard_size, tie_word_embeddings=tied)
    assert (folder / weights.INDEX).exists() == (shard_size == "50KB")
    for ids in (IDS, IDS[:20]):  # a span that goes alone, and one that goes in a bucket
        assert (ours(folder, ids) - theirs(folder, ids)).abs().max() < 1e-4


ARCHITECTURES = {
    "qwen2.5": dict(family="qwen2"),
    "moe": dict(family="qwen3_moe", tie_word_embeddings=False),
    "moe, stacked": dict(family="qwen3_moe", stacked=True),
    "moe, gates as they are": dict(family="qwen3_moe", norm_topk_prob=False),
    "yarn": dict(rope_parameters=YARN),
    "yarn, tuned": dict(
        rope_parameters=YARN | dict(beta_fast=8, beta_slow=2, attention_factor=1.3)
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_and_its_export_match_transformers(tmp_path, name):
    source = random_checkpoint(tmp_path / "source", **ARCHITECTURES[name])
    stored = load_file(source / "model.safetensors")
    assert ("model.layers.0.mlp.experts.down_proj" in stored) == ("stacked" in name)
    expected = theirs(source)
    assert (ours(source) - expected).abs().max() < 1e-4

    model = load_model(source, 520, torch.float32, torch.device("cpu"))
    export_model(source, tmp_path / "export", model.named_parameters(), USED)
    assert torch.equal(theirs(tmp_path / "export"), expected)
    assert read_config(tmp_path / "export") == read_config(source)


def test_yarn_as_qwens_docs_switch_it_on(checkpoint, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    folder = edited(
        checkpoint, tmp_path / "m", drop=["rope_parameters"], rope_theta=1e6, rope_scaling=scaling
    )
    assert (ours(folder) - theirs(folder)).abs().max() < 1e-4
    config = read_config(folder)
    assert config.max_position_embeddings == 131072
    assert config.yarn.gain == pytest.approx(1.1386, abs=1e-4)

    # For heads of 128, pairs up to 23 keep their pace, and those from 40 on have a quarter of it.
    slowing = yarn_slowing(torch.arange(64), config.yarn, 128, 1e6)
    assert slowing[23] == 1 > slowing[24] and slowing[39] > slowing[40] == 0.25

    model = load_model(folder, 520, torch.float32, torch.device("cpu"))
    export_model(folder, tmp_path / "export", model.named_parameters(), USED)
    exported = json.loads((tmp_path / "export/config.json").read_text())
    assert (
        scaling.items() <= exported["rope_scaling"].items() == exported["rope_parameters"].items()
    )


def test_an_export_keeps_the_stop_ids_that_its_source_lists(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path / "m")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    model = load_model(folder, 520, torch.float32, torch.device("cpu"))
    export_model(folder, tmp_path / "export", model.named_parameters(), USED)
    exported = json.loads((tmp_path / "export/generation_config.json").read_text())
    assert set(exported["eos_token_id"]) == Chat(folder).stops | {7}


def test_an_unknown_model_is_refused_before_its_weights_are_asked_for(tmp_path, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.extend(allow_patterns)
        (tmp_path / "config.json").write_text('{"model_type": "qwen3_5", "text_config": {}}')
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match="qwen3_5 is not supported"):
        locate("someone/a-newer-model")
    assert asked and not any("safetensors" in pattern for pattern in asked)


def test_smollm2_matches_transformers():
    try:
        folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UserError:
        pytest.skip("needs the model hub")
    messages = [
        Message("system", "Be brief."),
        Message("user", "Which river runs through Vienna? 维也纳"),
    ]
    ids = Chat(folder).prompt(messages)
    template = AutoTokenizer.from_pretrained(folder).apply_chat_template
    assert ids == template([m._asdict() for m in messages], add_generation_prompt=True)["input_ids"]
    assert (ours(folder, ids) - theirs(folder, ids)).abs().max() < 1e-3


def test_the_bundled_model_is_an_ordinary_small_checkpoint():
    assert (ours(TINY) - theirs(TINY)).abs().max() < 1e-3
    assert sum(path.stat().st_size for path in TINY.iterdir()) < 5e6
    messages = [Message("user", "Question: Who is Bako of Ashford's rival?\n北京")]
    template = AutoTokenizer.from_pretrained(TINY).apply_chat_template
    assert (
        Chat(TINY).prompt(messages)
        == template([messages[0]._asdict()], add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize(
    ("hidden", "mlp", "layers", "heads", "tied", "count"),
    [
        (1024, 3072, 28, 16, True, 596_049_920),
        (2048, 6144, 28, 16, True, 1_720_574_976),
        (2560, 9728, 36, 32, True, 4_022_468_096),
        (4096, 12288, 36, 32, False, 8_190_735_360),
    ],
)
def test_published_shapes(hidden, mlp, layers, heads, tied, count):
    config = Config(151936, hidden, mlp, layers, heads, 8, 128, 1e-6, 1e6, 40960, tied, True)
    assert sum(p.numel() for p in empty_model(config, 151669).parameters()) == count


QWEN2 = dict(qk_norm=False, qkv_bias=True)


@pytest.mark.parametrize(
    ("sizes", "tied", "more", "count"),
    [
        ((151936, 896, 4864, 24, 14, 2, 64), True, QWEN2, 494_032_768),
        ((151936, 2048, 11008, 36, 16, 2, 128), True, QWEN2, 3_085_938_688),
        ((152064, 3584, 18944, 28, 28, 4, 128), False, QWEN2, 7_615_616_512),
        (
            (151936, 2048, 768, 48, 32, 4, 128),
            False,
            dict(qk_norm=True, num_experts=128),
            30_532_122_624,
        ),
    ],
)
def test_published_shapes_of_qwen2_5_and_the_moe(sizes, tied, more, count):
    config = Config(*sizes, 1e-6, 1e6, 32768, tied, **more)
    assert sum(p.numel() for p in empty_model(config, 151669).parameters()) == count


def test_both_spellings_of_rope_theta(checkpoint, tmp_path):
    old = edited(
        checkpoint, tmp_path / "old", drop=["rope_parameters"], rope_theta=1e6, rope_scaling=None
    )
    assert torch.equal(ours(old), ours(checkpoint))


def test_rope_is_exact_far_out(checkpoint):
    cos, _ = rope_table(torch.tensor([30000]), read_config(checkpoint))
    assert cos[0, 0, :8].tolist() == pytest.approx(
        [math.cos(30000 * 1e6 ** (-j / 8)) for j in range(8)], abs=1e-9
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen3_5_moe"}, "qwen3_5_moe"),
        ({"model_type": "qwen2"}, "q_proj.bias"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"rope_parameters": YARN | {"mscale": 1.0}}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "llama3"}}, "llama3"),
        ({"attention_bias": True}, "attention_bias"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"intermediate_size": 64}, "shape"),
        ({"num_hidden_layers": 1}, "layers.1"),
    ],
)
def test_refusals_name_the_cause(checkpoint, tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        ours(edited(checkpoint, tmp_path / "m", **changes))


def test_tied_with_the_head_in_the_file(checkpoint, tmp_path):
    path = edited(checkpoint, tmp_path / "m") / "model.safetensors"
    tensors = load_file(checkpoint / path.name)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    assert torch.equal(ours(path.parent), ours(checkpoint))


def test_a_cut_off_file_is_named(checkpoint, tmp_path):
    path = edited(checkpoint, tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="model.safetensors is missing or corrupt"):
        ours(path.parent)


def test_spare_head_rows_are_cut(checkpoint):
    assert torch.equal(ours(checkpoint, vocabulary=450), ours(checkpoint)[:, :450])


@pytest.mark.parametrize("shard_bytes", [2**30, 50_000])
def test_exports_load_in_transformers(checkpoint, tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(weights, "SHARD_BYTES", shard_bytes)
    model = load_model(checkpoint, 520, torch.float32, torch.device("cpu"))
    export_model(checkpoint, tmp_path, ((n, 1.01 * p) for n, p in model.named_parameters()), USED)
    assert (
        (ours(tmp_path) - theirs(tmp_path)).abs().max()
        < 1e-4
        < (ours(tmp_path) - ours(checkpoint)).abs().max()
    )
    # Where transformers 4 looks.
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 1e6
