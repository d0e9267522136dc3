"""Saving and resuming a training run, and exporting its model.

A checkpoint holds the sharded weights and optimiser state, and is named by its step. The learning
rate, every seed and the place in the data follow from the step, but for any groups still owed.
"""

import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from itersynth.files.card import TINY
from itersynth.files.errors import UserError
from itersynth.files.records import json_lines
from itersynth.files.storage import (
    FORMAT,
    check_format,
    drop_torn_line,
    read_json,
    write_json,
    write_lines,
)
from itersynth.run.export import export_adapter, export_model
from itersynth.run.schedule import is_due
from itersynth.run.shards import find_damage
from itersynth.trainer import Trainer
from itersynth.weights import Weights, read_merged

SAVE_WITHIN = 20 * 60  # seconds; however slow the steps, a crash loses this much and one step


def saved_steps(out: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in out.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


class Checkpoints:
    def __init__(self, trainer: Trainer, out: Path, keep: int) -> None:
        self.trainer = trainer
        self.ranks = trainer.ranks
        self.out = out
        self.keep = keep
        self.saved_at = time.monotonic()
        self.owed: list[int] = []  # the groups that RL has carried past the last step

    def save_if_due(self, step: int, every: int, last_step: int) -> bool:
        overdue = every > 0 and time.monotonic() - self.saved_at > SAVE_WITHIN
        due = any(self.ranks.gather(overdue or is_due(step, every, last_step)))
        if due:
            self.save(step)
        return due

    def save(self, step: int) -> None:
        if step in self.ranks.on_rank_zero(saved_steps, self.out):
            return
        scratch = self.out / "checkpoints/.saving.partial"
        self.ranks.on_rank_zero(_discard, scratch)

        try:
            dcp.save(self._state(), checkpoint_id=scratch)
        except dcp.CheckpointException as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(f"could not save step {step} in {self.out}: {_cause(error)}") from None
        self.ranks.on_rank_zero(self._commit, scratch, step)
        self.saved_at = time.monotonic()

    def resume(self, last_step: int) -> int:
        """Return how many steps are done, and load the newest checkpoint.

        If the run is already past `last_step`, load that one, and leave the later ones as they are.
        """
        kept = self.ranks.on_rank_zero(saved_steps, self.out)
        newest = max(kept, default=0)
        step = min(newest, last_step)
        if step and step not in kept:
            steps = ", ".join(map(str, kept))
            raise UserError(
                f"{self.out} has already reached step {newest}, and keeps steps {steps}; "
                "give one as --steps"
            )

        if step:
            self._load(step, kept)
            self.ranks.print(f"Resuming after step {step}. The run is kept up to step {newest}")

        self.ranks.on_rank_zero(self._rewind, newest)
        return newest

    def export(self) -> Path:
        """Write the present weights to OUT/final and, under LoRA, to OUT/adapter."""
        self.ranks.on_all_ranks(self._export, self.trainer.weights(torch.float32))
        return self.out / "final"

    def _state(self) -> dict[str, Any]:
        """The live tensors, under names that don't depend on the number of ranks."""
        state = {}
        for name, parameter in self.trainer.model.trained().items():
            state[name] = parameter.detach()
            for optimizer in self.trainer.optimizers:
                for key, value in optimizer.state.get(parameter, {}).items():
                    state[f"{name}/{key}"] = value
        return state

    def _commit(self, scratch: Path, step: int) -> None:
        source = "tiny" if self.trainer.source == TINY else str(self.trainer.source.resolve())
        progress = {"format": FORMAT, "step": step, "source": source, "owed": self.owed}
        write_json(scratch / "progress.json", progress)
        scratch.rename(scratch.with_name(f"step-{step}"))
        for old in saved_steps(self.out)[: -self.keep]:
            _discard(scratch.with_name(f"step-{old}"))

    def _load(self, step: int, kept: list[int]) -> None:
        folder = self.out / f"checkpoints/step-{step}"
        progress = read_json(folder / "progress.json")
        check_format(progress, folder)
        self.owed = progress.get("owed", [])
        damage = max(self.ranks.gather(find_damage(folder, self.ranks.rank, self.ranks.size)))
        if not damage:
            try:
                return dcp.load(self._state(), checkpoint_id=folder)
            except dcp.CheckpointException as error:
                damage = _cause(error)

        before = max((other for other in kept if other < step), default=0)
        way_out = f"remove it to go on from step-{before}" if before else "no earlier one is kept"
        raise UserError(f"{folder} is corrupt ({damage}); {way_out}")

    def _rewind(self, step: int) -> None:
        """Drop what was logged after this step."""
        out = self.out
        metrics = out / "metrics.jsonl"
        drop_torn_line(metrics)
        rows = [row for _, row in json_lines(metrics)]
        if not step and rows and rows[-1]["step"] and (out / "final").exists():
            raise UserError(f"{out} is finished, and has no checkpoint; use its final as --model")

        write_lines(metrics, [row for row in rows if row["step"] <= step])
        for path in [*out.glob("episodes/step-*.jsonl"), *out.glob("held-out/step-*.jsonl")]:
            number = path.stem.removeprefix("step-")
            if number.isdecimal() and int(number) > step:
                path.unlink()

    def _export(self, weights: Weights) -> None:
        try:
            if self.ranks.rank == 0 and self.trainer.config.lora_rank:
                self._replace("adapter", export_adapter, weights)
                self._replace("final", export_model, read_merged(self.out / "adapter"))
            elif self.ranks.rank == 0:
                self._replace("final", export_model, weights)
        finally:
            deque(weights, maxlen=0)  # every rank takes part in gathering each tensor

    def _replace(self, name: str, export: Callable[..., None], weights: Weights) -> None:
        scratch = self.out / f".{name}.partial"
        _discard(scratch)
        used = read_json(self.out / "settings.json")["settings"]
        export(self.trainer.source, scratch, weights, used)
        _discard(self.out / name)
        scratch.rename(self.out / name)


def _discard(folder: Path) -> None:
    """Rename first: a crash must not leave half a folder under a name that looks whole."""
    trash = folder.with_name(".deleted.partial")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(trash))


def _cause(error: dcp.CheckpointException) -> str:
    cause: BaseException = next(iter(error.failures.values()))[0]
    return repr(cause.__context__ or cause)
