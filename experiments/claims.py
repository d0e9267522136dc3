"""The papers' claims, tried at small scale on the generated world. docs/results.md has the outcomes.

    python -m experiments.claims default|pools|sparsity|discount|agents|transfer|swap

The protocol is the constants below. Every run uses the project's own scripts and lies in runs/claims, so an
interrupted experiment carries on. JOBS (2) run at a time. Each prints its tables and draws docs/img/NAME.svg.
"""

import contextlib
import importlib
import io
import itertools
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

from experiments.plots import interval, plot, table
from itersynth.episode import ROLES, read_episodes
from itersynth.records import json_lines
from itersynth.storage import read_json, write_lines
from itersynth.world import World

RUNS = Path("runs/claims")
SEEDS, TUNING_SEED = range(1, 6), 100
RATES = (7e-5, 2e-4)  # each algorithm tries each once, judged on questions that no result uses
STEPS, EPISODES_A_STEP, TEST_QUESTIONS = 16, 64, 250
RL = f"--steps {STEPS} --batch-size 8 --group-size 8 --eval-limit {TEST_QUESTIONS} --save-every 0"
TARGET = 0.78  # for "episodes needed"
ALGORITHMS = ("grpo", "rdpo-mixed", "rdpo", "rdpo-release")
AGENTS = ("itersynth", "iterresearch", "react")

Runs = dict[str, str]  # folder → command line


def _run(name: str, command: str) -> None:
    if not any((RUNS / name / done).exists() for done in ("final", "summary.json")):
        sys.argv = [*command.split(), "--out", str(RUNS / name)]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module(sys.argv[0]).main()
        print("finished", name, file=sys.stderr)


def run(runs: Runs) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # a core for each run
    with ProcessPoolExecutor(int(os.environ.get("JOBS", 2))) as pool:
        list(pool.map(_run, runs, runs.values()))


def metrics(name: str) -> list[dict[str, Any]]:
    return [row for _, row in json_lines(RUNS / name / "metrics.jsonl")]


def final(arm: str, figure: str = "eval_accuracy") -> list[float]:
    return [metrics(f"{arm}/{seed}")[-1][figure] for seed in SEEDS]


def scored(arm: str, figure: str = "accuracy") -> list[float]:
    return [read_json(RUNS / arm / str(seed) / "summary.json")[figure] for seed in SEEDS]


def seeded(arm: str, command: str, seeds: Iterable[int] = SEEDS) -> Runs:
    return {f"{arm}/{seed}": f"{command.replace('SEED', str(seed))} --seed {seed}" for seed in seeds}


def minus(a: Iterable[float], b: Iterable[float]) -> list[float]:
    """Paired by seed: both arms saw the same questions in the same order."""
    return [x - y for x, y in zip(a, b, strict=True)]


def validation() -> Path:
    write_lines(RUNS / "validation.jsonl", World().generate()[2][TEST_QUESTIONS:])
    return RUNS / "validation.jsonl"


def tuned_rates() -> dict[str, float]:
    common = f"train_rdpo {RL} --seed {TUNING_SEED} --eval-every 0 --eval-data {validation()}"
    run({f"tune/{a}-{lr}": f"{common} --algorithm {a} --lr {lr}" for a in ALGORITHMS for lr in RATES})
    scores = {a: {lr: metrics(f"tune/{a}-{lr}")[-1]["eval_accuracy"] for lr in RATES} for a in ALGORITHMS}
    table(["Tuning", *map(str, RATES)], [[a, *(f"{s:.1%}" for s in scores[a].values())] for a in ALGORITHMS])
    return {a: max(RATES, key=scores[a].__getitem__) for a in ALGORITHMS}


def trained_arms(algorithms: Iterable[str]) -> dict[str, float]:
    rates = tuned_rates()
    for a in algorithms:
        run(seeded(a, f"train_rdpo {RL} --eval-every 8 --algorithm {a} --lr {rates[a]}"))
    return rates


def curve(name: str) -> list[tuple[int, float]]:
    return [(row["step"] * EPISODES_A_STEP, row["eval_accuracy"]) for row in metrics(name) if "eval_accuracy" in row]


def episodes_needed(name: str) -> float | None:
    points = curve(name)
    for (x0, y0), (x1, y1) in zip(points, points[1:], strict=False):
        if y0 < TARGET <= y1:
            return x0 + (x1 - x0) * (TARGET - y0) / (y1 - y0)
    return None


