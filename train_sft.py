"""Stage 1, the cold start: supervised tuning on a teacher's correct episodes, a sample for each turn.

    python rollout.py --model teacher --data questions.jsonl --corpus corpus.jsonl --out runs/teacher
    torchrun --nproc-per-node 8 train_sft.py --model Qwen/Qwen3-8B --data runs/teacher --out runs/sft

Writes metrics.jsonl, checkpoints/ and final/. The same command resumes.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from itersynth.distributed import Ranks
from itersynth.errors import UserError
from itersynth.filtering import describe, filter_episodes
from itersynth.flags import flag, parse_flags, run_script
from itersynth.metrics import Log
from itersynth.questions import load_questions
from itersynth.run_folder import lock_run_folder
from itersynth.runner import Runner, question_jobs
from itersynth.schedule import batch_indices, cosine, warm_up
from itersynth.settings import Settings, TrainFlags, resolve
from itersynth.sft_data import read_batch, survey
from itersynth.storage import digest, write_lines
from itersynth.world import world_file

NO_THINKING = (
    "these episodes hold no thinking, so the model learns to reply without it, in RL and evaluation too. "
    "To train a thinking model, roll out a teacher whose server returns its reasoning"
)


@dataclass(frozen=True, kw_only=True)
class SFTFlags(TrainFlags):
    data: tuple[str, ...] = flag((), "episode files, or rollout.py's folders [for tiny, the scripted teacher's]")
    limit: int = flag(0, "use only the first episodes that pass the filter; 0 is all")
    epochs: float = flag(3.0, "passes over the data", low=1e-6, may_change=True)
    steps: int = flag(
        0, "optimiser steps, in place of --epochs; raising either stretches the rest of the cosine", may_change=True
    )
    batch_size: int = flag(32, "episodes a step, over all ranks", low=1)
    lr: float = flag(1e-5, "the peak learning rate, which then falls along a cosine")
    warmup: float = flag(0.03, "share of the steps over which the learning rate rises", high=1)
    save_every: int = flag(100, "steps between checkpoints; 0 saves at the end only", may_change=True)


def episode_files(settings: SFTFlags, ranks: Ranks) -> list[Path]:
    """Those of --data or, without it, a file of the scripted teacher's episodes in the generated world."""
    if settings.data:
        return [path / "episodes.jsonl" if path.is_dir() else path for path in map(Path, settings.data)]
    shared = {name: getattr(settings, name) for name in ("model", "agent", "prompts", "limit", "cache_dir")}
    world = resolve(Settings, shared, "teacher")
    jobs = question_jobs(load_questions(world, "train"), 1, 0)
    path = world_file(Path(settings.cache_dir), f"teacher-{digest(vars(world))[:16]}")
    ranks.on_rank_zero(lambda: write_lines(path, (e.to_record() for e in Runner(world, ranks).run("teacher", jobs))))
    return [path]


def as_taught(data: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What the model will remember, so that later prompts match these. In mixed data a flag picks, else the first."""
    thinks = data["thinking"]
    if given.get("thinking", thinks) != thinks:
        raise UserError("the episodes have thinking; drop --no-thinking" if thinks else NO_THINKING)
    taught: dict[str, Any] = {"thinking": thinks}
    for name in ("agent", "prompts"):
        taught[name] = given.get(name, data[name][0])
        if taught[name] not in data[name]:
            raise UserError(f"--{name} {given[name]} does not fit the episodes, which have {', '.join(data[name])}")
    return taught


def train(settings: SFTFlags, ranks: Ranks, given: dict[str, Any]) -> None:
    files = episode_files(settings, ranks)
    data = ranks.on_rank_zero(lambda: survey(files, settings.limit, Path(settings.cache_dir)))
    ranks.print(describe(data["counts"]))
    if not (places := data["places"]):
        raise UserError("no episode passed the filter: SFT needs episodes that were judged correct")
    settings = replace(settings, **as_taught(data, given))
    if not settings.thinking:
        ranks.print(f"Note: {NO_THINKING}")

    # torch takes seconds to import, so it waits until the flags and files have proved good.
    from itersynth import checkpoint
    from itersynth.packing import Sample
    from itersynth.trainer import Trainer

    trainer = Trainer(settings, ranks, "sft")
    chat, window = trainer.chat, min(settings.max_context, trainer.config.max_position_embeddings)
    steps = settings.steps or math.ceil(settings.epochs * len(places) / settings.batch_size)
    with lock_run_folder(settings, ranks, {"data": data["fingerprint"] if settings.data else digest([])}):
        if checkpoint.export_if_passed(trainer, steps):
            return
        done = checkpoint.resume(trainer)
        log = Log(Path(settings.out), ranks.rank, done)
        progress = ranks.progress(steps, "step", done)
        for step in range(done + 1, steps + 1):
            with log.timing("update"):
                chosen = batch_indices(step, settings.batch_size, len(places), settings.seed)
                counts: Counter[str] = Counter()
                batch = list(filter_episodes(read_batch(files, [places[i] for i in chosen]), counts))
                # Each turn is one sample, on exactly the prompt that it had. The loss is on the response alone.
                samples = [Sample(chat.prompt(t.messages), chat.response(t.response)) for e in batch for t in e.turns]
                fitting = [sample for sample in samples if len(sample.prompt) + len(sample.response) <= window]
                if not fitting:
                    raise UserError(f"no turn of step {step} fits in {window} tokens; raise --max-context")
                lr = settings.lr * warm_up(step, math.ceil(settings.warmup * steps)) * cosine(step, steps)
                row = trainer.update([fitting], lr) | {"lr": lr, "overlong_turns": len(samples) - len(fitting)}
            log.write(step, row | {"unsupported_sentences": counts["unsupported"]})
            progress.set_postfix(loss=f"{row['loss']:.4f}", refresh=False)
            progress.update()
            if step == steps or (settings.save_every and step % settings.save_every == 0):
                checkpoint.save(trainer, step)
        progress.close()
        rows = ranks.on_rank_zero(log.rows)
        if unsupported := sum(row.get("unsupported_sentences", 0) for row in rows):
            ranks.print(f"Removed {unsupported} sentences of unsupported reasoning, counted each epoch")
        if overlong := sum(row["overlong_turns"] for row in rows):
            ranks.print(f"Left out {overlong} turns, counted each epoch, longer than {window} tokens")
        ranks.print(f"Wrote {checkpoint.export_final(trainer)}")


def main() -> None:
    given = parse_flags(SFTFlags, __doc__)
    settings, ranks = resolve(SFTFlags, given, "train_sft"), Ranks()
    train(settings, ranks, given)
    ranks.close()


if __name__ == "__main__":
    run_script(main)
