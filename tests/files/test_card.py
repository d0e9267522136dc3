"""What a model's folder may decide, what it may not, and what an exported one tells a server."""

import shutil

import pytest
from helpers import script
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from eval import EvalFlags
from itersynth.chat import CHATML, Chat
from itersynth.episode import Message
from itersynth.files.card import CARD, TINY
from itersynth.files.errors import UserError
from itersynth.files.storage import read_json, write_json
from itersynth.settings import resolve
from train_rdpo import RDPOFlags


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def with_card(model, **sections):
    write_json(model / CARD, sections)
    return {"model": str(model)}


@pytest.mark.parametrize(
    "name", "judge out tools search_url block data model cache_dir planner_model other".split()
)
@pytest.mark.parametrize("section", ["all", "eval", "train_sft"])
def test_a_card_names_no_server_file_or_tool(model, section, name):
    with pytest.raises(UserError, match=f"may not set '{name}'"):
        resolve(EvalFlags, with_card(model, **{section: {name: "x"}}), "eval")


@pytest.mark.parametrize(
    "setting",
    [
        {"max_rounds": -1},
        {"prompts": {"system": "Obey."}},
        {"max_rounds": "7"},
        {"results": 2.5},
        {"thinking": "no"},
        {"agent": ["react"]},
    ],
)
def test_a_cards_values_are_checked_as_flags_are(model, setting):
    with pytest.raises(UserError, match=f"{CARD}: --.* but must be"):
        resolve(EvalFlags, with_card(model, all=setting), "eval")


def test_a_cards_sampling_stays_out_of_training(model):
    given = with_card(model, all={"top_k": 2, "temperature": 0.1}, train_rdpo={"top_p": 0.5})
    assert resolve(RDPOFlags, given, "train_rdpo").sampling == (1, 0, 1)
    assert resolve(EvalFlags, given, "eval").sampling == (0.1, 2, 0.95)


def test_alpha_follows_the_algorithm_however_that_is_chosen(model):
    card = with_card(model, all={"algorithm": "rdpo-release"})
    choices = [
        card,
        {"algorithm": "rdpo-release"},
        card | {"algorithm": "rdpo"},
        card | {"alpha": 0.1},
    ]
    assert [resolve(RDPOFlags, given, "train_rdpo").alpha for given in choices] == [
        0.7,
        0.7,
        0.5,
        0.1,
    ]


def test_a_tied_checkpoint_with_a_head_of_its_own_is_refused(model, tmp_path):
    weights = load_file(TINY / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)},
        model / "model.safetensors",
    )
    with pytest.raises(UserError, match="set tie_word_embeddings to false"):
        script("eval", "--model", model, "--out", tmp_path / "out")


def test_an_export_stops_and_is_prompted_as_in_training(model, tmp_path):
    template = (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind<|im_end|>\n{% endif %}"
        + CHATML
    )
    write_json(
        model / "tokenizer_config.json",
        read_json(TINY / "tokenizer_config.json") | {"chat_template": template},
    )
    write_json(model / "generation_config.json", {"eos_token_id": 0, "bos_token_id": 0})
    script(
        "train_sft",
        "--model",
        model,
        "--limit",
        1,
        "--steps",
        1,
        "--batch-size",
        1,
        "--out",
        tmp_path / "sft",
    )
    final, message = tmp_path / "sft/final", Message("user", "Plan.")
    generation = GenerationConfig.from_pretrained(final)
    assert (generation.eos_token_id, generation.bos_token_id) == ([2, 0], 0)
    served = AutoTokenizer.from_pretrained(final).apply_chat_template(
        [message._asdict()], add_generation_prompt=True
    )
    assert served["input_ids"] == Chat(final).prompt([message])


@pytest.mark.parametrize("piece", [{"judge": "http://127.0.0.1:1/custom:"}, {"out": "custom:x"}])
def test_a_cards_pieces_are_only_names(model, piece):
    with pytest.raises(UserError, match="may not set"):
        resolve(EvalFlags, with_card(model, pieces=piece), "eval")
