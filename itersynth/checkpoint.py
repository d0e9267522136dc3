"""Saving and resuming a training run, and exporting its model.

A checkpoint holds the sharded weights and optimiser state, and is named by its step. The learning rate, the
place in the data and every seed are functions of the step and the saved settings, so nothing else is needed.
"""

import shutil
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from itersynth.card import CARD, read_card
from itersynth.errors import UserError
from itersynth.records import json_lines
from itersynth.storage import FORMAT, check_format, drop_torn_line, read_json, write_json, write_lines
from itersynth.trainer import Trainer
from itersynth.weights import export

warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")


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
        write_json(scratch / "progress.json", {"format": FORMAT, "step": step})
        scratch.rename(scratch.with_name(f"step-{step}"))
        for old in saved_steps(out)[: -trainer.settings.keep_checkpoints]:
            _discard(scratch.with_name(f"step-{old}"))

    ranks.on_rank_zero(commit)


def resume(trainer: Trainer, last_step: int) -> int:
    """Load the newest checkpoint, drop what was logged after it, and return its step; 0 if there is none."""
    out, ranks = Path(trainer.settings.out), trainer.ranks
    step = ranks.on_rank_zero(lambda: max(saved_steps(out), default=0))
    if step > last_step:
        raise UserError(f"{out} has already reached step {step}; raise --steps, or choose another --out")
    if step:
        folder = out / "checkpoints" / f"step-{step}"
        check_format(read_json(folder / "progress.json"), folder)
        try:
            dcp.load(_state(trainer), checkpoint_id=folder)
        except dcp.CheckpointException as error:
            raise UserError(f"{folder} is corrupt; remove it to use the one before: {_cause(error)}") from None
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
        for path in (out / "episodes").glob("step-*.jsonl"):
            if (number := path.stem.removeprefix("step-")).isdecimal() and int(number) > step:
                path.unlink()

    ranks.on_rank_zero(rewind)
    return step


def export_final(trainer: Trainer) -> Path:
    """Write OUT/final for transformers. Its card keeps the source's defaults, and how the model was trained."""
    final, ranks = Path(trainer.settings.out) / "final", trainer.ranks
    scratch = final.with_name(".final.partial")
    weights = trainer.weights(torch.float32)
    remembers = {name: getattr(trainer.settings, name) for name in ("agent", "prompts", "thinking")}

    def write() -> None:
        try:
            if ranks.rank == 0:
                _discard(scratch)
                export(trainer.source, scratch, weights)
                card = read_card(trainer.source)
                write_json(scratch / CARD, card | {"format": FORMAT, "all": card.get("all", {}) | remembers})
                _discard(final)
                scratch.rename(final)
        finally:
            deque(weights, maxlen=0)  # every rank takes part in gathering each tensor

    ranks.on_all_ranks(write)
    return final
