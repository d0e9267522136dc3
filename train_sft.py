"""Stage 1, the cold start: supervised tuning on a teacher's correct episodes, a sample a turn.

    python rollout.py --model teacher --data q.jsonl --corpus c.jsonl --out runs/teacher
    torchrun --nproc-per-node 8 train_sft.py --model Qwen/Qwen3-8B --data runs/teacher

Writes metrics.jsonl, checkpoints/, report.html and final/. The same command resumes.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itersynth.distributed import Ranks
from itersynth.episode import Episode
from itersynth.files.errors import UserError
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import digest, write_lines
from itersynth.filtering import describe, filter_episodes
from itersynth.questions import load_questions
from itersynth.report.write import is_stale, write_report
from itersynth.run.conversations import as_episodes
from itersynth.run.episodes import to_record
from itersynth.run.folder import lock_run_folder
from itersynth.run.log import Log
from itersynth.run.pieces import stored
from itersynth.run.schedule import batch_indices, cosine, warm_up
from itersynth.run.sft_data import read_batch, survey
from itersynth.runner import Runner, question_jobs
from itersynth.settings import FIRST_FLAGS, Settings, TrainFlags, resolve, with_config
from itersynth.world import world_file

if TYPE_CHECKING:
    from itersynth.trainer import Trainer

TAUGHT = ("agent", "prompts", "tools")
NO_THINKING = (
    "these episodes hold no thinking, so the model learns to reply without it, in RL and "
    "evaluation too. To train a thinking model, roll out a teacher that returns its reasoning"
)


@dataclass(frozen=True, kw_only=True)
class SFTFlags(TrainFlags):
    data: tuple[str, ...] = flag(
        (), "rollout.py's output, or conversations [for tiny, the teacher's]"
    )
    tools: Any = flag(None, "the user's own tools that the episodes call; these say which")
    limit: int = flag(0, "use only the first episodes that pass the filter; 0 is all")
    epochs: float = flag(3.0, "passes over the data", low=1e-6, may_change=True)
    steps: int = flag(0, "optimiser steps, in place of --epochs", may_change=True)
    batch_size: int = flag(32, "episodes a step, over all ranks", low=1)
    lr: float = flag(1e-5, "the peak learning rate, which then falls along a cosine")
    warmup: float = flag(0.03, "share of the steps over which the learning rate rises", high=1)
    save_every: int = flag(
        100, "steps, or 20 minutes, between saves; 0 is at the end", may_change=True
    )


def learn(trainer: "Trainer", episodes: list[Episode], lr: float, window: int) -> dict[str, float]:
    """One step. Each turn is a sample, on exactly its own prompt. The loss is on the response."""
    from itersynth.packing import Sample

    counts: Counter[str] = Counter()
    samples = []
    for episode in filter_episodes(episodes, counts):
        for turn in episode.turns:
            prompt = trainer.chat.prompt(turn.messages)
            response = trainer.chat.response(turn.response)
            if len(prompt) + len(response) <= window:
                samples.append(Sample(prompt, response))
            else:
                counts["overlong"] += 1

    if not samples:
        raise UserError(f"no turn of a step fits in {window} tokens; raise --max-context")

    row = trainer.update([samples], lr)
    row.update(
        lr=lr, overlong_turns=counts["overlong"], unsupported_sentences=counts["unsupported"]
    )
    return row


def run(given: dict[str, Any]) -> Path:
    given = with_config(SFTFlags, given)
    flags = {name: value for name, value in given.items() if name not in TAUGHT}
    # Only the teacher needs a stock agent and prompts. Episodes say what they were played with.
    s = resolve(SFTFlags, flags if given.get("data") else given, "train_sft")
    ranks = Ranks()

    if s.dry_run:
        from itersynth.run.estimate import check_room

        check_room(s, ranks)
        return Path(s.out)

    files = ranks.on_rank_zero(episode_files, s, ranks, given)
    data = ranks.on_rank_zero(survey, files, s.limit, Path(s.cache_dir))
    ranks.print(describe(data["counts"]))
    if not (places := data["places"]):
        raise UserError("no episode passed the filter: SFT needs some that were judged correct")

    s = replace(s, **as_taught(data, given))
    if not s.thinking:
        ranks.print(f"Note: {NO_THINKING}")

    # torch takes seconds to import, so it waits until the flags and files have proved good.
    from itersynth.run.checkpoint import Checkpoints
    from itersynth.run.estimate import check_room
    from itersynth.trainer import Trainer

    check_room(s, ranks)
    trainer = Trainer(s, ranks, "sft")
    window = min(s.max_context, trainer.config.max_position_embeddings)
    steps = s.steps or math.ceil(s.epochs * len(places) / s.batch_size)

    with lock_run_folder(s, ranks, {"data": data["fingerprint"] if s.data else digest([])}) as out:
        checkpoints = Checkpoints(trainer, out, s.keep_checkpoints)
        log = Log(out, ranks, checkpoints.resume(steps))
        for step in log.steps(steps, show="loss"):
            with log.timing("update"):
                chosen = batch_indices(step, s.batch_size, len(places), s.seed)
                episodes = read_batch(files, [places[i] for i in chosen])
                lr = s.lr * warm_up(step, math.ceil(s.warmup * steps)) * cosine(step, steps)
                row = learn(trainer, episodes, lr, window)
            log.write(step, row)
            saved = checkpoints.save_if_due(step, s.save_every, steps)
            if saved and step < steps and ranks.on_rank_zero(is_stale, out):
                ranks.on_rank_zero(write_report, out)

        rows = ranks.on_rank_zero(log.rows)
        if unsupported := sum(row.get("unsupported_sentences", 0) for row in rows):
            ranks.print(f"Removed {unsupported} unsupported sentences, counted each epoch")

        if overlong := sum(row["overlong_turns"] for row in rows):
            ranks.print(
                f"Left out {overlong} turns, counted each epoch, longer than {window} tokens"
            )
        final = checkpoints.export()
        ranks.on_rank_zero(write_report, out)
        ranks.print(f"Wrote {final} and {out / 'report.html'}")
    return out


def episode_files(settings: SFTFlags, ranks: Ranks, given: dict[str, Any]) -> list[Path]:
    """Those of --data or, without it, the scripted teacher's episodes in the generated world."""
    if settings.data:
        paths = [p / "episodes.jsonl" if p.is_dir() else p for p in map(Path, settings.data)]
        # Conversations don't say which agent and prompts they are for, so the settings do.
        names = [stored(given.get(name, getattr(settings, name))) for name in ("agent", "prompts")]
        return [as_episodes(path, Path(settings.cache_dir), *names) for path in paths]

    names = "model agent prompts limit cache_dir".split()
    world = resolve(Settings, {name: getattr(settings, name) for name in names}, "teacher")
    jobs = question_jobs(load_questions(world, "train"), 1, 0)
    path = world_file(Path(settings.cache_dir), f"teacher-{digest(vars(world))[:16]}")
    write_lines(path, map(to_record, Runner(world, ranks).run("teacher", jobs)))
    return [path]


def as_taught(data: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What the model will remember, so that its later prompts match these."""
    thinks = data["thinking"]
    if given.get("thinking", thinks) != thinks:
        raise UserError("the episodes have thinking; drop --no-thinking" if thinks else NO_THINKING)

    taught = {"thinking": thinks, "tools": tuple(data["tools"]) or None}
    for name in ("agent", "prompts"):
        # In mixed data, a flag picks. Without one, the first episode does.
        taught[name] = stored(given.get(name, data[name][0]))
        if taught[name] not in data[name]:
            found = ", ".join(data[name])
            raise UserError(
                f"--{name} {taught[name]} does not fit the episodes, which have {found}"
            )
    return taught


def main() -> None:
    run(parse_flags(SFTFlags, __doc__, FIRST_FLAGS))


if __name__ == "__main__":
    run_script(main)
