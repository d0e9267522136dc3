"""The raw material of the bundled model, for `make tiny`: a tokenizer, random weights and copy
drills.

python -m experiments.make_tiny --out runs/tiny/blank
"""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from itersynth.chat import CHATML
from itersynth.episode import Episode, Message, Question, Turn
from itersynth.files.card import CARD
from itersynth.files.config import read_config
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import FORMAT, write_json, write_lines
from itersynth.run.episodes import to_record
from itersynth.weights import empty_model, write_weights
from itersynth.world import ENDINGS, ONSETS, RELATIONS, TOWNS, names

NAMES = [f" {name}" for name in islice(names(), len(ONSETS) * len(ENDINGS))]
PLACES = [f" of {town}" for town in TOWNS]
# Boilerplate is one token a phrase, so that the model's few parameters and seconds go to the facts.
PHRASES = [
    *(
        "<summary>",
        "</summary>",
        "<report>",
        "</report>",
        "<answer>",
        "</answer>",
        "\n<results>",
        "\n</results>\n",
    ),
    *(
        '<tool_call>{"name": "search", "arguments": {"query": ["',
        '"]}}</tool_call>',
        "\n-",
        "\nNo results.",
    ),
    *(
        "user\n",
        "assistant\n",
        "Question: Who is",
        "?\n",
        "Summary:",
        "Report:",
        "Action: ",
        " empty",
        "'s",
    ),
    *(": Records say the", ": Gossip says the", " is", "<results>"),
    *("Plan.", "Summarise.", "Report.", "Act.", "Answer.", "Copy:"),
]

CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}

# The tiny model's own defaults. They travel with it, and with whatever is trained from it.
DEFAULTS = {
    "format": FORMAT,
    "all": {
        "prompts": "brief",
        "max_context": 1024,
        "max_new_tokens": 96,
        "max_rounds": 7,
        "results": 3,
        "kv_cache_gb": 0.125,
        "micro_batch_tokens": 4096,
        "weight_decay": 0.0,
    },
    "train_sft": {"lr": 3e-4, "batch_size": 16, "save_every": 200},
    "train_rdpo": {
        "lr": 1.5e-4,
        "batch_size": 16,
        "steps": 50,
        "warmup_steps": 3,
        "decay_steps": 50,
        "eval_every": 25,
        "save_every": 25,
    },
}


@dataclass(frozen=True, kw_only=True)
class TinyFlags:
    out: str = flag("runs/tiny/blank", "folder for the checkpoint, and drills.jsonl")
    drills: int = flag(8000, "copy drills to write")


def make_tokenizer(more: Sequence[str] = ()) -> Tokenizer:
    """Byte-level BPE, so any text can be encoded, in which each of the world's words is a single
    token.
    """
    words = [
        *PLACES,
        *PHRASES,
        *NAMES,
        *RELATIONS,
        *(f" {relation}" for relation in RELATIONS),
        " of",
        *more,
    ]
    # Plain words are split off by the pattern's letters. The rest must be named in it.
    phrases = [*PLACES, *PHRASES, *(word for word in more if not word.strip().isalpha())]
    escaped = ("".join(c if c.isalnum() else f"\\x{ord(c):02x}" for c in p) for p in phrases)
    pieces = pre_tokenizers.Split(Regex("|".join([*escaped, r" ?\p{L}+", r"[\s\S]"])), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    symbols = [
        *sorted(as_bytes.alphabet()),
        *(as_bytes.pre_tokenize_str(word)[0][0] for word in words),
    ]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {symbol: i for i, symbol in enumerate(dict.fromkeys([*special, *symbols]))}
    # No merges: a piece is either in the vocabulary whole, or spelled in bytes.
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def drills(count: int) -> Iterator[Episode]:
    """Say a list of names back.

    Every later skill is a form of copying, and this teaches it soonest.
    """
    rng = random.Random(0)
    words = [*NAMES, *PLACES, *(f" {relation}" for relation in RELATIONS)]
    for i in range(count):
        text = "".join(rng.sample(words, rng.randint(4, 24)))
        turn = Turn("drill", [Message("user", f"Copy:{text}")], text)
        yield Episode(
            Question(str(i), text), prompts="brief", turns=[turn], correct=True, end="answered"
        )


def main() -> None:
    settings = TinyFlags(**parse_flags(TinyFlags, __doc__))
    out = Path(settings.out)
    tokenizer = make_tokenizer()
    about = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    write_json(out / "tokenizer.json", json.loads(tokenizer.to_str()))
    write_json(out / "tokenizer_config.json", about)
    write_json(out / "config.json", CONFIG | {"vocab_size": tokenizer.get_vocab_size()})
    write_json(out / CARD, DEFAULTS)
    config = read_config(out)
    generator = torch.Generator().manual_seed(0)
    weights = (
        (
            name,
            torch.ones(p.shape)
            if p.ndim == 1
            else 0.04 * torch.randn(p.shape, generator=generator),
        )
        for name, p in empty_model(config, config.vocab_size).named_parameters()
    )
    write_weights(out, config, weights)
    write_lines(out / "drills.jsonl", (to_record(episode) for episode in drills(settings.drills)))


if __name__ == "__main__":
    run_script(main)
