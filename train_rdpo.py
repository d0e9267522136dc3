"""Stage 2, reinforcement learning: RDPO, or any algorithm beside it in itersynth/advantages.py.

    torchrun train_rdpo.py                                      (the tiny model, on a generated world)
    torchrun --nproc-per-node 8 train_rdpo.py --model runs/sft/final --data train.jsonl --corpus corpus.jsonl

Writes metrics.jsonl, episodes/, held-out/, checkpoints/, report.html and final/. The same command resumes.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itersynth.advantages import ALGORITHMS, assign_advantages, downsample
from itersynth.diagnosis import check_verdicts, count_unjudged, describe_signal, learning_warnings
from itersynth.distributed import Ranks, free_memory
from itersynth.episode import Episode, Question, Turn
from itersynth.errors import Outage, UserError
from itersynth.flags import flag, parse_flags, run_script
from itersynth.metrics import Log, rollout_metrics
from itersynth.questions import hold_out, load_questions, read_questions, without
from itersynth.report import write_report
from itersynth.rewards import thin_planner_rubric
from itersynth.run_folder import lock_run_folder, read_anew
from itersynth.runner import Job, Runner, question_jobs
from itersynth.schedule import batch_indices, decay, warm_up
from itersynth.settings import EVAL_RESAMPLES, Settings, TrainFlags, resolve
from itersynth.storage import digest, seed_from, write_lines

if TYPE_CHECKING:
    from itersynth.trainer import Trainer

WARN_AT = (2, 10, 30, 100, 300, 1000)  # steps after which a run says if it is not learning, as it does at its end


@dataclass(frozen=True, kw_only=True)
class RDPOFlags(TrainFlags, Settings):
    algorithm: str = flag("rdpo", "a reward, a pool and a loss; see docs/method.md", choices=ALGORITHMS.keys())
    steps: int = flag(100, "batches to roll out and learn from", low=1, may_change=True)
    batch_size: int = flag(16, "questions a step, over all ranks", low=1)
    group_size: int = flag(8, "episodes for each question", low=1)
    lr: float = flag(1e-6, "the learning rate at its peak")
    warmup_steps: int = flag(10, "steps over which the learning rate rises")
    decay_steps: int = flag(0, "steps over which it falls to a twentieth, whatever --steps is; 0 keeps it constant")
    alpha: float = flag(0.5, "α, the rubric's weight; 0.7 for rdpo-release")
    gamma: float = flag(0.995, "γ, EAPO's discount", high=1)
    kl: float = flag(0.0, "β, the weight of the KL penalty; above 0, a reference model is loaded")
    turns_per_update: int = flag(0, "split a batch into optimiser steps of this size; 0 is one step a batch")
    downsample: bool = flag(False, "EAPO's adaptive downsampling: keep a multiple of the ranks' count of turns")
    planner_rubric_share: float = flag(1.0, "for experiments: other Planner turns get a rubric score of 0", high=1)
    # Top-k and top-p would make the sampler a different policy from the one that is trained.
    temperature: float = flag(1.0, "sampling temperature in training", low=1e-3)
    top_k: int = flag(0, "top-k in training; 0 is off")
    top_p: float = flag(1.0, "top-p in training; 1 is off", low=1e-6, high=1)
    # Training learns from every reply as it was drawn, so `main` refuses these.
    repair: bool = flag(False, "")
    resample_malformed: int = flag(0, "")
    resample_unanswered: int = flag(0, "")
    eval_data: str = flag("", "held-out questions [a tenth of --data, or the world's own]")
    eval_limit: int = flag(500, "the most held-out questions to use; 0 is no evaluation")
    eval_every: int = flag(20, "steps between evaluations, besides the first and last; 0 is none", may_change=True)
    eval_temperature: float = flag(0.6, "temperature for the held-out questions; top-k and top-p are eval.py's")
    cache: str = flag("on", "store tool replies and verdicts", choices=("on", "off", "replay"), may_change=True)


def split_questions(settings: RDPOFlags) -> tuple[list[Question], list[Question]]:
    """The training questions, and a fixed held-out set that shares none with them."""
    if settings.eval_data and not settings.data:
        raise UserError("--eval-data needs --data: without it, the model trains and searches in the generated world")
    train = load_questions(settings, "train")
    if settings.eval_data:
        held_out = read_questions(Path(settings.eval_data))
    elif settings.data:
        held_out = hold_out(train, 0.1, settings.eval_limit)
    else:
        held_out = load_questions(replace(settings, limit=0, shuffle=False), "test")
    if not (train := without(train, held_out)):
        raise UserError("no question is left to train on besides the held-out ones; see --eval-data and --eval-limit")
    return train, held_out[: settings.eval_limit]


def step_jobs(questions: list[Question], settings: RDPOFlags, step: int) -> list[Job]:
    """G episodes for each of the step's questions. Each has its own seed, whichever rank plays it."""
    batch = [questions[i] for i in batch_indices(step, settings.batch_size, len(questions), settings.seed)]
    group = range(settings.group_size)
    return [Job(q, i, seed_from(settings.seed, step, n, i)) for n, q in enumerate(batch) for i in group]


