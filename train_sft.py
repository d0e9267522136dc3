"""Stage 1, the cold start: supervised tuning on a teacher's correct episodes, a sample for each turn.

    python rollout.py --model teacher --data questions.jsonl --corpus corpus.jsonl --out runs/teacher
    torchrun --nproc-per-node 8 train_sft.py --model Qwen/Qwen3-8B --data runs/teacher --out runs/sft

Writes metrics.jsonl, checkpoints/ and final/. The same command resumes.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from itersynth.distributed import Ranks
from itersynth.episode import Episode, read_episodes
from itersynth.errors import UserError
from itersynth.filtering import describe, filter_episodes
from itersynth.flags import flag, parse_flags, run_script
from itersynth.metrics import Log
from itersynth.parsing import split_thinking
from itersynth.questions import load_questions
from itersynth.run_folder import lock_run_folder
from itersynth.runner import Runner, question_jobs
from itersynth.schedule import batch_indices, cosine, warm_up
from itersynth.settings import Settings, TrainFlags, resolve
from itersynth.storage import digest, file_digest


@dataclass(frozen=True, kw_only=True)
class SFTFlags(TrainFlags):
    data: tuple[str, ...] = flag((), "episode files, or rollout.py's folders [the teacher on the generated world]")
    limit: int = flag(0, "use only the first episodes that pass the filter; 0 is all")
    epochs: float = flag(3.0, "passes over the data", low=1e-6, may_change=True)
    steps: int = flag(
        0, "optimiser steps, in place of --epochs; raising either stretches the rest of the cosine", may_change=True
    )
    batch_size: int = flag(32, "episodes a step, over all ranks", low=1)
    lr: float = flag(1e-5, "the peak learning rate, which then falls along a cosine")
    warmup: float = flag(0.03, "share of the steps over which the learning rate rises", high=1)
    save_every: int = flag(100, "steps between checkpoints; 0 saves at the end only", may_change=True)


def teacher_episodes(settings: SFTFlags, ranks: Ranks) -> Iterator[Episode]:
    for path in episode_files(settings):
        yield from read_episodes(path)
    if not settings.data:
        shared = {name: getattr(settings, name) for name in ("model", "agent", "prompts", "limit", "cache_dir")}
        world = resolve(Settings, shared, "teacher")
        yield from Runner(world, ranks).run("teacher", question_jobs(load_questions(world, "train"), 1, 0))


def episode_files(settings: SFTFlags) -> list[Path]:
    return [path / "episodes.jsonl" if path.is_dir() else path for path in map(Path, settings.data)]


def as_taught(episodes: list[Episode], given: dict[str, Any]) -> dict[str, Any]:
    """What the model will remember, so that later prompts match these. In mixed data a flag picks, else the first."""
    thinks = any(split_thinking(turn.response)[0] for episode in episodes for turn in episode.turns)
    if given.get("thinking", thinks) != thinks:
        raise UserError(
            f"the episodes have {'' if thinks else 'no '}thinking; drop --{'no-' if thinks else ''}thinking"
        )
    taught: dict[str, Any] = {"thinking": thinks}
    for name in ("agent", "prompts"):
        found = list(dict.fromkeys(getattr(episode, name) for episode in episodes))
        taught[name] = given.get(name, found[0])
        if taught[name] not in found:
            raise UserError(f"--{name} {given[name]} does not fit the episodes, which have {', '.join(found)}")
    return taught


def main() -> None:
    given = parse_flags(SFTFlags, __doc__)
    settings, ranks = resolve(SFTFlags, given, "train_sft"), Ranks()
    counts: Counter[str] = Counter()
    episodes = list(islice(filter_episodes(teacher_episodes(settings, ranks), counts), settings.limit or None))
    ranks.print(describe(counts))
    if not episodes:
        raise UserError("no episode passed the filter: SFT needs episodes that were judged correct")
    settings = replace(settings, **as_taught(episodes, given))

    # torch takes seconds to import, so it waits until the flags and files have proved good.
    from itersynth import checkpoint
    from itersynth.packing import Sample
    from itersynth.trainer import Trainer

    trainer = Trainer(settings, ranks, "sft")
    chat, window = trainer.chat, min(settings.max_context, trainer.config.max_position_embeddings)
    steps = settings.steps or math.ceil(settings.epochs * len(episodes) / settings.batch_size)
    data = digest([file_digest(path) for path in episode_files(settings)])
    with lock_run_folder(settings, ranks, {"data": data}):
        done = checkpoint.resume(trainer, steps)
        log = Log(Path(settings.out), ranks.rank, done)
        progress = ranks.progress(steps, "step", done)
        for step in range(done + 1, steps + 1):
            with log.timing("update"):
                batch = [episodes[i] for i in batch_indices(step, settings.batch_size, len(episodes), settings.seed)]
                # Each turn is one sample, on exactly the prompt that it had. The loss is on the response alone.
                samples = [Sample(chat.prompt(t.messages), chat.response(t.response)) for e in batch for t in e.turns]
                fitting = [sample for sample in samples if len(sample.prompt) + len(sample.response) <= window]
                if not fitting:
                    raise UserError(f"no turn of step {step} fits in {window} tokens; raise --max-context")
                lr = settings.lr * warm_up(step, math.ceil(settings.warmup * steps)) * cosine(step, steps)
                row = trainer.update([fitting], lr) | {"lr": lr, "overlong_turns": len(samples) - len(fitting)}
            log.write(step, row)
            counts["overlong"] += len(samples) - len(fitting)
            progress.set_postfix(loss=f"{row['loss']:.4f}", refresh=False)
            progress.update()
            if step == steps or (settings.save_every and step % settings.save_every == 0):
                checkpoint.save(trainer, step)
        progress.close()
        if counts["overlong"]:
            ranks.print(f"Left out {counts['overlong']} turns, counted each epoch, longer than {window} tokens")
        ranks.print(f"Wrote {checkpoint.export_final(trainer)}")
    ranks.close()


if __name__ == "__main__":
    run_script(main)