def continue_sft(arm: str, like: list[str], seeds: Iterable[int], questions: int) -> tuple[int, float]:
    """More SFT, on the teacher's episodes for the RL questions, for as long as the runs `like` spent training."""
    phases = ("seconds_rollout", "seconds_update")
    seconds = fmean(sum(row.get(phase, 0) for row in metrics(name) for phase in phases) for name in like)
    run({"teacher": "rollout --model teacher --prompts brief --results 3"})
    sft = f"train_sft --data {RUNS / 'teacher'} --save-every 0"
    run({"sft-timing": f"{sft} --steps 20"})
    steps = round(seconds / median(row["seconds_update"] for row in metrics("sft-timing")))
    run(seeded(arm, f"{sft} --steps {steps}", seeds))
    run(seeded(f"{arm}-eval", f"eval --model {RUNS}/{arm}/SEED/final --limit {questions}", seeds))
    print(f"RL trained for {seconds:.0f} s")
    return steps, fmean(sum(row["seconds_update"] for row in metrics(f"{arm}/{seed}")) for seed in seeds)


def default() -> None:
    """The job with no flags, on one rank and on two."""
    rows = []
    for ranks, seed in itertools.product((1, 2), range(3)):
        if not (RUNS / (name := f"default/{ranks}-{seed}") / "final").exists():
            job = f"--standalone --nproc-per-node {ranks} train_rdpo.py --seed {seed} --out {RUNS / name}"
            subprocess.run([sys.executable, "-m", "torch.distributed.run", *job.split()], check=True)
        log = metrics(name)
        before, after = log[0], log[-1]
        rubrics = [[fmean(row[f"rubric_{r}_mean"] for row in part) for part in (log[1:6], log[-5:])] for r in ROLES[:2]]
        rows.append(
            [str(ranks), str(seed), f"{before['eval_accuracy']:.1%} → {after['eval_accuracy']:.1%}"]
            + [f"{before['eval_malformed_turns']} → {after['eval_malformed_turns']}"]
            + [f"{first:.2f} → {last:.2f}" for first, last in rubrics]
        )
    table(["Ranks", "Seed", "Held-out accuracy", "Malformed turns", "Planner's rubric", "Synthesizer's rubric"], rows)
    names = [f"default/2-{seed}" for seed in range(3)]
    steps, seconds = continue_sft("default/sft", names, [0], 500)
    accuracy = read_json(RUNS / "default/sft-eval/0/summary.json")["accuracy"]
    print(f"SFT continued for {seconds:.0f} s ({steps} steps): {accuracy:.1%}")
    figures = {"held-out, T = 0.6": "eval_accuracy", "training batch, T = 1": "accuracy"}
    curves = {
        label: [[(row["step"], row[f]) for row in metrics(n) if f in row and row["step"] % 5 == 0] for n in names]
        for label, f in figures.items()
    }
    plot("default", "step", {"accuracy": curves})


def pools() -> None:
    rates = trained_arms(ALGORITHMS)
    steps, seconds = continue_sft("sft", [f"rdpo/{seed}" for seed in SEEDS], SEEDS, TEST_QUESTIONS)
    cold = [curve(f"rdpo/{seed}")[0][1] for seed in SEEDS]
    rows = [["SFT alone", "", interval(cold), "", ""]]
    rows += [[f"SFT continued, {steps} steps in {seconds:.0f} s", "", interval(scored("sft-eval")), "", ""]]
    for a in ALGORITHMS:
        needed = [n for seed in SEEDS if (n := episodes_needed(f"{a}/{seed}")) is not None]
        reached = f"{interval(needed, 1, 0)} ({len(needed)} of {len(SEEDS)} seeds)"
        gain = interval(minus(final(a), final("grpo"))) if a != "grpo" else ""
        rows.append([f"`{a}`", f"{rates[a]:g}", interval(final(a)), gain, reached])
    table(["Training", "Rate", "Accuracy, %", "Over `grpo`", f"Episodes to reach {TARGET:.0%}"], rows)
    print("rdpo over rdpo-mixed:", interval(minus(final("rdpo"), final("rdpo-mixed"))))
    curves = {a: [curve(f"{a}/{seed}") for seed in SEEDS] for a in ALGORITHMS}
    levels = {"SFT continued": fmean(scored("sft-eval"))}
    plot("pools", "training episodes", {"held-out accuracy": curves}, levels)


