"""Search engines and the page reader.

We never fetch a model-chosen URL ourselves: Jina Reader does.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from itersynth.files.errors import Rejected, UserError
from itersynth.files.records import as_text
from itersynth.files.text import CJK
from itersynth.services.cache import Cache
from itersynth.services.corpus import Passage, as_passage
from itersynth.services.http import Services, api_key

MAX_PAGE = 2**21  # characters kept of a page, before extraction
KNOWN_QUERY = "encyclopedia"  # every working engine finds something for it
NOT_SEARCHED = Passage("Not searched", "", "the engine does not take this query.")
# The reader's statuses for one page: no such host, too many failures, too large, timed out, barred.
PAGE_FAILED = (400, 403, 413, 422, 451)


@dataclass
class Web:
    engine: str  # serper, searxng or retriever
    url: str
    reader_url: str
    results: int
    services: Services
    cache: Cache

    def __post_init__(self) -> None:
        self.offers = ["search"] if self.engine == "retriever" else ["search", "visit", "scholar"]
        if self.engine == "serper":
            self.url = self.url or "https://google.serper.dev"
            if self.cache.mode != "replay" and not api_key("SERPER_API_KEY"):
                raise UserError("--search serper needs SERPER_API_KEY in the environment")
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise UserError(
                f"--search {self.engine} needs --search-url, such as http://localhost:8000"
            )

    async def check(self, visits: bool) -> None:
        await self.search(KNOWN_QUERY, False, fresh=True)
        if visits:
            await self.read("https://example.com", fresh=True)

    async def search(self, query: str, scholar: bool, fresh: bool = False) -> list[Passage]:
        """`fresh` goes past the cache, to learn whether the service works."""
        path = "search"
        headers = {}
        request: dict[str, Any]
        read: Callable[[Any], list[Passage]]

        if self.engine == "serper":
            chinese = re.search(f"[{CJK}]", query)
            locale = {"gl": "cn", "hl": "zh-cn"} if chinese else {"gl": "us", "hl": "en"}
            path = "scholar" if scholar else "search"
            request = {"json": {"q": query} | locale}
            read = _serper
            headers = {"X-API-KEY": api_key("SERPER_API_KEY")}
        elif self.engine == "searxng":
            # SearXNG takes a word that starts with one of these as a command: an engine, a
            # language, a timeout.
            query = re.sub(r"(?<!\S)[!:<]+", "", query)
            params = {"q": query, "format": "json"} | ({"categories": "science"} if scholar else {})
            request = {"params": params}
            read = _searxng
        else:
            body = {"queries": [query], "topk": self.results, "return_scores": True}
            path = "retrieve"
            request = {"json": body}
            read = _retriever

        if not query.strip():
            return []
        url = f"{self.url.rstrip('/')}/{path}"

        async def send() -> list[Passage]:
            try:
                return await self.services.call("search", url, read, headers=headers, **request)
            except EnginesDown:
                # SearXNG may list one suspended engine for days. It is an outage only if nothing
                # can be found.
                known = {"params": request["params"] | {"q": KNOWN_QUERY}}
                await self.services.call("search", url, _searxng_must_find, **known)
                return await self.services.call("search", url, _searxng_hits, **request)
            except Rejected as error:
                if fresh or "query" not in error.text.lower():
                    raise
                # The fault is the model's, and it can rephrase: Serper's free plan bars some
                # operators, for one.
                return [NOT_SEARCHED]

        def lasts(hits: list[list[str]]) -> bool:
            # A retriever is the user's own and costs nothing, and its corpus can change behind the
            # same URL.
            return self.engine != "retriever" and bool(hits) and tuple(hits[0]) != NOT_SEARCHED

        hits = await (send() if fresh else self.cache.fetch("search", [url, request], send, lasts))
        return [Passage(*hit) for hit in hits]

    async def read(self, address: str, fresh: bool = False) -> list[Passage]:
        """A page as text. One that is dead or barred is an ordinary observation, and says so."""
        if not re.match(r"https?://[^\s/]", address):
            return [Passage("", address, "Not read: this is not an http or https URL.")]
        target = quote(address.split("#")[0], "%/:?=&+,;@~()")

        # A ../ step would climb out of the target, and into the reader's own paths.
        target = re.sub(r"(?i)(?<=/)(\.|%2e){1,2}(?=/|$|\?)", "", target)
        reader = self.reader_url.rstrip("/")
        key = api_key("JINA_API_KEY")
        url = f"{reader}/{target.replace('%', '%25')}"  # the reader decodes its target once
        headers = {"Accept": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"

        async def send() -> Passage:
            try:
                return await self.services.call("visit", url, _jina, patience=120, headers=headers)
            except Rejected as error:
                if fresh or error.status not in PAGE_FAILED:
                    raise
                return Passage("", address, f"Not read: the reader answered {error.status}.")

        if fresh:
            return [await send()]
        page = await self.cache.fetch("visit", url, send, _was_read, formerly=f"{reader}/{target}")
        return [Passage(*page)]


def _was_read(page: list[str]) -> bool:
    text = Passage(*page).text
    return bool(text) and not re.match(r"(?i)Not read: |\([^)]*captcha", text)


def _serper(reply: Any) -> list[Passage]:
    def details(hit: Any) -> str:
        cited = hit.get("citedBy") and f"cited by {hit['citedBy']}"
        parts = [hit.get(name) for name in ("date", "publicationInfo", "year", "snippet", "pdfUrl")]
        return " · ".join(as_text(part) for part in [*parts, cited] if part)

    return [
        Passage(as_text(h.get("title")), as_text(h.get("link")), details(h))
        for h in reply.get("organic") or []
    ]


class EnginesDown(Exception):
    """SearXNG found nothing, and some of its engines did not answer."""


def _searxng(reply: Any) -> list[Passage]:
    if not reply["results"] and reply.get("unresponsive_engines"):
        raise EnginesDown
    return _searxng_hits(reply)


def _searxng_must_find(reply: Any) -> None:
    if not reply["results"]:  # an outage, though the status is 200
        raise ValueError(f"engines are down: {reply.get('unresponsive_engines')}")


def _searxng_hits(reply: Any) -> list[Passage]:
    return [
        Passage(*(as_text(hit.get(name)) for name in ("title", "url", "content")))
        for hit in reply["results"]
    ]


def _retriever(reply: Any) -> list[Passage]:
    return [as_passage(hit.get("document", hit)) for hit in reply["result"][0]]


def _jina(reply: Any) -> Passage:
    page = reply["data"]
    text = as_text(page.get("content"))[:MAX_PAGE]
    warning = as_text(page.get("warning"))
    if "returned error" in warning:  # the target's 404 arrives as a 200
        text = f"Not read: {warning}"
    elif "captcha" in warning.lower():  # only the reader's guess, so the text stays
        text = f"({warning}) {text}"
    return Passage(as_text(page.get("title")), as_text(page.get("url")), text)