def roll_out(trainer: "Trainer", runner: Runner, jobs: list[Job], settings: Settings, rubric: bool) -> list[Episode]:
    """Each rank plays its share with the present weights. All get every episode, so every pool is complete."""
    from itersynth.local_policy import LocalPolicy

    def play() -> list[Episode]:
        # This copy of the weights and its KV cache are gone again for the update.
        s = settings
        policy = LocalPolicy(trainer.snapshot(), trainer.chat, s.sampling, s.max_context, s.kv_cache_gb)
        return runner.run(policy, trainer.ranks.my_slice(jobs), settings, rubric)

    episodes = [episode for share in trainer.ranks.on_all_ranks(play) for episode in share]
    # A few void episodes merely leave their pools. When most are void, it is an outage, and nothing to learn from.
    errors = [episode.error for episode in episodes if episode.error]
    if errors or trainer.device.type == "cuda":  # a traceback, or torch.compile, can hold the policy in a cycle
        free_memory()
    if 2 * len(errors) > len(episodes):
        raise Outage(f"{len(errors)} of {len(episodes)} episodes failed: {errors[0]}")
    check_verdicts(episodes)
    return episodes


def evaluate(trainer: "Trainer", runner: Runner, settings: RDPOFlags, held_out: list[Question]) -> list[Episode]:
    """The same questions each time, with eval.py's seeds and, for the model in training, its sampling settings."""
    sampling = replace(settings, temperature=settings.eval_temperature, top_k=Settings.top_k, top_p=Settings.top_p)
    jobs = question_jobs(held_out, 1, settings.seed)
    return roll_out(trainer, runner, jobs, replace(sampling, resample_malformed=EVAL_RESAMPLES), rubric=False)