def sparsity() -> None:
    both, shares = ("rdpo-mixed", "rdpo"), (1.0, 0.2)
    rates = trained_arms(both)

    def arm(algorithm: str, share: float) -> str:
        return algorithm if share == 1 else f"{algorithm}-share-{share}"

    for share in shares[1:]:
        for a in both:
            flags = f"--eval-every 0 --algorithm {a} --lr {rates[a]} --planner-rubric-share {share}"
            run(seeded(arm(a, share), f"train_rdpo {RL} {flags}"))
    rows = []
    for share in shares:
        paths = [path for seed in SEEDS for path in (RUNS / arm("rdpo-mixed", share) / str(seed)).glob("episodes/*")]
        turns = [turn for path in paths for episode in read_episodes(path) for turn in episode.turns]
        for role in ("planner", "synthesizer"):
            own = [(t.rubric or 0, t.reward or 0, t.advantage or 0) for t in turns if t.role == role]
            rubric, reward, advantage = zip(*own, strict=True)
            signs = [f"{fmean(test(r) for r in rubric):.0%}" for test in ((0.0).__gt__, (0.0).__eq__, (0.0).__lt__)]
            spread = f"{fmean(reward):.2f} ± {(fmean(r * r for r in reward) - fmean(reward) ** 2) ** 0.5:.2f}"
            rows.append([f"{share:g}", role, " / ".join(signs), spread, f"{fmean(advantage):+.2f}"])
    table(["Share", "Role", "Rubric below / at / above 0", "Reward, mean ± σ", "Mean advantage in a mixed pool"], rows)
    results = [[final(arm(a, share)) for a in both] for share in shares]
    rows = [
        [f"{s:g}", interval(m), interval(r), interval(minus(r, m))] for s, (m, r) in zip(shares, results, strict=True)
    ]
    table(["Share", "`rdpo-mixed`", "`rdpo`", "Difference"], rows)
    curves = {a: [[(s, final(arm(a, s))[i]) for s in shares] for i in range(len(SEEDS))] for a in both}
    plot("sparsity", "share of Planner turns with a rubric score", {"held-out accuracy": curves})


def discount() -> None:
    both = ("gspo", "eapo")
    for a in both:
        run(seeded(a, f"train_rdpo {RL} --eval-every 0 --agent iterresearch --algorithm {a} --lr 1.5e-4"))
    starts = [metrics(f"gspo/{seed}")[0] for seed in SEEDS]
    results = {"SFT alone": [[row[figure] for row in starts] for figure in ("eval_accuracy", "eval_rounds")]}
    results |= {f"`{a}`": [final(a), final(a, "eval_rounds")] for a in both}
    results["Difference"] = [minus(e, g) for e, g in zip(results["`eapo`"], results["`gspo`"], strict=True)]
    table(["", "Accuracy, %", "Rounds"], [[name, interval(a), interval(r, 1, 2)] for name, (a, r) in results.items()])

    def curves(figure: str) -> dict[str, list[list[tuple[float, float]]]]:
        rows = {a: [metrics(f"{a}/{seed}") for seed in SEEDS] for a in both}
        return {
            a: [[(r["step"] * EPISODES_A_STEP, r[figure]) for r in m if figure in r] for m in rows[a]] for a in both
        }

    plot(
        "discount", "training episodes", {"held-out accuracy": curves("eval_accuracy"), "rounds": curves("eval_rounds")}
    )


def agents() -> None:
    """One model, taught all three agents on the same questions."""
    chains, limits, context = (2, 4, 6, 8), (2, 4, 8, 16), 384
    taught = RUNS / "worlds/taught"
    World(seed=2, min_hops=1, max_hops=8, train=400).write(taught)
    files = f"--data {taught}/train.jsonl --corpus {taught}/corpus.jsonl --prompts brief --results 3"
    run({f"teacher-{a}": f"rollout --model teacher --agent {a} {files}" for a in AGENTS})
    data = " ".join(f"{RUNS}/teacher-{a}" for a in AGENTS)
    run({"all-agents": f"train_sft --data {data} --optimizer muon --lr 1e-3 --batch-size 12 --steps 150"})
    for hops in chains:
        World(min_hops=hops, max_hops=hops, train=0, test=100).write(RUNS / f"worlds/{hops}")
    common = f"eval --model {RUNS}/all-agents/final --max-context {context}"
    where = {n: f"--data {RUNS}/worlds/{n}/test.jsonl --corpus {RUNS}/worlds/{n}/corpus.jsonl" for n in chains}
    cells = [(a, n, limit) for a in AGENTS for n in chains for limit in limits]
    run({f"grid/{a}-{n}-{r}": f"{common} --agent {a} {where[n]} --max-rounds {r}" for a, n, r in cells})
    grid = {cell: read_json(RUNS / "grid/{}-{}-{}/summary.json".format(*cell)) for cell in cells}
    rows = [
        [a, str(n), *(f"{grid[a, n, r]['accuracy']:.0%}" for r in limits), str(s["peak_context"])]
        + [f"{s['prompt_tokens'] + s['response_tokens']:,.0f}", str(s["endings"]["context_full"])]
        for a in AGENTS
        for n in chains
        for s in [grid[a, n, limits[-1]]]
    ]
    table(["Agent", "Hops", *(f"{r} rounds" for r in limits), "Peak context", "Tokens", "Context full"], rows)
    figures = {"accuracy": "accuracy", "peak context": "peak_context"}
    panels = {t: {a: [[(n, grid[a, n, limits[-1]][f]) for n in chains]] for a in AGENTS} for t, f in figures.items()}
    plot("agents", "hops", panels)


