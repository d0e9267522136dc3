"""Stage 2, reinforcement learning: RDPO, or any algorithm beside it in itersynth/advantages.py.

    torchrun train_rdpo.py                              (the tiny model, on a generated world)
    torchrun --nproc-per-node 8 train_rdpo.py --model runs/sft/final --data q.jsonl --corpus c.jsonl

Writes metrics.jsonl, episodes/, held-out/, checkpoints/, report.html and final/.
The same command resumes.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from itersynth.advantages import ALGORITHMS, Algorithm, assign_rewards, downsample, normalise
from itersynth.distributed import Ranks, attempt, even_part, free_memory
from itersynth.episode import Episode, Question, Turn
from itersynth.files.errors import Outage, UserError
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import seed_from
from itersynth.policy import LocalPolicy, Sampling
from itersynth.questions import hold_out, load_questions, without
from itersynth.report.write import is_stale, write_report
from itersynth.run import diagnosis
from itersynth.run.build import build_algorithm
from itersynth.run.first_release import read_anew
from itersynth.run.folder import has_pieces, lock_run_folder, questions_digest
from itersynth.run.groups import Groups
from itersynth.run.log import Log
from itersynth.run.metrics import rollout_metrics
from itersynth.run.question_files import read_questions
from itersynth.run.schedule import decay, is_due, item_at, warm_up
from itersynth.runner import Job, Runner, question_jobs
from itersynth.settings import EVAL_RESAMPLES, FIRST_FLAGS, Piece, Settings, TrainFlags, resolve

WARN_AT = (2, 10, 30, 100, 300, 1000)  # steps after which a run says if it is not learning


@dataclass(frozen=True, kw_only=True)
class RDPOFlags(TrainFlags, Settings):
    algorithm: Piece = flag("rdpo", "see docs/method.md", choices=ALGORITHMS, own=Algorithm)
    reward: Piece = flag(None, "reward(episode, turn), in place of the algorithm's", own=Callable)
    turn_judge: Piece = flag(None, "turn_judge(question, turn) gives r_rubric", own=Callable)
    steps: int = flag(100, "batches to roll out and learn from", low=1, may_change=True)
    batch_size: int = flag(16, "questions a step, over all ranks", low=1)
    group_size: int = flag(8, "G, episodes for each question", low=1)
    lr: float = flag(1e-6, "the learning rate at its peak")
    warmup_steps: int = flag(10, "steps over which the learning rate rises")
    decay_steps: int = flag(0, "steps over which it falls to a twentieth; 0 keeps it constant")
    alpha: float = flag(0.5, "α, the rubric's weight; 0.7 for rdpo-release")
    gamma: float = flag(0.995, "γ, EAPO's discount", high=1)
    kl: float = flag(0.0, "β, the weight of the KL penalty; above 0, a reference model is loaded")
    max_staleness: int = flag(0, "steps that a group may be carried over updates", may_change=True)
    turns_per_update: int = flag(0, "split a batch into optimiser steps of this size; 0 is one")
    downsample: bool = flag(False, "EAPO's adaptive downsampling, to a multiple of the ranks")
    # Top-k and top-p would make the sampler a different policy from the one that is trained.
    temperature: float = flag(1.0, "sampling temperature in training", low=1e-3)
    top_k: int = flag(0, "top-k in training; 0 is off")
    top_p: float = flag(1.0, "top-p in training; 1 is off", low=1e-6, high=1)
    eval_data: str = flag("", "held-out questions [a tenth of --data, or the world's own]")
    eval_limit: int = flag(500, "the most held-out questions to use; 0 is no evaluation")
    eval_every: int = flag(20, "steps between evaluations; 0 is first and last", may_change=True)
    eval_temperature: float = flag(
        0.6, "for the held-out questions, with eval.py's top-k and top-p"
    )
    cache: str = flag(
        "on", "store tool replies and verdicts", choices=("on", "off", "replay"), may_change=True
    )


class Training:
    """`step` is the method. `loop` repeats it, between evaluations and checkpoints."""

    def __init__(self, settings: RDPOFlags) -> None:
        self.settings = s = settings
        self.ranks = Ranks()
        self.questions, self.held_out = split_questions(settings)
        self.algorithm = build_algorithm(settings)

        # torch takes seconds to import, so it waits until the flags and questions have proved good.
        from itersynth.run.checkpoint import Checkpoints
        from itersynth.run.estimate import check_room
        from itersynth.trainer import Trainer

        check_room(s, self.ranks, s.kl, rolls_out=True)
        self.runner = Runner(s, self.ranks)
        self.parts = self.runner.parts  # the agent, prompts, tools and judge
        self.parts.check()
        self.trainer = Trainer(s, self.ranks, self.algorithm.loss, s.temperature, s.kl)
        self.checkpoints = Checkpoints(self.trainer, Path(s.out), s.keep_checkpoints)

        window = min(s.max_context, self.trainer.config.max_position_embeddings)
        self.policy = LocalPolicy(self.trainer.chat, window, self.runner.loop.in_foreground)
        self.kept: dict[LocalPolicy, Any] = {}
        play = partial(self.runner.play, self.policy, rubric=self.algorithm.rubric)
        self.groups = Groups(
            self.jobs, play, self.ranks, s.batch_size, s.max_staleness, s.in_flight
        )

    def step(self, step: int) -> None:
        s = self.settings
        algorithm = self.algorithm

        # 1. Roll out: G episodes for each of the step's questions.
        # 2. Judge: each turn gets r_rubric as soon as it ends, and each answer gets r_acc.
        with self.log.timing("rollout"):
            episodes, pace = self.roll_out(step)

        # 3. Reward: for RDPO,  r_{i,t} = r_acc,i + α · r_rubric,i,t        (rewards.py)
        assign_rewards(episodes, algorithm.reward, s.alpha, s.gamma)

        # 4. Normalise: for RDPO,  A_{i,t} = (r_{i,t} − μ_role) / (σ_role + 1e-6)   (advantages.py)
        normalise(episodes, algorithm)
        signal = diagnosis.check_signal(episodes, algorithm, self.runner.judge_error)

        # 5. Update: every turn is a sample, and the loss is on its response.        (losses.py)
        lr = s.lr * warm_up(step, s.warmup_steps) * decay(step, s.decay_steps)
        with self.log.timing("update"), self.runner.loop.in_background():
            learned = self.update(episodes, lr, random.Random(seed_from(s.seed, step)))
        diagnosis.check_gap(learned["sampler_gap"], pace["lag_mean"], self.trainer.dtype.itemsize)

        self.log.store(episodes, "episodes", step)
        row = learned | signal | pace | rollout_metrics(episodes)
        self.log.write(step, row | self.parts.take_cost())

    def jobs(self, group: int) -> list[Job]:
        """The episodes of the run's n-th group. Each has its own seed, whichever rank plays it."""
        s = self.settings
        question = self.questions[item_at(group, len(self.questions), s.seed)]
        batch, n = divmod(group, s.batch_size)
        return [Job(question, i, seed_from(s.seed, batch + 1, n, i)) for i in range(s.group_size)]

    def roll_out(self, step: int) -> tuple[list[Episode], dict[str, float]]:
        """Each rank plays its share. All get every episode, so that every pool is complete."""
        with self.sampling(self.policy, self.settings.sampling):
            start = time.perf_counter()
            taking = self.groups.take(step, self.settings.steps)
            episodes, lags = self.runner.loop.run_until_complete(taking)
            idle = time.perf_counter() - start - self.policy.busy
        diagnosis.check_for_outage(episodes)

        pace = {"lag_mean": fmean(lags), "lag_max": max(lags)}
        for rank, seconds in enumerate(self.ranks.gather(idle)):
            pace[f"seconds_idle_{rank}"] = round(seconds, 3)
        return episodes, pace

    @contextmanager
    def sampling(self, policy: LocalPolicy, sampling: Sampling) -> Iterator[None]:
        """Lend the policy a sampler with the present weights."""
        sampler = self.kept.get(policy)
        if sampler:
            sampler.restart(self.trainer.weights(self.trainer.dtype))
        else:
            sampler = self.parts.sampler(self.trainer.snapshot(), policy, sampling, "model")
        # Where the update has room beside it, it stays, so that its graphs are captured only once.
        if policy is self.policy and sampler.size < self.trainer.spare_memory:
            self.kept[policy] = sampler

        policy.use(sampler)
        del sampler  # so that its memory is free once the policy lets go
        yield
        policy.use(None)
        if self.trainer.device.type == "cuda":
            free_memory()

    def update(self, episodes: list[Episode], lr: float, rng: random.Random) -> dict[str, float]:
        from itersynth.packing import Sample

        kept = [trainable_turns(episode) for episode in rng.sample(episodes, len(episodes))]
        if self.settings.downsample:
            kept = downsample(kept, self.ranks.size, rng)

        samples = [
            Sample(turn.prompt_ids, turn.response_ids, float(turn.advantage or 0), turn.logprobs)
            for turns in kept
            for turn in turns
        ]

        # One optimiser step for the whole batch, unless --turns-per-update splits it evenly.
        size = self.settings.turns_per_update
        count = max(1, round(len(samples) / size)) if size else 1
        parts = [even_part(samples, i, count) for i in range(count)]
        return self.trainer.update(parts, lr) | {"lr": lr, "turns": len(samples)}

    def evaluate(self, step: int) -> None:
        """The same questions each time, with eval.py's seeds and sampling."""
        s = self.settings
        if not self.held_out or step > s.steps or not is_due(step, s.eval_every, s.steps):
            return
        if self.ranks.on_rank_zero(self.log.has, step, "eval_accuracy"):  # before a resume
            return

        jobs = question_jobs(self.held_out, 1, s.seed)
        sampling = Sampling(s.eval_temperature, Settings.top_k, Settings.top_p)
        limits = self.parts.limits._replace(resample_malformed=EVAL_RESAMPLES)
        policy = LocalPolicy(self.policy.chat, self.policy.window, self.policy.may_run)
        play = partial(self.runner.run, policy, self.ranks.my_slice(jobs), limits=limits)
        with self.log.timing("eval"), self.sampling(policy, sampling):
            # Carried groups go on while we wait, since another rank may need a search of theirs.
            everyones = asyncio.to_thread(self.ranks.agree, attempt(play))
            episodes = sum(self.runner.loop.run_until_complete(everyones), [])
        diagnosis.check_for_outage(episodes)

        self.log.store(episodes, "held-out", step)
        row = rollout_metrics(episodes) | self.parts.take_cost()
        self.log.amend(step, {f"eval_{name}": value for name, value in row.items()})
        self.ranks.print(f"Step {step}: held-out accuracy {row['accuracy']:.1%}")

    def report(self) -> None:
        questions = self.questions + self.held_out
        self.ranks.on_rank_zero(write_report, self.log.out, questions, self.algorithm)

    def loop(self) -> None:
        s = self.settings
        done = self.checkpoints.resume(s.steps)
        self.log = Log(Path(s.out), self.ranks, done)
        self.groups.owed = self.checkpoints.owed
        self.ranks.print(diagnosis.describe_signal(self.algorithm, s, self.questions))

        try:
            self.evaluate(done)
            for step in self.log.steps(s.steps, show="accuracy"):
                self.step(step)
                done = step
                self.checkpoints.owed = self.groups.owed
                if step in WARN_AT and step < s.steps:
                    self.ranks.on_rank_zero(diagnosis.warn, self.log)

                # Save first, so that a crash in the evaluation costs no training.
                saved = self.checkpoints.save_if_due(step, s.save_every, s.steps)
                self.evaluate(step)
                if saved and step < s.steps and self.ranks.on_rank_zero(is_stale, self.log.out):
                    self.report()
        except Outage as error:
            if done:
                self.checkpoints.save(done)
            raise UserError(f"{error}. Run the same command to resume at step {done + 1}") from None
        finally:
            self.runner.loop.cancel_all()


