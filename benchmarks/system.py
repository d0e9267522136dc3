"""Everything around the model: search, the rule rubric, SFT's start, latency, long episodes,
parsing and start-up.

python -m benchmarks.system [search] [notes] [rubric] [sft] [latency] [rounds] [concurrency]
[parsing] [help]
"""

import asyncio
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import numpy as np

from benchmarks.workload import clock
from itersynth.distributed import Ranks
from itersynth.episode import Action, Episode, Hop, Message, Question, Turn
from itersynth.files.storage import write_lines
from itersynth.judge import RuleJudge
from itersynth.questions import load_questions
from itersynth.run.episodes import to_record
from itersynth.runner import Job, Runner
from itersynth.services.search import Index, build_index
from itersynth.settings import Settings, resolve
from tests.helpers import ROOT, Scripted, Server, call, chat_reply, never_done, parse_all, world


def _passages(count: int, seed: int = 0) -> Iterator[dict[str, str]]:
    """80 words each, from half a million with Zipf's frequencies, as in English."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, 500_001)
    words = np.array([f"w{i:x}" for i in range(len(weights))], object)
    cumulative = weights.cumsum() / weights.sum()
    for _ in range(count):
        text = words[cumulative.searchsorted(rng.random(80))]
        yield {"title": " ".join(text[:2]), "text": " ".join(text[2:])}


def search(scratch: Path) -> None:
    for count in (100_000, 1_000_000):
        write_lines(corpus := scratch / f"{count}.jsonl", _passages(count))
        seconds, peak = _measure(
            f"from itersynth.services.search import *; build_index({corpus!r}, {scratch!r})"
        )
        print(f"{count:,} passages: indexed in {seconds:.0f} s and {peak:.0f} MiB")
        for length in (8, 30):
            index = Index(build_index(corpus, scratch))  # a new one, which remembers no term
            queries = [
                " ".join(passage["text"].split()[:length]) for passage in _passages(1000, seed=1)
            ]
            times = [1000 * clock(partial(index.search, query, 5)) for query in queries]
            slow = quantiles(times, n=20)[-1]
            print(
                f"  1,000 queries of {length} words: median {median(times):.1f} "
                f"ms, 95th percentile {slow:.1f} ms"
            )
        if count == 100_000:
            print(
                f"  {sum(_is_bm25(index, query) for query in queries)} of those "
                f"give the top five of SQLite's bm25()"
            )


def notes(scratch: Path) -> None:
    for count in (10_000, 100_000):
        folder = scratch / f"notes-{count}"
        passages = _passages(5 * count)
        for i in range(count):
            path = folder / f"{i % 100}/{i}.md"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n\n".join(next(passages)["text"] for _ in range(5)))

        code = f"from itersynth.services.search import *; build_index({folder!r}, {scratch!r})"
        seconds, peak = _measure(code)
        print(
            f"{count:,} notes of 390 words: indexed in {seconds:.1f} s and {peak:.0f} MiB; "
            f"found unchanged in {_measure(code)[0]:.1f} s"
        )


def _is_bm25(index: Index, query: str) -> bool:
    best = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY bm25(terms, 2, 1), rowid LIMIT 5"
    rows = index.db.execute(best, (" OR ".join(set(query.split())),)).fetchall()
    texts = [
        index.db.execute("SELECT text FROM passages WHERE rowid = ?", row).fetchone()[0]
        for row in rows
    ]
    return texts == [hit.text for hit in index.search(query, 5)]


def _measure(code: str) -> tuple[float, float]:
    """Seconds and peak MiB, in a plain process: ours holds torch, which the code may not need."""
    code = (
        f"from pathlib import *; {code}; "
        f"print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.DEVNULL
    )
    return time.perf_counter() - start, int(output.split()[-1]) / 1024


def long_episodes(count: int, rounds: int) -> Iterator[Episode]:
    """Each search gets five hits of 850 characters.

    Two of the three gold hops are found, in the first rounds.
    """
    rng = random.Random(0)
    words = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(20_000)
    ]
    words += [word.title() for word in words[:2000]] + ["1969", "café", "–", "end."] * 100
    hops = tuple(Hop(f"hop {i}", f"Answer {i}", f"Page {i}") for i in range(3))
    for number in range(count):
        turns = []
        summary = ""
        for i in range(rounds):
            hits = [
                f"- Page {i}: Answer {i % 2} {' '.join(rng.choices(words, k=140))}"
                for _ in range(5)
            ]
            state = f"Question: Who?\nSummary: {summary}\n"
            results = "\n".join(hits)
            thinking = f"<think>\n{' '.join(rng.choices(words, k=150))}\n</think>\n\n"
            plan = thinking + call(query=f"q{i}")
            action = Action("search", {"query": [f"q{i}"]})
            turns.append(
                Turn("planner", [Message("user", state)], plan, action=action, observation=results)
            )
            prompt = [Message("user", f"{state}Action: {plan}\n<results>\n{results}\n</results>\n")]
            summary = f"Answer 0, Answer 1. {hits[0][2:]}"
            turns.append(
                Turn(
                    "synthesizer",
                    prompt,
                    f"{thinking}<summary>{summary}</summary>",
                    summary=summary,
                )
            )
        yield Episode(
            Question(str(number), "Who?", ("Answer 2",), hops),
            turns=turns,
            correct=True,
            end="answered",
        )


def rubric(scratch: Path) -> None:
    async def score(episodes: list[Episode]) -> None:
        judge = RuleJudge()
        for index in range(len(episodes[0].turns)):  # round by round, as in a rollout
            for episode in episodes:
                await judge.rubric(episode, index)

    for rounds in (5, 15, 30, 300):
        work = score(list(long_episodes(128, rounds)))
        print(
            f"the rule rubric on 128 episodes of {rounds} rounds: "
            f"{clock(partial(asyncio.run, work)):.1f} s"
        )


def sft(scratch: Path) -> None:
    for count in (1000, 10_000):
        write_lines(
            data := scratch / "episodes.jsonl",
            (to_record(episode) for episode in long_episodes(count, 10)),
        )
        # With the tiny model, on the turns that fit its window.
        flags = (
            f"- --data {data} --cache-dir {scratch} --out {scratch}/sft-{count} "
            f"--batch-size 1 --max-context 2048"
        )
        for steps, what in [(1, "a first step"), (2, "a resumed step")]:
            argv = [*flags.split(), "--steps", str(steps)]
            seconds, peak = _measure(f"import sys, train_sft; sys.argv = {argv}; train_sft.main()")
            size = data.stat().st_size / 1e9
            print(
                f"{count:,} episodes, {size:.1f} GB: {what} and its export "
                f"in {seconds:.0f} s and {peak:.0f} MiB"
            )


def latency(scratch: Path) -> None:
    settings = resolve(Settings, {"limit": 1200, "in_flight": 512}, "benchmark")
    jobs = [Job(question, 0, i) for i, question in enumerate(load_questions(settings, "train"))]

    def rate(delay: float) -> float:
        runner = Runner(settings, Ranks())
        policy = runner.open("model")
        at_once = runner.tools.call

        async def delayed(action: Action) -> str:
            await asyncio.sleep(delay)
            return await at_once(action)

        runner.tools.call = delayed  # type: ignore[method-assign]
        runner.run(policy, jobs[:8])
        return len(jobs) / clock(lambda: runner.run(policy, jobs))

    without = rate(0)
    slow = rate(0.2)
    print(
        f"{without:.0f} episodes/s; with 200 ms tools and 512 in flight, "
        f"{slow:.0f} ({slow / without - 1:+.1%})"
    )


def rounds(scratch: Path) -> None:
    for agent in ("itersynth", "iterresearch", "react"):
        ends: list[float] = []

        def on_turn(turn: Any, ends: list[float] = ends) -> None:
            ends += [time.perf_counter()] * (turn.role != "synthesizer")

        runner = Runner(Settings(agent=agent, max_rounds=2048), Ranks())
        runner.on_turn = on_turn
        (episode,) = runner.run(Scripted(never_done), [Job(Question("q", "Who?"), 0, 0)])
        each = 1e6 * np.diff(ends)
        sizes = [turn.prompt_tokens for turn in episode.turns]
        print(
            f"{agent}: {episode.end} after {episode.rounds} rounds; first "
            f"and last 50: {median(each[:50]):.0f} and "
            f"{median(each[-50:]):.0f} µs a round, prompts of {max(sizes[:50])} "
            f"and {max(sizes[-50:])} tokens"
        )


def concurrency(scratch: Path) -> None:
    def slow(request: Any) -> Any:
        time.sleep(1)
        text = request.json["messages"][-1]["content"]
        if "You are the Synthesizer" in text:
            return chat_reply("<summary>found</summary>")
        return chat_reply("<answer>x</answer>" if "Summary: found" in text else call(query="rival"))

    server = Server(slow)
    command = (
        f"eval.py --model {server.url} --limit 256 --concurrency 64 --out {scratch / 'concurrency'}"
    ).split()
    command += world()
    seconds = clock(
        lambda: subprocess.run(
            [sys.executable, *command], cwd=ROOT, check=True, capture_output=True
        )
    )
    print(
        f"256 episodes of 3 turns, 1 s each, 64 at once: the whole command "
        f"takes {seconds:.1f} s; the ideal is 12"
    )
    server.close()


def parsing(scratch: Path) -> None:
    units = ("<think>", "<tool_call>", "<answer>", "<report>", "<summary>", "correct: ", " ", "\n")
    for size in (10**5, 10**6, 10**7):
        worst = max(
            clock(partial(parse_all, f"x{unit * (size // len(unit))}x"), 3) for unit in units
        )
        print(
            f"every parser on {size:,} characters of unclosed tags: {1000 * worst:.0f} ms at worst"
        )


def start_up(scratch: Path) -> None:
    for name in ("rollout", "eval", "train_sft", "train_rdpo"):
        run = partial(
            subprocess.run, [sys.executable, f"{name}.py", "--help"], cwd=ROOT, capture_output=True
        )
        print(f"{name}.py --help: {clock(run, 3):.2f} s")


if __name__ == "__main__":
    parts = {
        f.__name__: f for f in (search, notes, rubric, sft, latency, rounds, concurrency, parsing)
    } | {"help": start_up}
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or parts:
            parts[part](Path(folder))
