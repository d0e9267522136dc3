"""Ours beside transformers, TRL and llama.cpp, in one run, on the same weights and tokens.

    python benchmarks/run.py --json

It needs pip install ".[benchmark]", and ".[llama]" for that peer. Keep the machine otherwise idle.

Each measurement has a process of its own. A ratio compares with the peer's fastest setting.
"""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from itersynth.files.flags import flag, parse_flags, run_script

PARTS = ("sampler", "update", "step", "unshared", "lora", "moe", "llama", "episodes")


@dataclass(frozen=True, kw_only=True)
class BenchmarkFlags:
    model: str = flag(
        "", "a checkpoint, or a Qwen3 shape: 0.6B, 1.7B, 8B [SmolLM2-135M; on a GPU, 1.7B]"
    )
    only: tuple[str, ...] = flag(PARTS, "the parts to run", choices=PARTS)
    peers: bool = flag(True, "measure the peers too")
    seed: int = flag(0, "decides the tokens and the responses' lengths")
    json: bool = flag(False, "end with a line of JSON")


def _llama(*arguments: Any) -> float:
    from benchmarks import llama

    return llama.sampler(*arguments)


def compare(settings: BenchmarkFlags, scratch: Path) -> dict[str, Any]:
    import torch

    from benchmarks import ours, peers, workload
    from benchmarks.workload import SHAPES, alone, floors, measure_machine, random_qwen3, rows
    from itersynth.files.card import locate
    from itersynth.files.config import read_config

    gpu = torch.cuda.is_available()
    name = settings.model or ("1.7B" if gpu else "HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = alone(random_qwen3, name, scratch)[0] if name in SHAPES else locate(name)
    machine = alone(measure_machine)[0]
    dtype = machine.dtype
    print(
        f"{name}, torch {torch.__version__}: "
        f"{machine.bandwidth / 1e9:,.0f} GB/s, {machine.matmul / 1e9:,.0f} GFLOP/s in {dtype}"
    )

    results: dict[str, Any] = {"model": name, "machine": machine._asdict(), "rows": []}
    best: dict[str, tuple[Any, ...]] = {
        "sampler": ("one batch",),
        "update": (dtype, 8 if gpu else 2),
    }

    def variants(kind: str) -> list[tuple[Any, ...]]:
        """The peer's settings. bfloat16 weights are faster than our float32 ones, but lose small
        updates.
        """
        if kind == "sampler":
            return [
                ("one batch",),
                ("sorted batches",),
                ("sorted batches, eager",),
                ("continuous batching",),
            ]
        if kind == "update":  # the weights' dtype, and rows in a micro-batch
            return [(dtype, n) for n in ((8, 16) if gpu else (1, 4))]
        # TRL gets the micro-batch and the way of sampling that served transformers best.
        paged = best["sampler"] == ("continuous batching",)
        return list(
            dict.fromkeys([("float32", best["update"][1], False), (*best["update"], paged)])
        )

    def measure(
        part: str,
        who: str,
        floor: float,
        function: Callable[..., float],
        *arguments: Any,
        on: Path = folder,
    ) -> float:
        seconds, peak = alone(function, on, *arguments)
        print(
            f"{part:17} {who:38} {seconds:7.2f} s  {floor / seconds:4.0%} "
            f"of the limit  {peak:5.1f} GiB",
            flush=True,
        )
        results["rows"].append(
            {"part": part, "who": who, "seconds": seconds, "floor": floor, "peak_gib": peak}
        )
        return float(seconds)

    parts = [(part, part, rows(4, 8, settings.seed)) for part in PARTS[:3] if part in settings.only]
    if "unshared" in settings.only:
        parts += [
            (f"unshared_{kind}", kind, rows(8, 1, settings.seed)) for kind in ("sampler", "update")
        ]
    for part, kind, work in parts:
        floor = floors(read_config(folder), [work], machine)[kind]
        peer = "trl" if kind == "step" else "transformers"
        mine = measure(part, "ours", floor, getattr(ours, kind), work, dtype)
        if settings.peers:
            theirs = {
                way: measure(
                    part,
                    f"{peer}: {', '.join(map(str, way))}",
                    floor,
                    getattr(peers, kind),
                    work,
                    dtype,
                    *way,
                )
                for way in variants(kind)
            }
            best[part] = min(theirs, key=theirs.__getitem__)
            results[f"{part}_vs_{peer}"] = theirs[best[part]] / mine

    if "lora" in settings.only:
        work = rows(4, 8, settings.seed)
        floor = floors(read_config(folder), [work], machine)["lora_step"]
        mine = measure("lora_step", "ours", floor, ours.step, work, dtype, 8)
        if settings.peers:
            way = (*best["update"], best["sampler"] == ("continuous batching",))
            seconds = measure(
                "lora_step", f"trl, peft: {way}", floor, peers.step, work, dtype, *way, 8
            )
            results["lora_step_vs_trl"] = seconds / mine

    if "moe" in settings.only:
        moe = alone(random_qwen3, "moe", scratch / "moe")[0]
        for part, work in [
            ("moe", rows(4, 8, settings.seed)),
            ("unshared_moe", rows(8, 1, settings.seed)),
        ]:
            floor = floors(read_config(moe), [work], machine)["sampler"]
            mine = measure(part, "ours", floor, ours.sampler, work, dtype, on=moe)
            times = [
                measure(
                    part, f"transformers: {how}", floor, peers.sampler, work, dtype, how, on=moe
                )
                for how in ("one batch", "one batch, looping experts") * settings.peers
            ]
            if times:
                results[f"{part}_vs_transformers"] = min(times) / mine

    if "llama" in settings.only and not gpu:
        ways = [("flash", "own caches"), ("flash", "one cache"), ("plain", "own caches")]
        if not (settings.peers and importlib.util.find_spec("llama_cpp")):
            print('llama.cpp is left out. It needs pip install ".[llama]"')
            ways = []
        for part, waves in {
            "one_prompt": [workload.even_rows(1, settings.seed)],
            "sixteen_prompts": [workload.even_rows(16, settings.seed)],
            "shared_prompts": [rows(4, 8, settings.seed)],
            "real_turns": workload.turns(4, settings.seed),
        }.items():
            floor = floors(read_config(folder), waves, machine)["sampler"]
            mine = measure(part, "ours", floor, ours.in_waves, waves, dtype)
            times = [
                measure(part, f"llama.cpp: {', '.join(way)}", floor, _llama, waves, dtype, *way)
                for way in ways
            ]
            if times:
                results[f"{part}_vs_llama"] = min(times) / mine

    if "episodes" in settings.only:
        rates = []
        others = [
            (f"transformers: {n} a batch", peers.episodes, n) for n in (64, 256) if settings.peers
        ]
        for who, *call in [("ours", ours.episodes), *others]:
            (seconds, tokens), peak = alone(*call)  # type: ignore[arg-type]
            print(
                f"{'episodes':17} {who:38} {seconds:7.2f} s  {tokens / seconds:7,.0f} "
                f"tokens/s  {peak:5.1f} GiB"
            )
            rates.append(tokens / seconds)
        if settings.peers:
            results["episodes_vs_transformers"] = rates[0] / max(rates[1:])
    return results


def main() -> None:
    settings = BenchmarkFlags(**parse_flags(BenchmarkFlags, __doc__))
    with tempfile.TemporaryDirectory() as scratch:
        results = compare(settings, Path(scratch))
    print("\n".join(f"{name}: {ratio:.2f}×" for name, ratio in results.items() if "_vs_" in name))
    if settings.json:
        print(json.dumps(results))


if __name__ == "__main__":
    run_script(main)
