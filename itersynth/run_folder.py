"""A run's folder: one job at a time, and only ever the same run."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from itersynth.card import model_digest
from itersynth.distributed import Ranks
from itersynth.episode import SPOOL
from itersynth.errors import UserError
from itersynth.flags import dashed
from itersynth.settings import ModelFlags
from itersynth.storage import FORMAT, check_format, ignore_in_git, read_json, write_json

RESULTS = [
    *("episodes.jsonl", SPOOL, "verdicts.jsonl", "summary.json", "selected.jsonl", "report.html"),
    *("metrics.jsonl", "episodes", "held-out", "checkpoints", "final"),
]
HOUSEKEEPING = ["settings.json", "tensorboard", ".cost", ".lock", ".episodes.lock", ".*.partial"]


@contextmanager
def lock_run_folder(
    settings: ModelFlags,
    ranks: Ranks,
    fingerprints: Mapping[str, str],
    carry_over: Callable[[dict[str, Any]], set[str]] = lambda before: set(),
) -> Iterator[Path]:
    """Hold --out for this run. For a setting that names a file, its fingerprint must match, and not the path.

    `carry_over` is shown the settings.json of the run so far, and names further settings that may change.
    """
    out = Path(settings.out)
    lock = FileLock(out / ".lock")  # the system releases it however the process ends

    def enter() -> None:
        if not (out / "settings.json").exists() and (found := [name for name in RESULTS if (out / name).exists()]):
            raise UserError(f"{out} already holds {found[0]}, which this run would overwrite; choose another --out")
        ignore_in_git(out, [f"/{name}" for name in RESULTS + HOUSEKEEPING])
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another job is using {out}") from None
        contents = {**fingerprints, "model": model_digest(settings.model)}
        # "kind" is stored, so a script's settings class must keep its name.
        now = {"format": FORMAT, "kind": type(settings).__name__, "settings": _plain(settings), "contents": contents}
        # A start that produced nothing binds nobody.
        if any(path.is_dir() or path.stat().st_size for name in RESULTS for path in out.glob(name)):
            before = read_json(out / "settings.json")
            check_format(before, out)
            if before.get("kind") != now["kind"]:
                raise UserError(f"{out} holds the output of another script; choose another --out")
            _compare(before, now, settings, carry_over(before))
        elif (out / "settings.json").exists() and "contents" not in read_json(out / "settings.json"):
            raise UserError(f"{out} already holds a settings.json that is not ours; choose another --out")
        write_json(out / "settings.json", now)
        for leftover in [*out.glob(".*.partial"), *out.glob("episodes/.*.partial"), *out.glob("held-out/.*.partial")]:
            if leftover.is_file():
                leftover.unlink()

    try:
        ranks.on_rank_zero(enter)
        shown = " ".join(f"{name}={value}" for name, value in vars(settings).items() if value not in ("", ()))
        ranks.print(textwrap.fill(f"Settings: {shown}", 120, subsequent_indent="  ", break_on_hyphens=False))
        yield out
    finally:
        lock.release()


def from_first_release(before: dict[str, Any]) -> bool:
    return "shuffle" not in before["settings"]  # a setting that 0.1.0 did not have


def read_anew(settings: ModelFlags, before: dict[str, Any]) -> set[str]:
    """Release 0.1.0 misread some files of questions, so its fingerprint of one can differ though the file does not."""
    if not from_first_release(before):
        return set()
    old, new = before["settings"], vars(settings)
    started = Path(settings.out, "settings.json").stat().st_mtime
    files = [name for name in ("data", "eval_data") if name in new]
    if all(old[name] == new[name] and (not new[name] or Path(new[name]).stat().st_mtime <= started) for name in files):
        return set(files)
    return set()


def _plain(settings: ModelFlags) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(settings).items()}


def _compare(before: dict[str, Any], now: dict[str, Any], settings: ModelFlags, free: set[str]) -> None:
    changes = []
    for field in dataclasses.fields(settings):
        name = field.name
        if name in free:
            continue
        # A setting that is newer than the run had, in effect, its default.
        old, new = before["settings"].get(name, field.default), now["settings"][name]
        if name in now["contents"] and name in before["contents"]:
            if before["contents"][name] != now["contents"][name]:
                changes.append(f"{dashed(name)} has other content" + (f" (it was {old})" if old != new else ""))
        elif old != new and not field.metadata["may_change"]:
            changes.append(f"{dashed(name)} was {old}, now {new}")
    if changes:
        raise UserError(f"{settings.out} holds a different run: {'; '.join(changes)}. Choose another --out")
