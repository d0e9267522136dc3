"""Everything around the model: search, tool latency, long episodes, concurrency, parsing and start-up.

python -m benchmarks.system [search] [latency] [rounds] [concurrency] [parsing] [help]
"""

import asyncio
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
from itersynth.episode import Action, Question
from itersynth.questions import load_questions
from itersynth.runner import Job, Runner
from itersynth.search import Index, build_index
from itersynth.settings import Settings, resolve
from itersynth.storage import write_lines
from tests.helpers import ROOT, Scripted, Server, call, chat_reply, never_done, parse_all


def _passages(count: int) -> Iterator[dict[str, str]]:
    """80 words each, from half a million with Zipf's frequencies, as in English."""
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, 500_001)
    words, cumulative = np.array([f"w{i:x}" for i in range(len(weights))], object), weights.cumsum() / weights.sum()
    for _ in range(count):
        text = words[cumulative.searchsorted(rng.random(80))]
        yield {"title": " ".join(text[:2]), "text": " ".join(text[2:])}


def search(scratch: Path) -> None:
    for count in (100_000, 1_000_000):
        write_lines(corpus := scratch / f"{count}.jsonl", _passages(count))
        # In a plain process, since ours holds torch, which indexing does not need.
        build = f"from itersynth.search import *; build_index(Path({str(corpus)!r}), Path({str(scratch)!r}))"
        build += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        start = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", build], cwd=ROOT, stderr=subprocess.DEVNULL))
        seconds, index = time.perf_counter() - start, Index(build_index(corpus, scratch))
        queries = [" ".join(passage["text"].split()[:8]) for passage in _passages(300)]
        times = [1000 * clock(partial(index.search, query, 5)) for query in queries]
        print(
            f"{count:,} passages: indexed in {seconds:.0f} s and {peak / 1024:.0f} MiB; a search of 8 words takes "
            f"{median(times):.1f} ms at the median, {quantiles(times, n=20)[-1]:.1f} ms at the 95th percentile"
        )


def latency(scratch: Path) -> None:
    settings = resolve(Settings, {"limit": 1200, "in_flight": 512}, "benchmark")
    jobs = [Job(question, 0, i) for i, question in enumerate(load_questions(settings, "train"))]

    def rate(delay: float) -> float:
        runner = Runner(settings, Ranks())
        policy, at_once = runner.open("model"), runner.tools.call

        async def delayed(action: Action) -> str:
            await asyncio.sleep(delay)
            return await at_once(action)

        runner.tools.call = delayed  # type: ignore[method-assign]
        runner.run(policy, jobs[:8])
        return len(jobs) / clock(lambda: runner.run(policy, jobs))

    without, slow = rate(0), rate(0.2)
    print(f"{without:.0f} episodes/s; with 200 ms tools and 512 in flight, {slow:.0f} ({slow / without - 1:+.1%})")


def rounds(scratch: Path) -> None:
    for agent in ("itersynth", "iterresearch", "react"):
        ends: list[float] = []

        def on_turn(turn: Any, ends: list[float] = ends) -> None:
            ends += [time.perf_counter()] * (turn.role != "synthesizer")

        runner = Runner(Settings(agent=agent, max_rounds=2048), Ranks())
        (episode,) = runner.run(Scripted(never_done), [Job(Question("q", "Who?"), 0, 0)], on_turn=on_turn)
        each, sizes = 1e6 * np.diff(ends), [turn.prompt_tokens for turn in episode.turns]
        print(
            f"{agent}: {episode.end} after {episode.rounds} rounds; first and last 50: {median(each[:50]):.0f} and "
            f"{median(each[-50:]):.0f} µs a round, prompts of {max(sizes[:50])} and {max(sizes[-50:])} tokens"
        )


def concurrency(scratch: Path) -> None:
    def slow(request: Any) -> Any:
        time.sleep(1)
        text = request.json["messages"][-1]["content"]
        if "You are the Synthesizer" in text:
            return chat_reply("<summary>found</summary>")
        return chat_reply("<answer>x</answer>" if "Summary: found" in text else call(query="rival"))

    server = Server(slow)
    command = f"eval.py --model {server.url} --limit 256 --concurrency 64 --out {scratch / 'concurrency'}".split()
    seconds = clock(lambda: subprocess.run([sys.executable, *command], cwd=ROOT, check=True, capture_output=True))
    print(f"256 episodes of 3 turns, 1 s each, 64 at once: the whole command takes {seconds:.1f} s; the ideal is 12")
    server.close()


def parsing(scratch: Path) -> None:
    units = ("<think>", "<tool_call>", "<answer>", "<report>", "<summary>", "correct: ", " ", "\n")
    for size in (10**5, 10**6, 10**7):
        worst = max(clock(partial(parse_all, f"x{unit * (size // len(unit))}x"), 3) for unit in units)
        print(f"every parser on {size:,} characters of unclosed tags: {1000 * worst:.0f} ms at worst")


def start_up(scratch: Path) -> None:
    for name in ("rollout", "eval", "train_sft", "train_rdpo"):
        run = partial(subprocess.run, [sys.executable, f"{name}.py", "--help"], cwd=ROOT, capture_output=True)
        print(f"{name}.py --help: {clock(run, 3):.2f} s")


if __name__ == "__main__":
    parts = {f.__name__: f for f in (search, latency, rounds, concurrency, parsing)} | {"help": start_up}
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or parts:
            parts[part](Path(folder))
