"""A corpus's passages: from a file of them, from a folder of notes, or from questions' own."""

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from itersynth.files.errors import UserError
from itersynth.files.records import MAX_RECORD, as_text, lacking, read_records
from itersynth.files.storage import file_digest
from itersynth.run.evidence import pages
from itersynth.run.question_files import QUESTION_COLUMNS

TEXT_COLUMNS = ("text", "contents", "content", "passage", "body")
NOTES = (".md", ".markdown", ".txt", ".rst")
# Up to 1,000 characters, which end at the best break that their second half has: a paragraph, a
# sentence or a word.
PIECE = re.compile(
    r"(?s).{1,1000}\Z|.{500,1000}\n\n|.{500,999}(?:[.!?]\s|[。！？])|.{500,999}\s|.{1000}"
)


class Passage(NamedTuple):
    title: str
    url: str
    text: str


def as_passage(record: dict[str, Any]) -> Passage:
    column = next((name for name in TEXT_COLUMNS if name in record), None)
    if not column:
        raise LookupError(lacking("passage", TEXT_COLUMNS, record))

    title = as_text(record.get("title"))
    cell = record[column]
    text = " ".join(map(as_text, cell)) if isinstance(cell, list) else as_text(cell)
    # FlashRAG's and Search-R1's form: a title, perhaps in quotes, a newline, and the passage.
    if column.startswith("content") and not title and "\n" in text:
        title, _, text = text.partition("\n")
        title = title.strip('"')
    return Passage(title, as_text(record.get("url")), text)


def read_corpus(*paths: Path) -> Iterator[Passage]:
    seen: set[int] = set()  # many questions carry the same passage
    for path in paths:
        if path.is_dir():
            for name, text in _notes(path, Counter()):
                yield from _pieces(name, text)
            continue

        for passage, is_own in _passages(path):
            if not (is_own and hash(passage) in seen):
                yield passage
            if is_own:
                seen.add(hash(passage))


def _passages(path: Path) -> Iterator[tuple[Passage, bool]]:
    """Each, and whether it came with a question."""
    for row, record in read_records(path, (*TEXT_COLUMNS, *QUESTION_COLUMNS)):
        try:
            is_question = record.keys() & QUESTION_COLUMNS
            own = pages(record) if is_question else []
            for title, sentences in own:
                yield Passage(title, "", " ".join(map(as_text, sentences))), True
            # In a mixed set, some questions have no passage.
            if not own and (record.keys() & TEXT_COLUMNS or not is_question):
                yield as_passage(record), False
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path}, row {row}: {error}") from None


def has_own_passages(questions: Path) -> bool:
    return any(is_own for _, is_own in _passages(questions))


def corpus_digest(path: Path) -> str:
    if not path.is_dir():
        return file_digest(path)

    skipped: Counter[str] = Counter()
    total = hashlib.sha256()
    for name, text in _notes(path, skipped):
        total.update(f"{name}\0{text}\0".encode())
    if skipped:
        kinds = ", ".join(f"{count} {kind}" for kind, count in skipped.most_common(5))
        print(f"{path}: skipped {skipped.total()} files: {kinds}", file=sys.stderr)
    return total.hexdigest()


def _notes(folder: Path, skipped: Counter[str]) -> Iterator[tuple[str, str]]:
    """Each note's path inside the folder, and its text. What is hidden, as .git is, is left out."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in files if not name.startswith(".")):
            path = Path(parent, name)
            if path.suffix.lower() not in NOTES or not path.is_file():
                skipped[path.suffix.lower() or "without a suffix"] += 1
            elif path.stat().st_size > MAX_RECORD:
                skipped[f"over {MAX_RECORD >> 20} MiB"] += 1
            else:
                try:
                    yield as_text(path.relative_to(folder).as_posix()), path.read_text("utf-8-sig")
                except UnicodeDecodeError:
                    skipped["not in UTF-8"] += 1


def _pieces(name: str, text: str) -> Iterator[Passage]:
    """Each has its file's name as its title, and its path as its URL, which `visit` takes."""
    for piece in PIECE.findall(text):
        if piece.strip():
            yield Passage(Path(name).stem, name, piece.strip())