def learn(trainer: "Trainer", episodes: list[Episode], settings: RDPOFlags, step: int) -> dict[str, Any]:
    """Judged episodes → rewards → advantages → samples → optimiser steps."""
    from itersynth.packing import Sample

    algorithm, rng = ALGORITHMS[settings.algorithm], random.Random(seed_from(settings.seed, step))
    thin_planner_rubric(episodes, settings.planner_rubric_share, rng)
    flat_pools = assign_advantages(episodes, algorithm, settings.alpha, settings.gamma)
    if not algorithm.rubric and {turn.reward for episode in episodes for turn in episode.turns} == {None}:
        raise UserError(f"{settings.algorithm} gave no turn a reward; if it reads the rubric, set rubric=True")

    def trainable(episode: Episode) -> list[Turn]:
        return [turn for turn in episode.turns if turn.reward is not None and turn.response_ids]

    turns = [trainable(episode) for episode in rng.sample(episodes, len(episodes))]
    if settings.downsample:
        turns = downsample(turns, trainer.ranks.size, rng)
    samples = [Sample(t.prompt_ids, t.response_ids, t.advantage or 0.0, t.logprobs) for kept in turns for t in kept]
    count = max(1, round(len(samples) / settings.turns_per_update)) if settings.turns_per_update else 1
    updates = [samples[len(samples) * i // count : len(samples) * (i + 1) // count] for i in range(count)]
    lr = settings.lr * warm_up(step, settings.warmup_steps) * decay(step, settings.decay_steps)
    return trainer.update(updates, lr) | {"lr": lr, "turns": len(samples), "flat_pools": flat_pools}


def train(settings: RDPOFlags, ranks: Ranks) -> None:
    questions, held_out = split_questions(settings)
    runner = Runner(settings, ranks)
    # torch takes seconds to import, so it waits until the flags and files have proved good.
    from itersynth import checkpoint
    from itersynth.trainer import Trainer

    algorithm = ALGORITHMS[settings.algorithm]
    trainer = Trainer(settings, ranks, algorithm.loss, settings.temperature, settings.kl)
    fingerprints = runner.fingerprints | {"data": digest(questions), "eval_data": digest(held_out)}
    with lock_run_folder(settings, ranks, fingerprints, partial(read_anew, settings)) as out:
        if checkpoint.export_if_passed(trainer, settings.steps):
            return
        done = checkpoint.resume(trainer)
        ranks.print(describe_signal(algorithm, settings.judge, settings.agent, questions))
        log, progress = Log(out, ranks.rank, done), ranks.progress(settings.steps, "step", done)

        def due(step: int, every: int) -> bool:
            return step in (0, settings.steps) or (every > 0 and step % every == 0)

        def store(episodes: list[Episode], folder: str, step: int) -> None:
            if ranks.rank == 0:
                write_lines(out / folder / f"step-{step}.jsonl", (episode.to_record() for episode in episodes))

        def warn() -> None:
            for warning in ranks.on_rank_zero(lambda: learning_warnings(log.rows())):
                ranks.print(warning)

        def evaluate_if_due(step: int) -> None:
            wanted = held_out and due(step, settings.eval_every)
            if wanted and not ranks.on_rank_zero(lambda: log.has(step, "eval_accuracy")):
                with log.timing("eval"):
                    episodes = evaluate(trainer, runner, settings, held_out)
                store(episodes, "held-out", step)
                row = {f"eval_{name}": n for name, n in (rollout_metrics(episodes) | runner.take_cost()).items()}
                log.amend(step, row)
                ranks.print(f"Step {step}: held-out accuracy {row['eval_accuracy']:.1%}")

        try:
            evaluate_if_due(done)
            for step in range(done + 1, settings.steps + 1):
                jobs = step_jobs(questions, settings, step)
                with log.timing("rollout"):
                    episodes = roll_out(trainer, runner, jobs, settings, algorithm.rubric)
                unjudged = count_unjudged(episodes, runner.judge.last_error) if algorithm.rubric else {}
                with log.timing("update"):
                    row = learn(trainer, episodes, settings, step)
                store(episodes, "episodes", step)
                row |= unjudged | rollout_metrics(episodes) | runner.take_cost()
                log.write(done := step, row)
                progress.set_postfix(accuracy=f"{row['accuracy']:.0%}", refresh=False)
                progress.update()
                if step in WARN_AT and step < settings.steps:
                    warn()
                evaluate_if_due(step)
                if due(step, settings.save_every):
                    checkpoint.save(trainer, step)
                    if step < settings.steps:
                        ranks.on_rank_zero(lambda: write_report(out))
        except Outage as error:
            if done:
                checkpoint.save(trainer, done)
            raise UserError(f"{error}. Run the same command to resume at step {done + 1}") from None

        progress.close()
        final = checkpoint.export_final(trainer)
        ranks.on_rank_zero(lambda: write_report(out))
        if scores := ranks.on_rank_zero(lambda: [row for row in log.rows() if "eval_accuracy" in row]):
            before, after = scores[0], scores[-1]
            ranks.print(
                f"Held-out accuracy on {after['eval_questions']} questions: {before['eval_accuracy']:.1%} before, "
                f"{after['eval_accuracy']:.1%} after step {after['step']}"
            )
        ranks.print(f"Wrote {final} and {out / 'report.html'}")
        warn()


def main() -> None:
    settings = resolve(RDPOFlags, parse_flags(RDPOFlags, __doc__), "train_rdpo")
    if settings.repair or settings.resample_malformed or settings.resample_unanswered:
        raise UserError("training learns from every reply as it was drawn: --repair and --resample-… don't apply")
    ranks = Ranks()
    train(settings, ranks)
    ranks.close()


if __name__ == "__main__":
    run_script(main)
