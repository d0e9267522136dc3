"""What is compared on the harder world, and on which seeds. It was fixed before any of it ran.

    python -m experiments.protocol pilot|pools|judges|agents

That runs whatever experiments/results lacks, JOBS (2) at a time. To repeat a score, delete it and
the later ones of its arm, in both files.

An arm takes a seed and a folder. It trains the start, and returns its figures on 1,000 held-out
hard questions. The seed decides the order of the questions, which is the same in every arm.
"""

import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

import itersynth
from experiments.hard import START, lessons, world_files
from experiments.scores import Arm, Figures, fill
from itersynth.advantages import Algorithm, grpo
from itersynth.episode import Episode, Turn
from itersynth.rewards import composite, r_acc

STEPS = 24
LR = 1.5e-4  # the bundled model's own; on the validation questions, `grpo` was as good at 4e-4
SFT_STEPS = 250  # they take about as long as an `rdpo` run
ALPHA = 0.5
NOISE = 0.3  # the share of turns that the noisy judge scores at random


def scored(model: Path, out: Path, split: str, agent: str = "itersynth") -> Figures:
    """At temperature 0, so that the score of a model has no luck in it."""
    world = world_files()
    summary = itersynth.evaluate(
        model=model,
        agent=agent,
        data=world / f"{split}.jsonl",
        corpus=world / "corpus.jsonl",
        temperature=0,
        out=out / "scored",
    ).summary
    return Figures(summary["accuracy"], summary["prompt_tokens"] + summary["response_tokens"])


def rl(
    seed: int, out: Path, split: str = "test", agent: str = "itersynth", **method: Any
) -> Figures:
    world = world_files()
    trained = itersynth.run_rl(
        model=START,
        agent=agent,
        data=world / "hard.jsonl",
        corpus=world / "corpus.jsonl",
        steps=STEPS,
        decay_steps=STEPS,
        batch_size=16,
        group_size=8,
        lr=LR,
        alpha=ALPHA,
        eval_limit=0,
        save_every=0,
        seed=seed,
        out=out / "trained",
        **method,
    )
    return scored(trained.model, out, split, agent)


def more_sft(seed: int, out: Path) -> Figures:
    """On what the teacher does cover."""
    data = [lessons("itersynth")]
    trained = itersynth.run_sft(
        model=START, data=data, steps=SFT_STEPS, save_every=0, seed=seed, out=out / "trained"
    )
    return scored(trained.model, out, "test")


def noisy(episode: Episode, turn: Turn) -> float:
    """The composite reward, from a judge that now and then scores a turn at random."""
    assert turn.rubric is not None
    rng = random.Random(f"{episode.question.id} {episode.sample} {turn.prompt}")
    rubric = rng.uniform(-1, 1) if rng.random() < NOISE else turn.rubric
    return r_acc(episode) + ALPHA * rubric


def kind(episode: Episode, turn: Turn) -> float:
    """The same, from one that gives no summary less than 0, and ranks them as before."""
    assert turn.rubric is not None
    rubric = (1 + turn.rubric) / 2 if turn.role == "synthesizer" else turn.rubric
    return r_acc(episode) + ALPHA * rubric


# The rubric as RDPO gets it, but averaged over the episode: more supervision, and no better credit.
GRPO_WITH_RUBRIC = Algorithm(composite, rule=grpo, rubric=True)
POOLED = ("rdpo-mixed", "rdpo")

EXPERIMENTS: dict[str, dict[str, Arm]] = {
    # It only measures the spread, on other seeds and questions, to fix the number of seeds.
    "pilot": {a: partial(rl, split="validation", algorithm=a) for a in ("grpo", *POOLED)},
    # 1. Do role pools beat GRPO, and one mixed pool?
    "pools": {
        "grpo": partial(rl, algorithm="grpo"),
        "grpo-rubric": partial(rl, algorithm=GRPO_WITH_RUBRIC),
        **{a: partial(rl, algorithm=a) for a in POOLED},
        "sft": more_sft,
    },
    # 2. Does a worse judge change that? The same seeds in `pools` are the control.
    "judges": {
        f"{a} {judge.__name__}": partial(rl, algorithm=a, reward=judge)
        for judge in (noisy, kind)
        for a in POOLED
    },
    # 3. Do two roles beat one, and ReAct? IterSynth's arm is `grpo` in `pools`.
    "agents": {a: partial(rl, algorithm="grpo", agent=a) for a in ("iterresearch", "react")},
}

# In the pilot, both paired differences had a deviation of 1.4 points. With 16 seeds, an interval
# stays within ±1 point up to a deviation of 1.9.
SEEDS = {
    "pilot": range(101, 105),
    "pools": range(1, 17),
    "judges": range(1, 13),
    "agents": range(1, 9),
}


def main() -> None:
    if not sys.argv[1:] or set(sys.argv[1:]) - SEEDS.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        fill(name, EXPERIMENTS[name], SEEDS[name])


if __name__ == "__main__":
    main()
