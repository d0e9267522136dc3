"""A run's folder: one job at a time, and only ever the same run."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from itersynth.card import model_digest
from itersynth.distributed import Ranks
from itersynth.errors import UserError
from itersynth.flags import dashed
from itersynth.settings import ModelFlags
from itersynth.storage import FORMAT, check_format, ignore_in_git, read_json, write_json

OUTPUTS = "episodes.jsonl episodes metrics.jsonl summary.json selected.jsonl checkpoints final report.html".split()


@contextmanager
def lock_run_folder(settings: ModelFlags, ranks: Ranks, fingerprints: Mapping[str, str]) -> Iterator[Path]:
    """Hold --out for this run. For a setting that names a file, its fingerprint must match, and not the path."""
    out = Path(settings.out)
    lock = FileLock(out / ".lock")  # the system releases it however the process ends

    def enter() -> None:
        if not (out / "settings.json").exists() and (found := [name for name in OUTPUTS if (out / name).exists()]):
            raise UserError(f"{out} already holds {found[0]}, which this run would overwrite; choose another --out")
        ignore_in_git(out)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another job is using {out}") from None
        contents = {**fingerprints, "model": model_digest(settings.model)}
        # "kind" is stored, so a script's settings class must keep its name.
        now = {"format": FORMAT, "kind": type(settings).__name__, "settings": _plain(settings), "contents": contents}
        # A start that produced nothing binds nobody.
        if any(path.is_dir() or path.stat().st_size for name in OUTPUTS for path in out.glob(name)):
            _compare(read_json(out / "settings.json"), now, settings)
        elif (out / "settings.json").exists() and "contents" not in read_json(out / "settings.json"):
            raise UserError(f"{out} already holds a settings.json that is not ours; choose another --out")
        write_json(out / "settings.json", now)
        for leftover in [*out.glob(".*.partial"), *out.glob("episodes/.*.partial")]:
            if leftover.is_file():
                leftover.unlink()

    try:
        ranks.on_rank_zero(enter)
        shown = " ".join(f"{name}={value}" for name, value in vars(settings).items() if value not in ("", ()))
        ranks.print(textwrap.fill(f"Settings: {shown}", 120, subsequent_indent="  ", break_on_hyphens=False))
        yield out
    finally:
        lock.release()


def _plain(settings: ModelFlags) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(settings).items()}


def _compare(before: dict[str, Any], now: dict[str, Any], settings: ModelFlags) -> None:
    check_format(before, settings.out)
    if before.get("kind") != now["kind"]:
        raise UserError(f"{settings.out} holds the output of another script; choose another --out")
    changes = []
    for field in dataclasses.fields(settings):
        name = field.name
        old, new = before["settings"].get(name, now["settings"][name]), now["settings"][name]
        if name in now["contents"] and name in before["contents"]:
            if before["contents"][name] != now["contents"][name]:
                changes.append(f"{dashed(name)} has other content" + (f" (it was {old})" if old != new else ""))
        elif old != new and not field.metadata["may_change"]:
            changes.append(f"{dashed(name)} was {old}, now {new}")
    if changes:
        raise UserError(f"{settings.out} holds a different run: {'; '.join(changes)}. Choose another --out")
