"""What is compared, and on which seeds. Each experiment was committed before it ran.

An experiment is a function of a seed, which returns each arm's held-out episodes. The seed decides
the order of the training questions, which is the same in every arm. Runs are kept in runs/claims,
so an arm that two experiments share is trained once.
"""

import random
from functools import partial
from pathlib import Path
from typing import Any

import itersynth
from experiments import tight
from experiments.hard import AGENTS, RUNS, START, lessons, world_files
from experiments.scores import Arms, Experiment
from itersynth.advantages import Algorithm, grpo
from itersynth.episode import Episode, Turn
from itersynth.rewards import composite, r_acc
from itersynth.run.episodes import read_episodes

STEPS = 24
LR = 1.5e-4  # the bundled model's own; on the validation questions, `grpo` was as good at 4e-4
SFT_STEPS = 250  # they take about as long as an `rdpo` run
ALPHA = 0.5
NOISE = 0.3  # the share of turns that the noisy judge scores at random
BUDGETS = (600, 900, 1200)  # tokens for an episode
POOLED = ("rdpo-mixed", "rdpo")
# The rubric as RDPO gets it, but averaged over the episode: more supervision, and no better credit.
GRPO_WITH_RUBRIC = Algorithm(composite, rule=grpo, rubric=True)


def folder(arm: str, seed: int) -> Path:
    return RUNS / "arms" / arm / str(seed)


def scored(model: Path, out: Path, split: str = "test", **how: Any) -> list[Episode]:
    """At temperature 0, so that the score of a model has no luck in it."""
    world = world_files()
    return itersynth.evaluate(
        model=model,
        data=world / f"{split}.jsonl",
        corpus=world / "corpus.jsonl",
        temperature=0,
        out=out / "scored",
        **how,
    ).episodes


def rl(
    arm: str, seed: int, split: str = "test", agent: str = "itersynth", **method: Any
) -> list[Episode]:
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
        out=folder(arm, seed) / "trained",
        **method,
    )
    return scored(trained.model, folder(arm, seed), split, agent=agent)


def more_sft(seed: int) -> list[Episode]:
    """On what the teacher does cover."""
    out = folder("sft", seed)
    data = [lessons("itersynth")]
    trained = itersynth.run_sft(
        model=START, data=data, steps=SFT_STEPS, save_every=0, seed=seed, out=out / "trained"
    )
    return scored(trained.model, out)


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


def overlooking(episode: Episode) -> list[Turn]:
    """The summaries that follow a search with nothing on file, and do not say so."""
    found = []
    for plan, synthesis in zip(episode.turns[::2], episode.turns[1::2], strict=False):
        missed = "is on file" in plan.observation.partition("\n")[0]
        if missed and not (synthesis.summary or "").endswith("not found by search."):
            found.append(synthesis)
    return found


def watchful(episode: Episode, turn: Turn) -> float:
    """The composite reward, from a judge that gives such a summary −1."""
    assert turn.rubric is not None
    rubric = -1 if any(turn is other for other in overlooking(episode)) else turn.rubric
    return r_acc(episode) + ALPHA * rubric


def start(seed: int) -> Arms:
    """Before any RL, on questions like the teacher's and on the hard ones."""
    return {
        f"{agent}, {name}": scored(START, folder(f"start {agent} {name}", seed), split, agent=agent)
        for name, split in {"easy": "easy-test", "hard": "test"}.items()
        for agent in AGENTS
    }


def pilot(seed: int) -> Arms:
    """It only measures the spread, on other seeds and questions, to fix the number of seeds."""
    return {a: rl(a, seed, "validation", algorithm=a) for a in ("grpo", *POOLED)}


def pools(seed: int) -> Arms:
    """Do role pools beat GRPO, and one mixed pool?"""
    return {
        "grpo": rl("grpo", seed, algorithm="grpo"),
        "grpo-rubric": rl("grpo-rubric", seed, algorithm=GRPO_WITH_RUBRIC),
        **{a: rl(a, seed, algorithm=a) for a in POOLED},
        "sft": more_sft(seed),
    }


