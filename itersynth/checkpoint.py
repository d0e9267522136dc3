"""Saving and resuming a training run, and exporting its model.

A checkpoint holds the sharded weights and optimiser state, and is named by its step. The learning rate, the
place in the data and every seed are functions of the step and the saved settings, so nothing else is needed.
"""

import shutil
from collections import deque
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from itersynth.card import TINY
from itersynth.errors import UserError
from itersynth.export import write_model
from itersynth.records import json_lines
from itersynth.shards import find_damage
from itersynth.storage import FORMAT, check_format, drop_torn_line, read_json, write_json, write_lines
from itersynth.trainer import Trainer


def _state(trainer: Trainer) -> dict[str, Any]:
    """The live tensors, under names that don't depend on the number of ranks."""
    state = {}
    for name, parameter in trainer.model.named_parameters():
        state[name] = parameter.detach()
        for optimizer in trainer.optimizers:
            state |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return state


def saved_steps(out: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in (out / "checkpoints").glob("step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _discard(folder: Path) -> None:
    """Rename first: a crash while deleting must not leave half a folder under a name that looks whole."""
    trash = folder.with_name(".deleted.partial")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(trash))


def _cause(error: dcp.CheckpointException) -> str:
    cause: BaseException = next(iter(error.failures.values()))[0]
    return repr(cause.__context__ or cause)


def save(trainer: Trainer, step: int) -> None:
    out, ranks = Path(trainer.settings.out), trainer.ranks
    if step in ranks.on_rank_zero(lambda: saved_steps(out)):
        return
    scratch = out / "checkpoints" / ".saving.partial"
    ranks.on_rank_zero(lambda: _discard(scratch))
    try:
        dcp.save(_state(trainer), checkpoint_id=scratch)
    except dcp.CheckpointException as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise UserError(f"could not save step {step} in {out}; is the disk full? {_cause(error)}") from None

    def commit() -> None:
        source = trainer.settings.model if trainer.source == TINY else str(trainer.source.resolve())
        write_json(scratch / "progress.json", {"format": FORMAT, "step": step, "source": source})
        scratch.rename(scratch.with_name(f"step-{step}"))
        for old in saved_steps(out)[: -trainer.settings.keep_checkpoints]:
            _discard(scratch.with_name(f"step-{old}"))

    ranks.on_rank_zero(commit)


def _load(trainer: Trainer, step: int, kept: list[int]) -> None:
    folder, ranks = Path(trainer.settings.out, "checkpoints", f"step-{step}"), trainer.ranks
    check_format(read_json(folder / "progress.json"), folder)
    damage = max(ranks.gather(find_damage(folder, ranks.rank, ranks.size)))
    if not damage:
        try:
            dcp.load(_state(trainer), checkpoint_id=folder)
        except dcp.CheckpointException as error:
            damage = _cause(error)
    if damage:
        before = max((other for other in kept if other < step), default=0)
        way_out = f"remove it to go on from step-{before}" if before else "no earlier checkpoint is kept"
        raise UserError(f"{folder} is corrupt ({damage}); {way_out}")


def export_if_passed(trainer: Trainer, last_step: int) -> bool:
    """If the run has already gone past `last_step`, export that step, and leave the later ones as they are."""
    out, ranks = Path(trainer.settings.out), trainer.ranks
    kept = ranks.on_rank_zero(lambda: saved_steps(out))
    if max(kept, default=0) <= last_step:
        return False
    if last_step not in kept:
        steps = ", ".join(map(str, kept))
        raise UserError(f"{out} has already reached step {kept[-1]}, and keeps steps {steps}; give one as --steps")
    _load(trainer, last_step, kept)
    ranks.print(f"Wrote step {last_step} to {export_final(trainer)}. The run is kept up to step {kept[-1]}")
    return True


def resume(trainer: Trainer) -> int:
    """Load the newest checkpoint, drop what was logged after it, and return its step; 0 if there is none."""
    out, ranks = Path(trainer.settings.out), trainer.ranks
    kept = ranks.on_rank_zero(lambda: saved_steps(out))
    if step := max(kept, default=0):
        _load(trainer, step, kept)
        ranks.print(f"Resuming after step {step}")

    def rewind() -> None:
        metrics = out / "metrics.jsonl"
        drop_torn_line(metrics)
        rows = [row for _, row in json_lines(metrics)]
        if not step and rows and rows[-1]["step"] and (out / "final").exists():
            raise UserError(
                f"{out} holds a finished run without its checkpoints; use --model {out}/final and a new --out"
            )
        write_lines(metrics, [row for row in rows if row["step"] <= step])
        for path in [*out.glob("episodes/step-*.jsonl"), *out.glob("held-out/step-*.jsonl")]:
            if (number := path.stem.removeprefix("step-")).isdecimal() and int(number) > step:
                path.unlink()

    ranks.on_rank_zero(rewind)
    return step


def export_final(trainer: Trainer) -> Path:
    """Write the present weights to OUT/final."""
    final, ranks = Path(trainer.settings.out) / "final", trainer.ranks
    scratch = final.with_name(".final.partial")
    weights = trainer.weights(torch.float32)

    def write() -> None:
        try:
            if ranks.rank == 0:
                _discard(scratch)
                write_model(trainer.source, scratch, weights, vars(trainer.settings))
                _discard(final)
                scratch.rename(final)
        finally:
            deque(weights, maxlen=0)  # every rank takes part in gathering each tensor

    ranks.on_all_ranks(write)
    return final
