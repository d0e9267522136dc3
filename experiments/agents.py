"""Experiments on the three agents. They use SFT alone, on the scripted teacher's episodes."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from experiments.plots import by_seed, interval, minus, plot, table
from experiments.runs import AGENTS, RUNS, SEEDS, TEACHER, run, score, scored, seeded, summary
from itersynth.files.records import json_lines
from itersynth.files.storage import write_lines
from itersynth.world import World

SFT = "train_sft --optimizer muon --batch-size 12 --save-every 0"


def world(name: str, split: str, **settings: Any) -> str:
    """Write a world, and return the flags that use it."""
    folder = World(**settings).write(RUNS / "worlds" / name)
    return f"--data {folder}/{split}.jsonl --corpus {folder}/corpus.jsonl"


def agents() -> None:
    """For each seed, the bundled model is taught all three agents further, on the same questions,
    with room for all.
    """
    chains = (2, 4, 6, 8)
    limits = (2, 4, 8, 16)
    context = 320
    seeds = SEEDS[:3]
    taught = {
        "free": world("taught", "train", seed=2, people=1152, min_hops=1, max_hops=8, train=1000)
    }
    for n in chains:  # so that it also learns to answer when it is told to
        taught[f"forced-{n}"] = world(
            f"forced-{n}", "train", seed=4, min_hops=n, max_hops=n, train=50
        )
        taught[f"forced-{n}"] += f" --max-rounds {n}"
    run(
        teachers := {
            f"teachers/{a}-{k}": f"{TEACHER} --agent {a} {taught[k]}"
            for a in AGENTS
            for k in taught
        }
    )
    data = " ".join(f"{RUNS}/{name}" for name in teachers)
    run(seeded({"all-agents": f"{SFT} --data {data} --lr 2e-3 --steps 300"}, seeds))

    asked = {
        n: world(f"{n}-hops", "test", min_hops=n, max_hops=n, train=0, test=100) for n in chains
    }
    # The control: ReAct with room for every round, to tell a full window from a lack of skill.
    arms = {a: f"--agent {a} --max-context {context}" for a in AGENTS} | {
        "react-1024": "--agent react"
    }
    common = f"eval --model {RUNS}/all-agents/SEED/final"
    cells = [(a, n, r) for a in arms for n in chains for r in limits]
    run(
        seeded(
            {
                f"grid/{a}-{n}-{r}": f"{common} {arms[a]} {asked[n]} --max-rounds {r}"
                for a, n, r in cells
            },
            seeds,
        )
    )

    def figure(read: Callable[[Any], float], a: str, n: int, r: int = limits[-1]) -> list[float]:
        return [read(summary(f"grid/{a}-{n}-{r}/{seed}")) for seed in seeds]

    figures: dict[str, Callable[[Any], float]] = {
        "accuracy": lambda s: s["accuracy"],
        "mean peak context": lambda s: s["context"],
        "tokens": lambda s: s["prompt_tokens"] + s["response_tokens"],
    }
    rows = [
        [
            a,
            str(n),
            *(f"{100 * fmean(figure(figures['accuracy'], a, n, r)):.0f}" for r in limits[:-1]),
        ]
        + [interval(figure(figures["accuracy"], a, n), digits=0)]
        + [f"{fmean(figure(figures[name], a, n)):,.0f}" for name in ("mean peak context", "tokens")]
        + [f"{fmean(figure(lambda s: s['endings']['context_full'] / s['episodes'], a, n)):.0%}"]
        for a in arms
        for n in chains
    ]
    table(
        [
            "Agent",
            "Hops",
            *(f"{r} rounds" for r in limits),
            "Mean peak context",
            "Tokens",
            "Context full",
        ],
        rows,
    )
    panels = {
        name: {a: by_seed(chains, [figure(read, a, n) for n in chains]) for a in arms}
        for name, read in figures.items()
    }
    plot("agents", "hops", panels)


def transfer() -> None:
    """Half of ReAct's episodes are replaced.

    All arms start from the copy drills, and have seen no agent.
    """
    count = 2000
    budgets = (100, 200, 400)
    taught = world("transfer", "train", seed=3, people=1152, min_hops=1, max_hops=3, train=count)
    run({"blank": "experiments.make_tiny"})
    drills = (
        f"{SFT} --model {RUNS}/blank --data {RUNS}/blank/drills.jsonl "
        f"--lr 5e-3 --batch-size 32 --steps 500"
    )
    teachers = {
        f"transfer-{a}": f"{TEACHER} --agent {a} {taught}" for a in ("react", "iterresearch")
    }
    run({"drilled": drills} | teachers)
    react, iterative = (
        [e for _, e in json_lines(RUNS / name / "episodes.jsonl")] for name in teachers
    )
    half = react[: count // 2]
    # The last arm is the control: the ReAct episodes of "replaced", as many a step, with nothing in
    # the others' place.
    mixes = {
        "own": (react, 12),
        "replaced": (half + iterative[count // 2 :], 12),
        "dropped": (half, 6),
    }
    arms: dict[str, str] = {}
    for name, (episodes, batch) in mixes.items():
        write_lines(data := RUNS / f"transfer-{name}.jsonl", episodes)
        sft = f"{SFT} --model {RUNS}/drilled/final --data {data} --lr 3e-3 --batch-size {batch}"
        arms |= {f"transfer/{name}-{steps}": f"{sft} --steps {steps}" for steps in budgets}
    run(seeded(arms))
    score(
        arms,
        "--agent react "
        + world("transfer-test", "test", min_hops=1, max_hops=3, train=0, test=300),
    )

    results = {m: [scored(f"transfer/{m}-{steps}-eval") for steps in budgets] for m in mixes}
    rows = [
        [
            str(steps),
            *map(
                interval, (own, replaced, dropped, minus(replaced, own), minus(replaced, dropped))
            ),
        ]
        for steps, own, replaced, dropped in zip(budgets, *results.values(), strict=True)
    ]
    table(
        ["Steps", "Own", "Half replaced", "Half dropped", "Replaced − own", "Replaced − dropped"],
        rows,
    )
    lines = {m: by_seed(budgets, results[m]) for m in mixes}
    plot("transfer", "SFT steps", {"ReAct's accuracy": lines})
