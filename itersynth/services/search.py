"""Local search: BM25 over a corpus.

SQLite's FTS5 stems and stores the words; the index is built once.
"""

import asyncio
import functools
import math
import re
import sqlite3
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from itersynth.files.errors import UserError
from itersynth.files.flags import interruptible
from itersynth.files.storage import atomic, digest
from itersynth.files.text import CJK, fold
from itersynth.services.corpus import Passage, corpus_digest, read_corpus

VERSION = 2  # of the index; one of another version is built again from its corpus
MAX_TERMS = 512  # of one query
MAX_REMEMBERED = 2**24  # scores of a term in a passage that stay in memory, at 16 bytes each
# BM25's usual constants.
K1 = 1.2
B = 0.75
MIN_IDF = 1e-6  # the weight of a term that half of all passages have

TOKENIZER = "tokenize='porter unicode61 remove_diacritics 2'"
SCHEMA = f"""
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE passages (title TEXT, url TEXT, text TEXT);
CREATE TABLE lengths (words BLOB);
CREATE VIRTUAL TABLE terms USING fts5(title, text, content='', {TOKENIZER});
CREATE VIRTUAL TABLE counts USING fts5vocab(terms, row);
CREATE VIRTUAL TABLE occurrences USING fts5vocab(terms, instance);
"""
FINISH = """
CREATE INDEX by_title ON passages (title COLLATE NOCASE);
CREATE INDEX by_url ON passages (url) WHERE url != '';
INSERT INTO terms (terms) VALUES ('optimize');
"""
# FTS5 offers its stemmer only as a table: a query goes in, and its stems come out. Nothing in it is
# ever syntax.
STEMMER = f"""
PRAGMA temp_store = MEMORY;
CREATE VIRTUAL TABLE temp.query USING fts5(text, {TOKENIZER});
CREATE VIRTUAL TABLE temp.stems USING fts5vocab(query, instance);
"""
# A passage's row for each time that it has the term, and twice for its title. One string is far
# quicker than rows.
OCCURRENCES = """
SELECT group_concat(iif(col = 'title', doc || ',' || doc, doc)) FROM occurrences WHERE term = ?
"""


def words(text: str, singles: bool = False) -> list[str]:
    """Chinese has no spaces, so a run of it becomes overlapping pairs: 北京市 → 北京 京市.

    The index also takes the `singles`, so that a query of one character finds something.
    """

    def pairs(match: re.Match[str]) -> str:
        run = match[0]
        twos = [run[i : i + 2] for i in range(max(1, len(run) - 1))]
        return f" {' '.join(twos)} {' '.join(run) * singles} "

    return re.findall(r"[^\W_]+", re.sub(f"[{CJK}]+", pairs, fold(text)))


def query_words(text: str) -> list[str]:
    return list(dict.fromkeys(words(text)))[:MAX_TERMS]


def build_index(corpus: Path, folder: Path, *more: Path) -> Path:
    """The index of this corpus, and of any `more` with it.

    It is named by their content, so an edited file gets a new one.
    """
    name, *others = map(corpus_digest, [corpus, *more])
    path = folder / f"{(digest(name, others) if others else name)[:24]}-v{VERSION}.sqlite"
    folder.mkdir(parents=True, exist_ok=True)

    # Remove what a killed build left. One that is still running holds its lock.
    for leftover in folder.glob(".*.partial"):
        index = leftover.name[1:].rsplit(".", 2)[0]
        with suppress(Timeout), FileLock(folder / f"{index}.lock", timeout=0):
            leftover.unlink(missing_ok=True)

    with FileLock(f"{path}.lock"):  # one rank builds; the others wait here, then find it
        if not path.exists():
            try:
                with (
                    interruptible(),
                    atomic(path) as scratch,
                    closing(sqlite3.connect(scratch)) as db,
                ):
                    _fill(db, corpus, *more)
            except sqlite3.Error as error:
                raise UserError(
                    f"could not index {corpus} in {folder}: {error}; is the disk full?"
                ) from None
    return path


def _fill(db: sqlite3.Connection, *corpus: Path) -> None:
    db.executescript(SCHEMA)
    lengths = array("I")
    for row, passage in enumerate(tqdm(read_corpus(*corpus), "indexing", delay=2, leave=False), 1):
        title = words(passage.title, singles=True)
        text = words(passage.text, singles=True)
        db.execute(
            "INSERT INTO passages (rowid, title, url, text) VALUES (?, ?, ?, ?)", (row, *passage)
        )
        db.execute(
            "INSERT INTO terms (rowid, title, text) VALUES (?, ?, ?)",
            (row, " ".join(title), " ".join(text)),
        )
        lengths.append(len(title) + len(text))

    if not lengths:
        raise UserError(f"{corpus[0]}: holds no passages")
    db.execute("INSERT INTO lengths VALUES (?)", (lengths,))
    db.executescript(FINISH)