def transfer() -> None:
    """Half of ReAct's episodes are replaced. Both arms start from the copy drills, and have seen no agent."""
    world, count = RUNS / "worlds/transfer", 1000
    World(seed=3, min_hops=1, max_hops=3, train=count).write(world)
    run({"blank": "itersynth.make_tiny"})
    drills = f"--data {RUNS}/blank/drills.jsonl --lr 5e-3 --batch-size 32 --steps 500"
    files = f"--data {world}/train.jsonl --corpus {world}/corpus.jsonl --prompts brief --results 3"
    teachers = {f"transfer-{a}": f"rollout --model teacher --agent {a} {files}" for a in ("react", "iterresearch")}
    run({"drilled": f"train_sft --model {RUNS}/blank --optimizer muon {drills}"} | teachers)
    react, iterative = ([e for _, e in json_lines(RUNS / name / "episodes.jsonl")] for name in teachers)
    arms = {"ReAct's own": react, "half IterResearch's": react[: count // 2] + iterative[count // 2 :]}
    World(min_hops=1, max_hops=3, train=0).write(test := RUNS / "worlds/transfer-test")
    asked = f"--data {test}/test.jsonl --corpus {test}/corpus.jsonl --limit {TEST_QUESTIONS} --agent react"
    for i, episodes in enumerate(arms.values()):
        write_lines(data := RUNS / f"transfer-{i}.jsonl", episodes)
        flags = "--optimizer muon --lr 3e-3 --batch-size 12 --steps 250 --save-every 0"
        run(seeded(f"transfer-{i}", f"train_sft --model {RUNS}/drilled/final --data {data} {flags}"))
        run(seeded(f"transfer-{i}-eval", f"eval --model {RUNS}/transfer-{i}/SEED/final {asked}"))
    own, mixed = scored("transfer-0-eval"), scored("transfer-1-eval")
    results = dict(zip(arms, (own, mixed), strict=True))
    rows = [[name, interval(values)] for name, values in (results | {"Difference": minus(mixed, own)}).items()]
    table(["Episodes", "ReAct's accuracy, %"], rows)
    plot(
        "transfer", "", {"ReAct's accuracy": {name: [[(name, v)] for v in values] for name, values in results.items()}}
    )


def swap() -> None:
    trained_arms(["rdpo"])
    arms = {"neither": "", "Synthesizer": "--synthesizer-model tiny", "Planner": "--planner-model tiny"}
    arms["both"] = " ".join(arms.values())
    for name, flags in arms.items():
        run(seeded(f"swap-{name}", f"eval --model {RUNS}/rdpo/SEED/final --limit {TEST_QUESTIONS} {flags}"))
    results = {name: scored(f"swap-{name}") for name in arms}
    rows = [[n, interval(v), interval(minus(v, results["neither"])) * (n != "neither")] for n, v in results.items()]
    table(["Cold-start model as", "Accuracy, %", "Change"], rows)
    plot("swap", "cold-start model as", {"accuracy": {n: [[(n, v)] for v in values] for n, values in results.items()}})


if __name__ == "__main__":
    experiments = {f.__name__: f for f in (default, pools, sparsity, discount, agents, transfer, swap)}
    if not sys.argv[1:] or set(sys.argv[1:]) - experiments.keys():
        sys.exit(__doc__)
    for chosen in sys.argv[1:]:
        experiments[chosen]()
