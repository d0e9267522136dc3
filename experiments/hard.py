"""The harder world's questions, and the cold start that every experiment on it begins from.

    python -m experiments.hard

That builds the start again. The one in experiments/start is kept, since another CPU would round
differently and so build another.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

import itersynth
from experiments.make_tiny import make_tokenizer
from itersynth.files.card import CARD, TINY
from itersynth.files.storage import read_json, write_json, write_lines
from itersynth.world import SYNONYMS, Record, World

RUNS = Path("runs/claims")
START = Path(__file__).with_name("start")
AGENTS = ("itersynth", "iterresearch", "react")

WORLD = World(
    seed=2,
    people=1152,
    min_hops=1,
    max_hops=4,
    padding=1,
    synonyms=0.2,
    replaced=0.15,
    joins=0.3,
    train=16_000,
    test=12_000,
)
EASY = (0, 1)  # twists in a question: the teacher is given only these
HARD = (2, 3)  # and RL these
SFT_STEPS = 2000
HELD_OUT = 1000  # hard questions to choose things by, and as many again to score the claims on
# Six facts take up to 62 tokens, so a summary has little room for anything else.
LIMITS: dict[str, Any] = dict(results=4, max_rounds=8, max_new_tokens=72, max_context=1024)

SPACED = "link the and whose counts not found by search Seen with Replaced No on file".split()
WORDS = [*SYNONYMS, "link", *(f" {word}" for word in (*SPACED, *SYNONYMS))]


def twists(question: Record) -> int:
    """Its rephrasings, replacements and joins. Each takes one more search than a plain chain."""
    hops = question["hops"]
    rephrased = sum(isinstance(hop["query"], list) for hop in hops)
    return len(hops) + rephrased - question["question"].count("'s")


def world_files() -> Path:
    """corpus.jsonl, and the questions in easy, hard, validation, test and easy-test.jsonl."""
    folder = RUNS / "world"
    if (folder / "easy-test.jsonl").exists():
        return folder

    corpus, train, test = WORLD.generate()
    hard, held_out = ([q for q in split if twists(q) in HARD] for split in (train, test))
    write_lines(folder / "corpus.jsonl", corpus)
    write_lines(folder / "easy.jsonl", (q for q in train if twists(q) in EASY))
    write_lines(folder / "hard.jsonl", hard)
    write_lines(folder / "validation.jsonl", held_out[:HELD_OUT])
    write_lines(folder / "test.jsonl", held_out[HELD_OUT : 2 * HELD_OUT])
    write_lines(folder / "easy-test.jsonl", [q for q in test if twists(q) in EASY][:HELD_OUT])
    return folder


def with_more_words(model: Path, words: list[str], folder: Path) -> Path:
    """A copy with a token for each of `words`, of which those that it knows come first."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = make_tokenizer(words)
    write_json(folder / "tokenizer.json", json.loads(tokenizer.to_str()))

    size = tokenizer.get_vocab_size()
    write_json(folder / "config.json", read_json(model / "config.json") | {"vocab_size": size})
    card = read_json(model / CARD)
    write_json(folder / CARD, card | {"all": card["all"] | LIMITS})

    weights = load_file(model / "model.safetensors")
    known = weights["model.embed_tokens.weight"]
    generator = torch.Generator().manual_seed(0)
    new = known.std() * torch.randn(size - len(known), known.shape[1], generator=generator)
    weights["model.embed_tokens.weight"] = torch.cat([known, new])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def lessons(agent: str) -> Path:
    """The teacher's episodes on the easy questions."""
    world = world_files()
    out = RUNS / "teacher" / agent
    with FileLock(f"{out}.lock"):  # two seeds may want them at once
        return itersynth.roll_out(
            model="teacher",
            agent=agent,
            prompts="brief",
            tools=["search"],
            results=LIMITS["results"],
            data=world / "easy.jsonl",
            corpus=world / "corpus.jsonl",
            out=out,
        ).out


def main() -> None:
    torch.set_num_threads(1)  # their number changes the rounding, and so the model
    taught = itersynth.run_sft(
        model=with_more_words(TINY, WORDS, RUNS / "more-words"),
        data=[lessons(agent) for agent in AGENTS],
        optimizer="muon",
        lr=3e-3,
        batch_size=12,
        steps=SFT_STEPS,
        save_every=0,
        out=RUNS / "start",
    )
    shutil.copytree(taught.model, START, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
