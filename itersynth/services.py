"""HTTP for every outside service: one limit on concurrency, timeouts, bounded retries, and counts."""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import requests
import urllib3
from requests.adapters import HTTPAdapter

from itersynth.errors import Outage, ServiceDown, UserError

T = TypeVar("T")
MAX_REPLY = 2**25  # bytes
FIRST_WAIT = 0.5  # seconds before the first retry; each later wait is twice as long
NO_CREDIT = re.compile("insufficient_quota|not enough credits|insufficient.?balance", re.IGNORECASE)


class Rejected(ServiceDown):
    """The service turned down this one request. Trying again won't help, but the caller may know what it means."""

    def __init__(self, service: str, status: int, text: str) -> None:
        super().__init__(f"{service} answered {status}: {text}")
        self.status, self.text = status, text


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
        self.timeout, self.retries = timeout, retries
        self.threads = ThreadPoolExecutor(concurrency)  # its size is the limit
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(pool_maxsize=concurrency))
        self.counts: Counter[str] = Counter()

    async def call(self, service: str, url: str, read: Callable[[Any], T], patience: float = 60, **request: Any) -> T:
        """POST `json`, or else GET, and `read` the reply's JSON. A reply that `read` can't use counts as a failure."""
        timeout = min(self.timeout, patience)
        for attempt in range(self.retries + 1):
            self.counts[f"{service}_requests"] += 1
            wait = min(FIRST_WAIT * 2**attempt, 60) * random.uniform(0.75, 1.25)
            try:
                sending = self.threads.submit(self._send, service, url, timeout, request)
                status, retry_after, text = await asyncio.wrap_future(sending)
                if status == 200:
                    return read(json.loads(text))
                problem = f"status {status}: {text}"
            except requests.exceptions.InvalidURL:
                raise UserError(f"{service}: {url} is not a valid URL") from None
            except (OSError, urllib3.exceptions.HTTPError, RecursionError) as error:
                problem = f"{type(error).__name__}: {error}"
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"unusable reply ({error!r})"
            else:
                if status in (401, 402, 403) or NO_CREDIT.search(text):
                    raise Outage(f"{service} refuses; check its key, credit and settings: {redact(problem)}")
                if status < 500 and status not in (408, 409, 429):
                    raise Rejected(service, status, redact(text))
                with suppress(urllib3.exceptions.InvalidHeader):
                    wait = min(urllib3.Retry().parse_retry_after(retry_after), 300)
            if attempt < self.retries:
                await asyncio.sleep(wait)
        raise ServiceDown(f"{service} failed {self.retries + 1} times; last with {redact(problem)}")

    def _send(self, service: str, url: str, timeout: float, request: dict[str, Any]) -> tuple[int, str, str]:
        method, deadline, body = "POST" if "json" in request else "GET", time.monotonic() + timeout, bytearray()
        # No redirects: they would carry the key to an address that the user never named.
        with self.session.request(method, url, timeout=timeout, stream=True, allow_redirects=False, **request) as reply:
            while chunk := reply.raw.read1(2**16, decode_content=True):
                body += chunk
                if len(body) > MAX_REPLY:
                    raise Rejected(service, 413, f"a reply over the limit of {MAX_REPLY >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no whole reply within {timeout:g} s")
            return reply.status_code, reply.headers.get("Retry-After", ""), body.decode(errors="replace")
