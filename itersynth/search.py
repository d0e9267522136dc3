"""Local search: BM25 over a corpus file, on SQLite's FTS5. The index is built once and reused."""

import functools
import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from tqdm import tqdm

from itersynth.errors import UserError
from itersynth.records import as_text, read_records
from itersynth.storage import FORMAT, atomic, file_digest

CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
MAX_TERMS = 64  # of one query

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE passages (title TEXT, url TEXT, text TEXT);
CREATE VIRTUAL TABLE terms USING fts5(title, text, content='', tokenize='porter unicode61');
"""
FINISH = """
CREATE INDEX by_title ON passages (title COLLATE NOCASE);
CREATE INDEX by_url ON passages (url) WHERE url != '';
INSERT INTO terms (terms) VALUES ('optimize');
"""
BEST = "SELECT bm25(terms, 2, 1) AS score, rowid FROM terms WHERE terms MATCH ? ORDER BY score, rowid LIMIT ?"


class Passage(NamedTuple):
    title: str
    url: str
    text: str


def segment(text: str, singles: bool = False) -> str:
    """Chinese has no spaces, so a run of it becomes overlapping pairs: 北京市 → 北京 京市.

    The index also takes the `singles`, so that a query of one character finds something.
    """

    def pairs(match: re.Match[str]) -> str:
        run = match[0]
        return f" {' '.join(run[i : i + 2] for i in range(max(1, len(run) - 1)))} {' '.join(run) * singles} "

    return re.sub(f"[{CJK}]+", pairs, unicodedata.normalize("NFKC", text))


def query_words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\W_]+", segment(text).lower())))[:MAX_TERMS]


def split_contents(contents: str) -> Passage:
    """FlashRAG's and Search-R1's form: a title, perhaps in quotes, a newline, and the passage."""
    title, newline, text = contents.partition("\n")
    return Passage(title.strip('"'), "", text) if newline else Passage("", "", contents)


def read_corpus(path: Path) -> Iterator[Passage]:
    for row, record in read_records(path, ("text", "contents")):
        title, url = as_text(record.get("title")), as_text(record.get("url"))
        if "text" in record:
            yield Passage(title, url, as_text(record["text"]))
        elif "contents" in record:
            contents = as_text(record["contents"])
            yield Passage(title, url, contents) if title else split_contents(contents)._replace(url=url)
        else:
            raise UserError(f"{path}, row {row}: no text or contents; the columns are {', '.join(record)}")


def build_index(corpus: Path, folder: Path) -> Path:
    """The index of this corpus. It is named by the corpus's content, so an edited file gets a new one."""
    path = folder / f"{file_digest(corpus)[:24]}-v{FORMAT}.sqlite"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):  # one rank builds; the others wait here, then find it
        if not path.exists():
            with atomic(path) as scratch, closing(sqlite3.connect(scratch)) as db:
                db.executescript(SCHEMA)
                row = 0
                for row, passage in enumerate(tqdm(read_corpus(corpus), "indexing", delay=2, leave=False), 1):
                    db.execute("INSERT INTO passages (rowid, title, url, text) VALUES (?, ?, ?, ?)", (row, *passage))
                    indexed = segment(passage.title, singles=True), segment(passage.text, singles=True)
                    db.execute("INSERT INTO terms (rowid, title, text) VALUES (?, ?, ?)", (row, *indexed))
                if not row:
                    raise UserError(f"{corpus}: holds no passages")
                db.executescript(FINISH)
    return path


class Index:
    def __init__(self, path: Path) -> None:
        self.db = sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False)
        try:
            self.size: int = self.db.execute("SELECT max(rowid) FROM passages").fetchall()[0][0]
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path}: {error}; delete it, and it is built again") from None
        self.frequency = functools.lru_cache(2**16)(self._frequency)
        self.search = functools.lru_cache(2**12)(self._search)

    def _frequency(self, term: str) -> int:
        return int(self.db.execute("SELECT count(*) FROM terms WHERE terms MATCH ?", (term,)).fetchall()[0][0])

    def _search(self, query: str, count: int) -> list[Passage]:
        # Each word goes in quotes, so that nothing in a query is FTS5 syntax.
        words = query_words(query)
        terms = sorted(filter(self.frequency, (f'"{word}"' for word in words)), key=self.frequency)
        if not terms:
            return []
        # Scoring every passage that says "city" is what makes BM25 slow. So the rarest terms choose the
        # candidates, and the others only add to their scores. A term in half of all passages weighs nothing.
        rare, common, candidates = terms[:1], [], self.frequency(terms[0])
        for term in terms[1:]:
            candidates += self.frequency(term)
            if candidates <= max(1000, self.size // 25):
                rare.append(term)
            elif self.frequency(term) < self.size / 2:
                common.append(term)
        scored = self.db.execute(BEST, (" OR ".join(rare), count)).fetchall()
        if common:
            scored += self.db.execute(BEST, (f"({' OR '.join(rare)}) AND ({' OR '.join(common)})", count)).fetchall()
        rows = list(dict.fromkeys(row for _, row in sorted(scored)))[:count]
        return [passage for row in rows for passage in self._passages("rowid = ?", row)]

    def document(self, address: str) -> list[Passage]:
        """Every passage with this URL or, failing that, this title."""
        by_url = self._passages("url = ? AND url != ''", address)
        return by_url or self._passages("title = ? COLLATE NOCASE AND title != ''", address)

    def _passages(self, condition: str, value: object) -> list[Passage]:
        rows = self.db.execute(f"SELECT * FROM passages WHERE {condition} ORDER BY rowid LIMIT 1000", (value,))
        return [Passage(*row) for row in rows]
