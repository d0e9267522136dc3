"""Experiments on the three agents. They use SFT alone, on the scripted teacher's episodes."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from experiments.plots import interval, minus, plot, table
from experiments.runs import RUNS, SEEDS, TEACHER, run, score, scored, seeded, summary
from itersynth.agents import AGENTS
from itersynth.records import json_lines
from itersynth.storage import write_lines
from itersynth.world import World

SFT = "train_sft --optimizer muon --batch-size 12 --save-every 0"


def world(name: str, split: str, **settings: Any) -> str:
    """Write a world, and return the flags that use it."""
    folder = World(**settings).write(RUNS / "worlds" / name)
    return f"--data {folder}/{split}.jsonl --corpus {folder}/corpus.jsonl"


def agents() -> None:
    """Each seed's one model is taught all three agents, on the same questions, with no limit on its context."""
    chains, limits, context, seeds = (2, 4, 6, 8), (2, 4, 8, 16), 384, SEEDS[:3]
    taught = world("taught", "train", seed=2, people=1152, min_hops=1, max_hops=8, train=1200)
    run({f"teacher-{a}": f"{TEACHER} --agent {a} {taught}" for a in AGENTS})
    data = " ".join(f"{RUNS}/teacher-{a}" for a in AGENTS)
    run(seeded({"all-agents": f"{SFT} --data {data} --lr 2e-3 --steps 300"}, seeds))

    asked = {n: world(f"{n}-hops", "test", min_hops=n, max_hops=n, train=0, test=100) for n in chains}
    # The control: ReAct with room for every round, to tell a full window from a lack of skill.
    arms = {a: f"--agent {a} --max-context {context}" for a in AGENTS} | {"react-1024": "--agent react"}
    common = f"eval --model {RUNS}/all-agents/SEED/final"
    cells = [(a, n, r) for a in arms for n in chains for r in limits]
    run(seeded({f"grid/{a}-{n}-{r}": f"{common} {arms[a]} {asked[n]} --max-rounds {r}" for a, n, r in cells}, seeds))

    def figure(read: Callable[[Any], float], a: str, n: int, r: int = limits[-1]) -> list[float]:
        return [read(summary(f"grid/{a}-{n}-{r}/{seed}")) for seed in seeds]

    figures: dict[str, Callable[[Any], float]] = {
        "accuracy": lambda s: s["accuracy"],
        "peak context": lambda s: s["context"],
        "tokens": lambda s: s["prompt_tokens"] + s["response_tokens"],
    }
    rows = [
        [a, str(n), *(f"{100 * fmean(figure(figures['accuracy'], a, n, r)):.0f}" for r in limits[:-1])]
        + [interval(figure(figures["accuracy"], a, n), digits=0)]
        + [f"{fmean(figure(figures[name], a, n)):,.0f}" for name in ("peak context", "tokens")]
        + [f"{fmean(figure(lambda s: s['endings']['context_full'] / s['episodes'], a, n)):.0%}"]
        for a in arms
        for n in chains
    ]
    table(["Agent", "Hops", *(f"{r} rounds" for r in limits), "Peak context", "Tokens", "Context full"], rows)
    panels = {
        name: {a: [[(n, figure(read, a, n)[i]) for n in chains] for i in range(len(seeds))] for a in arms}
        for name, read in figures.items()
    }
    plot("agents", "hops", panels)


def transfer() -> None:
    """Half of ReAct's episodes are replaced. Both arms start from the copy drills, and have seen no agent."""
    count, budgets = 2000, (100, 200, 400)
    taught = world("transfer", "train", seed=3, people=1152, min_hops=1, max_hops=3, train=count)
    run({"blank": "itersynth.make_tiny"})
    drills = f"{SFT} --model {RUNS}/blank --data {RUNS}/blank/drills.jsonl --lr 5e-3 --batch-size 32 --steps 500"
    teachers = {f"transfer-{a}": f"{TEACHER} --agent {a} {taught}" for a in ("react", "iterresearch")}
    run({"drilled": drills} | teachers)
    react, iterative = ([e for _, e in json_lines(RUNS / name / "episodes.jsonl")] for name in teachers)
    mixes = {"own": react, "mixed": react[: count // 2] + iterative[count // 2 :]}
    for name, episodes in mixes.items():
        write_lines(RUNS / f"transfer-{name}.jsonl", episodes)

    sft = f"{SFT} --model {RUNS}/drilled/final --lr 3e-3"
    arms = {f"transfer/{m}-{n}": f"{sft} --data {RUNS}/transfer-{m}.jsonl --steps {n}" for m in mixes for n in budgets}
    run(seeded(arms))
    score(arms, "--agent react " + world("transfer-test", "test", min_hops=1, max_hops=3, train=0, test=300))
    results = {m: [scored(f"transfer/{m}-{n}-eval") for n in budgets] for m in mixes}
    pairs = zip(budgets, *results.values(), strict=True)
    rows = [[str(n), interval(own), interval(mixed), interval(minus(mixed, own))] for n, own, mixed in pairs]
    table(["Steps", "ReAct's own episodes", "Half IterResearch's", "Difference"], rows)
    labels = {"own": "ReAct's own episodes", "mixed": "half IterResearch's"}
    lines = {labels[m]: [list(zip(budgets, s, strict=True)) for s in zip(*results[m], strict=True)] for m in mixes}
    plot("transfer", "SFT steps", {"ReAct's accuracy": lines})
