"""A dataclass as a command line, and a fault as one line. Nothing here imports torch: --help is instant."""

import argparse
import dataclasses
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar, cast

from itersynth.errors import ServiceDown, UserError

T = TypeVar("T")


def flag(
    default: T,
    about: str,
    *,
    choices: Collection[str] | None = None,
    low: float | None = 0,
    high: float = math.inf,
    may_change: bool = False,
) -> T:
    """A setting. A tuple takes several values; `may_change` lets it differ when a run is resumed.

    With no `about`, --help leaves it out.
    """
    metadata = {
        "about": about,
        "choices": choices,
        "low": -math.inf if low is None else low,
        "high": high,
        "may_change": may_change,
    }
    return cast(T, dataclasses.field(default=default, metadata=metadata))


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def parse_flags(settings: Any, about: str | None, several: Sequence[str] = ()) -> dict[str, Any]:
    """The flags that were given, and only those. The ones named in `several` take more than one value here."""
    parser = _Parser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
    if hasattr(settings, "model"):
        parser.epilog = "The model's itersynth.json replaces the [defaults], as tiny's does. A run prints what it uses."
    fields = {field.name: field for field in dataclasses.fields(settings)}
    for owner in settings.__mro__[:-1]:  # a script's own flags first, then a group for each base class
        group = parser.add_argument_group(owner.__name__.removesuffix("Flags").lower())
        for name in [name for name in vars(owner).get("__annotations__", {}) if name in fields]:
            field = fields.pop(name)
            default, choices = field.default, field.metadata["choices"]
            options: dict[str, Any] = {"choices": choices, "metavar": None if choices else name.split("_")[-1].upper()}
            if isinstance(default, bool):
                options = {"action": argparse.BooleanOptionalAction}
            elif isinstance(default, tuple):
                options["nargs"], default = "+", " ".join(default)
            else:
                options |= {"type": type(default), "nargs": "+" if name in several else None}
            about = field.metadata["about"]
            text = about + (f" [{default}]" if default != "" else "") if about else argparse.SUPPRESS
            group.add_argument(dashed(name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options)
    given = vars(parser.parse_args())
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    check_values(settings, {name: value for name, value in given.items() if name not in several})
    return given


def check_values(settings: Any, values: dict[str, Any], source: str = "") -> None:
    """The same rules for a value, whether a flag, a card or a program gives it."""
    for field in dataclasses.fields(settings):
        if field.name not in values:
            continue
        value, kind = values[field.name], type(field.default)
        low, high, choices = field.metadata["low"], field.metadata["high"], field.metadata["choices"]
        said = f"{source}{dashed(field.name)} is {value!r}, but must be"
        if not issubclass(type(value), {bool: bool, int: Integral, float: Real}.get(kind, object)):
            raise UserError(f"{said} of type {kind.__name__}")
        if kind in (int, float) and not (low <= value <= high and abs(value) != math.inf):
            raise UserError(f"{said} from {low:g} to {high:g}")
        if choices and value not in list(choices):
            raise UserError(f"{said} one of {', '.join(choices)}")


@contextmanager
def interruptible() -> Iterator[None]:
    """For long work that has a scratch file to remove: in here, Ctrl-C unwinds before it ends the process."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def run_script(main: Callable[[], None]) -> None:
    # Ctrl-C ends the process at once, as SIGTERM does, even inside a collective. Every write survives that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Huge pages for torch's CPU tensors. Faulting a fresh one in, 4 KiB at a time, can cost more than computing it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return main()
    except (UserError, ServiceDown) as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ModuleNotFoundError as error:
        cause = f"this needs the {error.name} package: pip install {error.name}"
    sys.stdout.flush()
    print("error:", " ".join(cause.split()), file=sys.stderr, flush=True)
    os._exit(1)  # without waiting for requests in flight, or for the other ranks