def rubric(seed: int) -> Arms:
    """Is the rubric's blind spot why `rdpo` lost? This was designed after `pools` had run."""
    return {
        "grpo": rl("grpo", seed, algorithm="grpo"),
        "rdpo, watchful": rl("rdpo, watchful", seed, algorithm="rdpo", reward=watchful),
    }


def judges(seed: int) -> Arms:
    """Does a worse judge change that? The same seeds in `pools` are the control."""
    arms = {f"{a}, {judge.__name__}": (a, judge) for judge in (noisy, kind) for a in POOLED}
    return {arm: rl(arm, seed, algorithm=a, reward=judge) for arm, (a, judge) in arms.items()}


def agents(seed: int) -> Arms:
    """Do two roles beat one, and ReAct? All are trained by `grpo`."""
    arms = {"itersynth": "grpo", "iterresearch": "iterresearch", "react": "react"}
    return {agent: rl(arm, seed, agent=agent, algorithm="grpo") for agent, arm in arms.items()}


def recall(seed: int) -> Arms:
    """Does it help to get back what a tight summary dropped? See tight.py."""
    return {way: tight.taught(way, seed, folder(way, seed)) for way in tight.WAYS}


def swap(seed: int) -> Arms:
    """Which role did RDPO improve? The start takes one role back."""
    arms = {"rdpo": rl("rdpo", seed, algorithm="rdpo")}
    model = folder("rdpo", seed) / "trained/final"
    for role in ("synthesizer", "planner"):
        swapped: dict[str, Any] = {f"{role}_model": START}
        arms[f"cold {role}"] = scored(model, folder(f"cold {role}", seed), **swapped)
    return arms


def discount(seed: int) -> Arms:
    """Does EAPO's discount save rounds? It differs from `gspo` in nothing else."""
    return {a: rl(a, seed, agent="iterresearch", algorithm=a) for a in ("gspo", "eapo")}


def default(seed: int) -> Arms:
    """The job with no flags, which is on the easy world."""
    out = itersynth.run_rl(seed=seed, out=folder("default", seed)).out
    return {f"step {n}": list(read_episodes(out / f"held-out/step-{n}.jsonl")) for n in (0, 25, 50)}


def tokens(episode: Episode) -> float:
    """A prompt counts whole each time, even where a KV cache would reuse it."""
    return sum(turn.prompt_tokens + turn.response_tokens for turn in episode.turns)


def right_within(budget: int, episode: Episode) -> float:
    return bool(episode.correct) and tokens(episode) <= budget


def rounds(episode: Episode) -> float:
    return episode.rounds


def malformed(episode: Episode) -> float:
    return sum(turn.malformed + turn.retries for turn in episode.turns)


def overlooks_a_miss(episode: Episode) -> float:
    return bool(overlooking(episode))


TOKENS = {"tokens": tokens}
OVERLOOKS = {"overlooks a miss": overlooks_a_miss}
WITHIN = {f"right within {budget}": partial(right_within, budget) for budget in BUDGETS}

EXPERIMENTS = {
    "start": Experiment(start, range(1), 3),  # nothing in it is drawn at random
    "pilot": Experiment(pilot, range(101, 105), 15),
    # In the pilot, both paired differences had a deviation of 1.4 points. With 16 seeds, an
    # interval stays within ±1 point up to a deviation of 1.9.
    "pools": Experiment(pools, range(1, 17), 90, OVERLOOKS),
    "rubric": Experiment(rubric, range(1, 7), 20, OVERLOOKS),
    "judges": Experiment(judges, range(1, 13), 80),
    "agents": Experiment(agents, range(1, 9), 25, TOKENS | WITHIN),
    "recall": Experiment(recall, range(1, 7), 75, TOKENS),
    "swap": Experiment(swap, range(1, 7), 15),
    "discount": Experiment(discount, range(1, 7), 10, {"rounds": rounds}),
    "default": Experiment(default, range(4), 10, {"malformed": malformed}),
}
