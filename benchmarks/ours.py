"""Our side of each comparison. Every function warms up, and then returns seconds."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.workload import Row, clock, warm_up_rows
from itersynth.advantages import pooled_advantages
from itersynth.chat import Chat
from itersynth.distributed import Ranks, compute_dtype, local_device
from itersynth.model import Model
from itersynth.packing import Sample
from itersynth.policy import PolicyOrTeacher, Sampling
from itersynth.questions import load_questions
from itersynth.runner import Job, Runner
from itersynth.sampler import Request, Sampler
from itersynth.settings import Settings, TrainFlags, resolve
from itersynth.trainer import Trainer
from itersynth.weights import load_model


def _generate(model: Model, *waves: list[Row]) -> list[Request]:
    """With a new sampler each time, as in training: its cache and, on a GPU, its graphs are part of
    the cost.
    """
    sampler = Sampler(model, Sampling(), (), 8192, Settings.kv_cache_gb)
    for wave in waves:
        requests = [Request(row.prompt, len(row.response), seed) for seed, row in enumerate(wave)]
        sampler.generate(requests)
        assert [len(r.response) for r in requests] == [len(row.response) for row in wave]
    return requests


def _timed(function: Callable[[list[Row]], object], work: list[Row]) -> float:
    function(warm_up_rows(work))
    return clock(lambda: function(work))


def sampler(folder: Path, work: list[Row], dtype: str) -> float:
    return in_waves(folder, [work], dtype)


def in_waves(folder: Path, waves: list[list[Row]], dtype: str) -> float:
    model = load_model(folder, Chat(folder).vocabulary, compute_dtype(dtype), local_device())
    _generate(model, warm_up_rows(waves[0]))
    return clock(lambda: _generate(model, *waves))


def update(folder: Path, work: list[Row], dtype: str) -> float:
    trainer = Trainer(TrainFlags(model=str(folder), dtype=dtype), Ranks(), "grpo")

    def learn(rows: list[Row]) -> None:
        trainer.update(
            [[Sample(*row, (-1) ** i, [-10.0] * len(row.response)) for i, row in enumerate(rows)]],
            1e-6,
        )

    return _timed(learn, work)


def step(folder: Path, work: list[Row], dtype: str, lora_rank: int = 0) -> float:
    settings = TrainFlags(model=str(folder), dtype=dtype, lora_rank=lora_rank)
    trainer = Trainer(settings, Ranks(), "grpo")

    def learn(rows: list[Row]) -> None:
        requests = _generate(trainer.snapshot(), rows)
        advantages = pooled_advantages(
            [i % 2 for i in range(len(rows))], [tuple(row.prompt) for row in rows]
        )
        assert all(advantages)
        samples = [
            Sample(r.prompt, r.response, a, r.logprobs)
            for r, a in zip(requests, advantages, strict=True)
        ]
        trainer.update([samples], 1e-6)

    return _timed(learn, work)


def episodes(
    policy: Callable[[Runner], PolicyOrTeacher] = lambda runner: runner.open("model"),
) -> tuple[float, int]:
    """Seconds and response tokens for 32 questions × 8 real episodes of the tiny model."""
    settings = resolve(
        Settings, {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "limit": 33}, "benchmark"
    )
    runner = Runner(settings, Ranks())
    jobs = [
        Job(q, i, 8 * n + i)
        for n, q in enumerate(load_questions(settings, "train"))
        for i in range(8)
    ]
    player = policy(runner)
    played = []
    runner.run(player, jobs[:8])
    seconds = clock(lambda: played.extend(runner.run(player, jobs[8:])))
    return seconds, sum(turn.response_tokens for episode in played for turn in episode.turns)
