"""A run's folder: one job at a time, and only ever the same run."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from itersynth import __version__
from itersynth.distributed import Ranks
from itersynth.episode import Question
from itersynth.files.card import model_digest
from itersynth.files.errors import UserError
from itersynth.files.flags import dashed, is_own
from itersynth.files.storage import (
    FORMAT,
    check_format,
    digest,
    ignore_in_git,
    read_json,
    write_json,
)
from itersynth.run.fingerprint import running
from itersynth.run.first_release import check_rubric_share
from itersynth.run.pieces import stored
from itersynth.settings import ModelFlags

RESULTS = """episodes.jsonl .episodes.sorting verdicts.jsonl summary.json selected.jsonl report.html
    metrics.jsonl episodes held-out checkpoints final adapter""".split()
HOUSEKEEPING = "settings.json tensorboard .cost .lock .episodes.lock .*.partial".split()

Record = dict[str, Any]  # a settings.json


def stored_settings(settings: ModelFlags) -> dict[str, Any]:
    return {name: stored(value) for name, value in vars(settings).items()}


def has_pieces(settings: ModelFlags) -> bool:
    return is_own(list(stored_settings(settings).values()))


def questions_digest(questions: Sequence[Question], columns: bool) -> str:
    """The other `columns` should count only if the run has a piece that could read them."""
    return digest([question if columns else question[:4] for question in questions])


@contextmanager
def lock_run_folder(
    settings: ModelFlags,
    ranks: Ranks,
    fingerprints: dict[str, str],
    carry_over: Callable[[Record], set[str]] = lambda before: set(),
) -> Iterator[Path]:
    """Hold --out for this run. A setting with a fingerprint must match in that, not in its name.

    `carry_over` is shown the run so far, and names further settings that may change.
    """
    out = Path(settings.out)
    plain = stored_settings(settings)
    pieces = {name: getattr(settings, name) for name in plain if is_own(plain[name])}
    now: Record = {
        "format": FORMAT,
        "version": __version__,
        "kind": type(settings).__name__,  # so a script's settings class must keep its name
        "settings": plain,
    }

    lock = FileLock(out / ".lock")  # the system releases it however the process ends
    with running(pieces) as own, ExitStack() as at_the_end:
        at_the_end.callback(lock.release)
        now["contents"] = fingerprints | own | {"model": model_digest(settings.model)}
        ranks.on_rank_zero(_enter, settings, lock, now, carry_over)

        shown = [f"{name}={value}" for name, value in plain.items() if value not in ("", [], None)]
        text = "Settings: " + " ".join(shown)
        ranks.print(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False))
        yield out


def _enter(
    settings: ModelFlags, lock: FileLock, now: Record, carry_over: Callable[[Record], set[str]]
) -> None:
    out = Path(settings.out)
    path = out / "settings.json"
    results = [out / name for name in RESULTS if (out / name).exists()]
    if results and not path.exists():
        raise UserError(f"this run would overwrite {results[0]}; choose another --out")
    if path.exists() and "contents" not in read_json(path):
        raise UserError(f"{path} is not ours; choose another --out")

    ignore_in_git(out, [f"/{name}" for name in RESULTS + HOUSEKEEPING])
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another job is using {out}") from None

    # A start that produced nothing binds nobody.
    if any(result.is_dir() or result.stat().st_size for result in results):
        before = read_json(path)
        check_format(before, out)
        if before.get("kind") != now["kind"]:
            raise UserError(f"{out} holds the output of another script; choose another --out")
        check_rubric_share(before, path)
        if changes := "; ".join(_changes(before, now, settings, carry_over(before))):
            raise UserError(f"{out} holds a different run: {changes}. Choose another --out")

    write_json(path, now)
    for folder in ("", "episodes", "held-out"):
        for leftover in filter(Path.is_file, (out / folder).glob(".*.partial")):
            leftover.unlink()


def _changes(before: Record, now: Record, settings: ModelFlags, free: set[str]) -> Iterator[str]:
    for field in dataclasses.fields(settings):
        name = field.name
        # A setting that is newer than the run had, in effect, its default.
        old = before["settings"].get(name, field.default)
        new = now["settings"][name]
        if name in free or field.metadata["may_change"]:
            continue

        if name in now["contents"] and name in before["contents"]:
            if before["contents"][name] != now["contents"][name]:
                yield f"{dashed(name)} has other content" + f" (it was {old})" * (old != new)
        elif old != new:
            yield f"{dashed(name)} was {old}, now {new}"
