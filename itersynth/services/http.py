"""HTTP for every outside service: limits on concurrency, timeouts, retries and counts."""

import asyncio
import json
import os
import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from itersynth.files.errors import Outage, Rejected, Unreachable, UserError
from itersynth.services.cost import Cost

T = TypeVar("T")
MAX_REPLY = 2**25  # bytes
FIRST_WAIT = 0.5  # seconds before the first retry; each later wait is twice as long
NO_CREDIT = re.compile("insufficient_quota|not enough credits|insufficient.?balance", re.IGNORECASE)
PASSING = re.compile("rate.?limit|overload|server.?error|time.?out|unavailable", re.IGNORECASE)
# llama.cpp answers 500 when a chat template refuses the messages, which no retry will change.
TEMPLATE = re.compile("role not supported|roles must alternate", re.IGNORECASE)
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")


def api_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise UserError(f"{variable} holds a space or another character that no key has")
    return key


def redact(text: str) -> str:
    """Servers quote a bad key back in their errors."""
    for name, value in os.environ.items():
        if name.endswith("_API_KEY") and len(value.strip()) > 3:
            text = text.replace(value.strip(), f"[{name}]")
    return " ".join(text.split())[:400]


class Services:
    def __init__(self, concurrency: int, timeout: float, retries: int) -> None:
        self.timeout = timeout
        self.retries = retries
        # A limit for each service, so that no search waits behind verdicts that nobody needs yet.
        self.slots: dict[str, Any] = defaultdict(lambda: asyncio.Semaphore(concurrency))
        self.working: set[str] = set()  # the services that have answered once, and so took our key
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(pool_maxsize=concurrency))
        self.counts = Cost()

    async def call(
        self, service: str, url: str, read: Callable[[Any], T], patience: float = 60, **request: Any
    ) -> T:
        """POST `json`, or else GET, and `read` the reply's JSON.

        `read` raises ValueError for a reply that is worth another try, as a wrong shape is not.
        """
        timeout = min(self.timeout, patience)
        for attempt in range(self.retries + 1):
            wait = min(FIRST_WAIT * 2**attempt, 60) * random.uniform(0.75, 1.25)
            try:
                async with self.slots[service]:
                    self.counts[f"{service}_requests"] += 1
                    status, retry_after, text = await _within(
                        timeout, self._send, service, url, timeout, request
                    )
                if status == 200:
                    status, reply = _opened(text)
                if status == 200:
                    self.working.add(service)
                    return read(reply)
                problem = f"status {status}: {text}"
            except requests.exceptions.InvalidURL:
                raise UserError(f"{service}: {url} is not a valid URL") from None
            except (OSError, urllib3.exceptions.HTTPError, RecursionError) as error:
                problem = f"{type(error).__name__}: {error}"
            except ValueError as error:
                problem = f"unusable reply ({error})"
            except (LookupError, TypeError, AttributeError) as error:
                said = redact(f"({error!r}): {text}")
                raise Unreachable(f"{service} sent a reply of the wrong shape {said}") from None
            else:
                self._stop_if_hopeless(service, status, text)
                with suppress(urllib3.exceptions.InvalidHeader):
                    wait = min(urllib3.Retry().parse_retry_after(retry_after), 300)

            if attempt < self.retries:
                await asyncio.sleep(wait)
        raise Unreachable(f"{service} failed {self.retries + 1} times; last with {redact(problem)}")

    def _stop_if_hopeless(self, service: str, status: int, text: str) -> None:
        # Once the key has worked, a 403 is about one request: a content filter, or a barred page.
        bad_key = status == 401 or (status == 403 and service not in self.working)
        # DashScope says "quota" of its limit for each minute too, and links to that limit.
        no_credit = status == 402 or (NO_CREDIT.search(text) and "#token-limit" not in text)
        if bad_key or no_credit:
            key = "key" if service in ("search", "visit") else f"key ({service.upper()}_API_KEY)"
            said = redact(f"status {status}: {text}")
            raise Outage(f"{service} refuses; check its {key}, credit and settings: {said}")
        if (status < 500 and status not in (408, 409, 429)) or TEMPLATE.search(text):
            raise Rejected(service, status, redact(text))

    def _send(
        self, service: str, url: str, timeout: float, request: dict[str, Any]
    ) -> tuple[int, str, str]:
        method = "POST" if "json" in request else "GET"
        deadline = time.monotonic() + timeout
        body = bytearray()

        # To a proxy, a loopback address means the proxy's own machine.
        if LOOPBACK.fullmatch(host := urlsplit(url).hostname or ""):
            request = request | {"proxies": {"no_proxy": host}}

        # No redirects: they would carry the key to an address that the user never named.
        with self.session.request(
            method, url, timeout=timeout, stream=True, allow_redirects=False, **request
        ) as reply:
            while chunk := reply.raw.read1(2**16, decode_content=True):
                body += chunk
                if len(body) > MAX_REPLY:
                    raise Rejected(service, 413, f"a reply over the limit of {MAX_REPLY >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError  # nobody waits for it any more

        text = body.decode(errors="replace")
        return reply.status_code, reply.headers.get("Retry-After", ""), text


def _opened(text: str) -> tuple[int, Any]:
    """The true status of a 200, and its JSON. A gateway may send its error inside one."""
    if re.match(r"\s*(<|data:|event:)", text):  # but cut-off JSON is worth another try
        raise TypeError("a page or a stream, and not JSON")
    reply = json.loads(text)
    if not (isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error")):
        return 200, reply

    code = re.search(r'"code": ?"?([45]\d\d)\b', text)
    return int(code[1]) if code else 503 if PASSING.search(text) else 400, reply


async def _within(seconds: float, work: Callable[..., T], *arguments: Any) -> T:
    """Wait so long for `work`, in a thread that nobody joins: a server can trickle for ever."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), seconds)
    except TimeoutError:
        if result.done():  # it came in time, while our loop stood still for a checkpoint
            return result.result()
        raise TimeoutError(f"no whole reply within {seconds:g} s") from None
