"""Tool replies and verdicts on disk, shared by ranks and runs, so that nothing is paid for twice.

Each entry is a file of its own, renamed into place: unlike one database with many writers, that is safe on NFS.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from itersynth.errors import ServiceDown
from itersynth.storage import FORMAT, check_format, digest, ignore_in_git, read_json, write_json

T = TypeVar("T")


class Cache:
    def __init__(self, folder: Path, mode: str, counts: Counter[str]) -> None:
        """`mode` is on, off or replay."""
        self.folder, self.mode, self.counts = folder, mode, counts
        self.pending: dict[str, asyncio.Future[Any]] = {}
        self.open_locks = asyncio.Semaphore(256)  # each is a file descriptor

    async def fetch(self, kind: str, request: object, produce: Callable[[], Awaitable[T]]) -> T:
        """The reply to `request`. Equal requests that arrive together cost one, even with the cache off."""
        key = digest(kind, request)
        if joined := key in self.pending:
            pending = self.pending[key]
        else:
            pending = self.pending[key] = asyncio.ensure_future(self._fetch(kind, key, produce))
            pending.add_done_callback(lambda _: self.pending.pop(key))
        reply: T = await asyncio.shield(pending)
        self.counts[f"{kind}_cache_hits"] += joined
        return reply

    async def _fetch(self, kind: str, key: str, produce: Callable[[], Awaitable[Any]]) -> Any:
        if self.mode == "off":
            return await produce()
        path = self.folder / kind / key[:2] / f"{key}.json"
        while not path.exists():
            if self.mode == "replay":
                raise ServiceDown(f"--cache replay: this {kind} request is not in {self.folder}")
            ignore_in_git(self.folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock"))
            async with self.open_locks:
                with suppress(Timeout), lock.acquire(blocking=False):
                    if not path.exists():
                        reply = await produce()  # a failure is raised past this point, and so is never stored
                        await asyncio.to_thread(write_json, path, {"format": FORMAT, "reply": reply})
                        Path(lock.lock_file).unlink(missing_ok=True)
                        return reply
            await asyncio.sleep(0.05)  # another rank is asking the same
        entry = read_json(path)
        check_format(entry, path)
        self.counts[f"{kind}_cache_hits"] += 1
        return entry["reply"]
