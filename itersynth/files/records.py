"""Rows from the files that people bring: JSONL, JSON, CSV, TSV, xlsx and parquet."""

import ast
import bz2
import csv
import datetime
import gzip
import io
import itertools
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from itersynth.files.errors import UserError

MAX_RECORD = 2**24  # characters in a line or a cell
MAX_JSON = 2**31  # bytes in a .json file, which has to be parsed in one piece
HEADER_WITHIN = 20  # rows; a title or notes may stand above the header
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# NumPy prints a list without commas, and one inside a record as array([…], dtype=object). This
# finds such a wrapper, or else a string or a closing bracket, and the gap before the next item.
NUMPY = re.compile(
    r"""\barray(?=\()|,\s*dtype=[^()]*+"""
    r"""|('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[})])(\s*(?=['"{]|array\())?"""
)

Rows = Iterator[tuple[int, dict[str, Any]]]  # (row number, record)


class Written(float):
    """A number that remembers how it was written: the answer 3.10 is not 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_records(path: Path, needed: Collection[str]) -> Rows:
    """Yield each record that is not blank.

    A table's header is the row that names one of `needed`.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    match _kind(path):
        case ".jsonl" | ".ndjson":
            rows = json_lines(path)
        case ".json":
            rows = _json(path)
        case ".csv" | ".tsv":
            rows = _delimited(path, needed)
        case ".xlsx":
            rows = _workbook(path, needed)
        case ".parquet":
            rows = _parquet(path)
        case _:
            raise UserError(
                f"{path}: expected a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file. "
                "The first four may be in a .gz, .bz2 or .xz"
            )

    for row, record in rows:
        if any(map(as_text, record.values())):
            yield row, {_column(name): value for name, value in record.items()}


def as_text(value: object) -> str:
    """A cell as its author saw it: 1969, not 1969.0."""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, float):
        return "" if value != value else f"{value:.15g}"  # NaN is how pandas stores a gap
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if value is None:
        return ""
    text = str(value).replace("\r\n", "\n").strip()
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair


def _column(name: object) -> str:
    """Gold Answer, gold-answer and goldAnswer are all gold_answer."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", as_text(name)).lower()


def _kind(path: Path) -> str:
    """The suffix that says what the rows are written in."""
    packed = re.fullmatch(
        r".*(\.(?:jsonl|ndjson|json|csv|tsv))(\.tar)?(\.gz|\.bz2|\.xz)?", path.name.lower()
    )
    return packed[1] if packed else path.suffix.lower()


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with ExitStack() as stack:
            # wiki-18's .jsonl.gz holds a tar, which its name does not say.
            if tarfile.is_tarfile(path):
                tar = stack.enter_context(tarfile.open(path))
                members = (m for m in tar if m.isfile() and not Path(m.name).name.startswith("."))
                files: Iterator[Any] = map(tar.extractfile, members)
            else:
                files = iter([OPENERS.get(path.suffix.lower(), open)(path, "rb")])
            yield stack.enter_context(io.TextIOWrapper(next(files, io.BytesIO()), "utf-8-sig"))
            if next(files, None):
                raise UserError(f"{path} holds several files; unpack it, and join them")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise UserError(f"{path}: cut off, damaged or unreadable ({error})") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it again with the UTF-8 encoding") from None


def _lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        for row, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise UserError(
                    f"{path}, row {row}: longer than the limit of {MAX_RECORD:,} characters"
                )
            yield line


def _parse(text: str, where: object) -> Any:
    try:
        return json.loads(text, parse_float=Written)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid JSON ({error})") from None


def _objects(path: Path, values: Iterable[tuple[int, object]]) -> Rows:
    for row, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f"{path}, row {row}: expected a JSON object, found {type(value).__name__}"
            )
        yield row, value


def json_lines(path: Path) -> Rows:
    lines = enumerate(_lines(path), 1)
    values = ((row, _parse(line, f"{path}, row {row}")) for row, line in lines if line.strip())
    return _objects(path, values)


def _json(path: Path) -> Rows:
    with _open_text(path) as file:
        # A compressed file's true size shows only as it is read.
        if path.stat().st_size > MAX_JSON or len(text := file.read(MAX_JSON + 1)) > MAX_JSON:
            raise UserError(
                f"{path}: over the limit of {MAX_JSON >> 30} GiB for .json; use .jsonl or .parquet"
            )
    if re.match(r"\s*\{.*\}\s*\n\{", text):  # a record a line, as the hub's to_json() writes
        return json_lines(path)

    value = _parse(text, path)
    # By default pandas writes {column: {row: cell}}.
    if isinstance(value, dict) and {type(cells) for cells in value.values()} == {dict}:
        rows = next(iter(value.values()))
        value = [{name: cells.get(row) for name, cells in value.items()} for row in rows]
    return _objects(path, enumerate(value if isinstance(value, list) else [value], 1))


def lacking(what: str, taken: Iterable[str], record: Iterable[str]) -> str:
    found = ", ".join(name[:30] for name in itertools.islice(record, 12))
    return f"no {what}. We take a column named {', '.join(taken)}; this row has {found}"


def unpacked(cell: Any) -> Any:
    """A table's cell holds a list or a record as text, in JSON's spelling, Python's or NumPy's."""
    if isinstance(cell, str) and re.match(r"""\s*[\[{][\s\[]*(["'{\]]|array\()""", cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_float=str)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            # Without a comma, Python would join the two strings.
            python = NUMPY.sub(lambda m: (m[1] or "") + "," * (m[2] is not None), cell.strip())
            return ast.literal_eval(python)
    return cell  # perhaps ordinary text that starts with a bracket


def _is_header(cells: Iterable[object], needed: Collection[str]) -> bool:
    return any(_column(cell) in needed for cell in cells)


def _table(path: Path, rows: Iterable[tuple[int, list[Any]]], needed: Collection[str]) -> Rows:
    rows = iter(rows)
    # A title such as "Question" is no header: of the rows that could be one, take the widest.
    top = list(itertools.islice(rows, HEADER_WITHIN))
    candidates = [i for i, (_, cells) in enumerate(top) if _is_header(cells, needed)]
    if not candidates:
        raise UserError(
            f"{path}: no header with a column named {' or '.join(needed)} in {len(top)} rows"
        )

    at = max(candidates, key=lambda i: min(2, sum(bool(as_text(cell)) for cell in top[i][1])))
    header = [_column(cell) for cell in top[at][1]]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path}, row {top[at][0]}: two columns are named {twice[0]}")

    for row, cells in itertools.chain(top[at + 1 :], rows):
        if any(map(as_text, cells[len(header) :])):
            raise UserError(
                f"{path}, row {row}: more cells than the header; quote those with a separator"
            )
        # Files joined end to end repeat their header.
        if [_column(cell) for cell in cells] != header:
            yield row, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _delimited(path: Path, needed: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    top = list(itertools.islice(_lines(path), HEADER_WITHIN))

    def header_width(separator: str) -> int:
        rows = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top
        )
        return max((len(cells) for cells in rows if _is_header(cells, needed)), default=0)

    separator = max("\t,;|" if _kind(path) == ".tsv" else ",;\t|", key=header_width)
    return _table(path, _cells(path, separator), needed)


def _cells(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote a cell as CSV does.

    But between tabs, many programs leave a quotation mark as it was typed.
    """
    taken: list[str] = []  # the lines of the row in hand

    def lines() -> Iterator[str]:
        for line in _lines(path):
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
            tabs = max(1, len(cells or []) - 1)
            like_rows = len(taken) > 1 and all(line.count("\t") >= tabs for line in taken)
            if separator == "\t" and like_rows:
                raise csv.Error("a quotation mark joins lines that look like rows of their own")
        except csv.Error as error:
            if separator != "\t" or len(taken) > 1:
                raise UserError(
                    f"{path}, row {reader.line_num}: {error}; check the quotes in or above it"
                ) from None
            cells = taken[0].rstrip("\n").split("\t")

        if cells is None:
            return
        yield reader.line_num, cells


def _workbook(path: Path, needed: Collection[str]) -> Rows:
    import openpyxl

    def shown(cell: Any) -> object:
        percent = isinstance(cell.value, int | float) and "%" in cell.number_format
        return f"{cell.value * 100:.12g}%" if percent else cell.value

    try:
        book = openpyxl.load_workbook(path, data_only=True, read_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path}: not an xlsx workbook ({error})") from None

    with closing(book):
        for sheet in book:
            # One formatted cell far away would stretch every row and column to it.
            sheet.reset_dimensions()

        sheets = [
            s
            for s in book
            if any(_is_header(row, needed) for row in itertools.islice(s.values, HEADER_WITHIN))
        ]
        if len(sheets) > 1:
            raise UserError(
                f"{path}: sheets {sheets[0].title} and {sheets[1].title} both hold records"
            )

        rows = enumerate((sheets or book.worksheets)[0].iter_rows(), 1)
        yield from _table(
            path, ((row, [shown(cell) for cell in cells]) for row, cells in rows if cells), needed
        )


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a readable parquet file ({error})") from None