class Index:
    def __init__(self, path: Path) -> None:
        self.db = sqlite3.connect(
            f"{path.resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False
        )
        try:
            self.db.executescript(STEMMER)
            self.lengths = np.frombuffer(self._value("SELECT words FROM lengths"), np.uint32)
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path}: {error}; delete it, and it is built again") from None

        self.size = len(self.lengths)
        self.mean_length = self.lengths.mean()
        self.remembered: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.remembered_size = 0
        self.idf = functools.lru_cache(2**16)(self._idf)
        self.search = functools.lru_cache(2**12)(self._search)

    def _search(self, query: str, count: int) -> list[Passage]:
        terms = [term for term in self._stems(query) if self.idf(term)]
        common = [term for term in terms if self.idf(term) == MIN_IDF]
        scores = np.zeros(self.size)
        best = self._add_scores(scores, [term for term in terms if term not in common], count + 1)

        # Words such as "the" are the dearest to score, and all together add at most this. They only
        # break ties.
        reach = len(common) * MIN_IDF * (K1 + 1)
        if common and (len(best) <= count or (-np.diff(scores[best]) <= reach).any()):
            best = self._add_scores(scores, common, count)

        return [
            passage
            for place in best[:count]
            for passage in self._passages("rowid = ?", int(place) + 1)
        ]

    def _add_scores(self, scores: np.ndarray, terms: list[str], count: int) -> np.ndarray:
        """Add these terms to each passage's score, and return the best passages.

        Of equals, the earlier wins.
        """
        for term in terms:
            places, term_scores = self._term_scores(term)
            scores[places] += term_scores

        places = np.flatnonzero(scores)
        if len(places) > count:
            lowest = np.partition(scores[places], -count)[-count]
            places = places[scores[places] >= lowest]
        return places[np.argsort(-scores[places], kind="stable")[:count]]

    def _term_scores(self, term: str) -> tuple[np.ndarray, np.ndarray]:
        """The passages that have this term, and its score in each.

        Most of a query's words have come up before.
        """
        if term not in self.remembered:
            rows = np.fromstring(self._value(OCCURRENCES, term), np.int64, sep=",")
            places, tf = np.unique(rows - 1, return_counts=True)
            # BM25:  idf · tf · (k1 + 1) / (tf + k1 · (1 − b + b · length / mean length))
            damping = K1 * (1 - B + B * self.lengths[places] / self.mean_length)
            scores = self.idf(term) * tf * (K1 + 1) / (tf + damping)

            if self.remembered_size > MAX_REMEMBERED:
                self.remembered.clear()
                self.remembered_size = 0
            self.remembered[term] = places, scores
            # The arrays themselves take as much as 32 scores.
            self.remembered_size += len(places) + 32
        return self.remembered[term]

    def _idf(self, term: str) -> float:
        """0 for a term that no passage has."""
        n = self._value("SELECT total(doc) FROM counts WHERE term = ?", term)
        return max(MIN_IDF, math.log((self.size - n + 0.5) / (n + 0.5))) if n else 0.0

    def _stems(self, query: str) -> list[str]:
        self.db.execute("INSERT INTO query VALUES (?)", (" ".join(query_words(query)),))
        stems = [stem for (stem,) in self.db.execute("SELECT term FROM stems")]
        self.db.rollback()
        return stems

    def _value(self, statement: str, *values: object) -> Any:
        return self.db.execute(statement, values).fetchall()[0][0]

    def document(self, address: str) -> list[Passage]:
        """Every passage with this URL or, failing that, this title."""
        by_url = self._passages("url = ? AND url != ''", address)
        return by_url or self._passages("title = ? COLLATE NOCASE AND title != ''", address)

    def _passages(self, condition: str, value: object) -> list[Passage]:
        rows = self.db.execute(
            f"SELECT * FROM passages WHERE {condition} ORDER BY rowid LIMIT 1000", (value,)
        )
        return [Passage(*row) for row in rows]


class Corpus:
    """An index as the source of the search and visit tools."""

    offers = ["search", "visit"]

    def __init__(self, index: Index, results: int, overlap: bool) -> None:
        """With `overlap`, search runs beside decoding. Without it, episodes keep a fixed order."""
        self.index = index
        self.results = results
        self.thread = ThreadPoolExecutor(1) if overlap else None

    async def search(self, query: str, scholar: bool) -> list[Passage]:
        return await self._look_up(self.index.search, query, self.results)

    async def read(self, address: str) -> list[Passage]:
        return await self._look_up(self.index.document, address)

    async def _look_up(
        self, lookup: Callable[..., list[Passage]], *arguments: Any
    ) -> list[Passage]:
        if self.thread:
            return await asyncio.wrap_future(self.thread.submit(lookup, *arguments))
        return lookup(*arguments)