def split_questions(settings: RDPOFlags) -> tuple[list[Question], list[Question]]:
    """The training questions, and a fixed held-out set that shares none with them."""
    if settings.eval_data and not settings.data:
        raise UserError("--eval-data needs --data, or the model would train in the generated world")
    train = load_questions(settings, "train")
    if settings.eval_data:
        held_out = read_questions(Path(settings.eval_data))
    elif settings.data:
        held_out = hold_out(train, 0.1, settings.eval_limit)
    else:
        held_out = load_questions(replace(settings, limit=0, shuffle=False), "test")

    train = without(train, held_out)
    if not train:
        raise UserError("every question is held out; see --eval-data and --eval-limit")
    return train, held_out[: settings.eval_limit]


def trainable_turns(episode: Episode) -> list[Turn]:
    """Those that were judged, and that the model in training wrote."""
    return [turn for turn in episode.turns if turn.reward is not None and turn.response_ids]


def run(given: dict[str, Any]) -> Path:
    settings = resolve(RDPOFlags, given, "train_rdpo")
    Ranks().print(diagnosis.describe_calls(settings, build_algorithm(settings)))
    if settings.dry_run:
        from itersynth.run.estimate import check_room

        check_room(settings, Ranks(), settings.kl, rolls_out=True)
        return Path(settings.out)

    training = Training(settings)
    ranks = training.ranks
    fingerprints = training.parts.fingerprints | {
        "data": questions_digest(training.questions, has_pieces(settings)),
        "eval_data": questions_digest(training.held_out, has_pieces(settings)),
    }

    with lock_run_folder(settings, ranks, fingerprints, partial(read_anew, settings)) as out:
        training.loop()
        final = training.checkpoints.export()
        training.report()
        ranks.on_rank_zero(diagnosis.conclude, training.log, settings.steps)
        ranks.print(f"Wrote {final} and {out / 'report.html'}")
    return out


def main() -> None:
    run(parse_flags(RDPOFlags, __doc__, FIRST_FLAGS))


if __name__ == "__main__":
    run_script(main)
