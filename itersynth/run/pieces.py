"""A user's own pieces: fitting their functions in, and naming them."""

import asyncio
import functools
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from itersynth.episode import Episode
from itersynth.files.errors import ServiceDown, UserError
from itersynth.files.flags import OWN
from itersynth.files.records import as_text
from itersynth.files.storage import json_line
from itersynth.judge import Judge
from itersynth.services.corpus import Passage
from itersynth.services.http import redact

Async = Callable[..., Awaitable[Any]]


def as_async(function: Callable[..., Any], threads: Executor) -> Async:
    """A plain function may wait for a network, so it runs in a thread, beside the decoding."""

    @functools.wraps(function)
    async def call(*arguments: Any, **named: Any) -> Any:
        work = functools.partial(function, *arguments, **named)
        if inspect.iscoroutinefunction(function):
            result = work()
        else:
            result = asyncio.wrap_future(threads.submit(_never_stops, work))
        while inspect.isawaitable(result):
            result = await result
        return result

    return call


def _never_stops(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except StopIteration as error:  # a future can't carry this one, and would never finish
        raise RuntimeError("StopIteration") from error


def as_tool(function: Async, counts: Counter[str]) -> Async:
    """The model chooses the arguments, so an error is its observation, unless it is an outage."""

    @functools.wraps(function)
    async def call(**arguments: Any) -> str:
        try:
            result = await function(**arguments)
        except (ServiceDown, UserError):
            raise
        except Exception as error:
            counts[f"{function.__name__}_errors"] += 1
            result = redact(f"{type(error).__name__}: {error}")

        if isinstance(result, dict | list):
            result = json_line(result)
        return as_text(result) or "[no output]"

    return call


@dataclass
class OwnSearch:
    function: Async
    offers = ["search"]

    async def search(self, query: str, scholar: bool) -> list[Passage]:
        found = await self.function(query)
        try:
            hits = [{"text": hit} if isinstance(hit, str) else hit for hit in list.copy(found)]
            fields = [(hit.get("title"), hit.get("url"), hit["text"]) for hit in hits]
        except (TypeError, KeyError, AttributeError):
            expected = 'a list of strings, or of dicts with "text"'
            raise UserError(f"a search function returns {expected}, not {found!r:.80}") from None
        return [Passage(*map(as_text, hit)) for hit in fields]


@dataclass
class OwnJudge:
    """The stock judge, with a function in place of its outcome, its rubric, or both."""

    stock: Judge
    judge: Async | None
    turn_judge: Async | None

    async def outcome(self, episode: Episode) -> bool:
        if not self.judge:
            return await self.stock.outcome(episode)
        verdict = await self.judge(episode.question, episode.answer)
        if verdict not in (True, False):
            raise UserError(f"a judge returns True or False, not {verdict!r:.80}")
        return bool(verdict)

    async def rubric(self, episode: Episode, index: int) -> float | None:
        if not self.turn_judge:
            return await self.stock.rubric(episode, index)
        score = await self.turn_judge(episode.question, episode.turns[index])
        if score is not None and not -1 <= score <= 1:
            raise UserError(f"a turn_judge returns a score from -1 to 1, or None; not {score}")
        return score and float(score)


def stored(value: Any) -> Any:
    """A setting as it is saved: a piece is only a name."""
    if type(value) is tuple:
        return list(map(stored, value))
    if isinstance(value, str | int | float | None):
        return value
    return OWN + getattr(value, "__name__", type(value).__name__)
