"""OUT/report.html: one offline file, of a bounded size.

It lists the episodes of a few files, and holds as many of them in full as it has room for. All of
it travels as gzip in base64, so no text can end its element, and page.js only ever sets text.
"""

import base64
import gzip
import json
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from itersynth.advantages import Algorithm
from itersynth.episode import Episode, Question
from itersynth.files.records import json_lines
from itersynth.files.storage import read_json, write_text
from itersynth.report.arithmetic import explain
from itersynth.report.headline import of_evaluation, of_training
from itersynth.report.turns import in_full
from itersynth.run.episodes import parse_episode, read_episodes, scan_episodes

T = TypeVar("T")
Overview = tuple[dict[str, Any], dict[str, Path]]  # all but the episodes, and their files by name
HERE = Path(__file__).parent
FRESH = 300  # seconds
STEPS = 6  # whose episodes are shown
POINTS = 1000  # on a curve
PAIRS = 5  # questions whose verdict turned, which go first so that both sides have them
ROOM = 10_000_000  # bytes of gzip; base64 adds a third
INFLATES = 4  # times the room, at most, so that the page stays quick to open and to search
LONGEST = 2048  # characters of a text in the list


class Row(NamedTuple):
    id: str
    question: str
    gold: str
    answer: str
    correct: bool | None
    end: str
    rounds: int
    offset: int  # of its line in the file


def write_report(
    out: Path,
    questions: Iterable[Question] = (),
    algorithm: Algorithm | None = None,
    compared: Sequence[Path] = (),
) -> None:
    """Of the run in `out`, or of the `compared` ones. Stored episodes lack their questions' hops.

    The report is only a view of the run, so no fault in it stops the run.
    """
    try:
        run, files = _comparison(out, compared) if compared else _overview(out)
        run["name"] = out.resolve().name
        asked = {question[:2]: question for question in questions}
        _write(out / "report.html", run, files, asked, algorithm)
    except Exception as error:
        print(f"warning: could not write {out / 'report.html'}: {error}", file=sys.stderr)


def is_stale(out: Path) -> bool:
    """Whether a run that is under way should write it again. A short one does so at its end."""
    files = filter(Path.exists, [out / "settings.json", out / "report.html"])
    return time.time() - max(path.stat().st_mtime for path in files) > FRESH


def _overview(out: Path) -> Overview:
    settings = read_json(out / "settings.json")["settings"]
    if not (out / "metrics.jsonl").exists():
        run = {"settings": settings, **of_evaluation(read_json(out / "summary.json"))}
        return run, {out.resolve().name: out / "episodes.jsonl"}

    rows = [row for _, row in json_lines(out / "metrics.jsonl")]
    run = {"settings": settings, **of_training(rows, settings)}
    shown = {row["step"] for row in _spread(rows, POINTS)}
    run["metrics"] = [row for row in rows if row["step"] in shown or "eval_accuracy" in row]

    files = {}
    for kind, most in (("held-out", 2), ("episodes", STEPS)):
        steps = [row["step"] for row in rows if (out / kind / f"step-{row['step']}.jsonl").exists()]
        for step in _spread(steps, most):
            files[f"{kind}/step-{step}"] = out / kind / f"step-{step}.jsonl"
    return run, files


def _comparison(out: Path, folders: Sequence[Path]) -> Overview:
    runs = {folder.name: _overview(folder)[0] for folder in folders}
    run = {
        "settings": runs[folders[0].name]["settings"],
        "comparison": (out / "comparison.md").read_text("utf-8"),
        "warnings": [f"{name}: {text}" for name in runs for text in runs[name]["warnings"]],
        "cost": sum((Counter(one["cost"]) for one in runs.values()), Counter()),
    }
    return run, {folder.name: folder / "episodes.jsonl" for folder in folders}


def _write(
    page: Path,
    run: dict[str, Any],
    files: dict[str, Path],
    asked: Mapping[Any, Question],
    algorithm: Algorithm | None,
) -> None:
    lists = {name: [_row(*line) for line in scan_episodes(path)] for name, path in files.items()}
    trained = [name for name in files if algorithm and name.startswith("episodes/")]
    run["alike"] = _alike({name: lists[name] for name in files if name not in trained})
    run["turned"] = {}
    for names in run["alike"]:
        run["turned"] |= dict.fromkeys(names, _turned(lists[names[0]], lists[names[-1]]))

    packed = [_with_lists(run, lists)]
    for n, (name, path) in enumerate(files.items()):
        episodes: Iterable[tuple[int, Episode]]
        notes: dict[int, list[str]] = {}
        if algorithm and name in trained:
            # A pool may span the batch, so the step is read whole. Its groups stay together.
            step = [_with_question(episode, asked) for episode in read_episodes(path)]
            notes = explain(step, algorithm, run["settings"])
            episodes = enumerate(step)
        else:
            episodes = _wrong_first(path, lists[name], run["turned"].get(name, []), asked)

        # Each file gets an even share of what is left.
        room = (ROOM - sum(map(len, packed))) // (len(files) - n)
        packed.append(_as_many_as_fit(([i, in_full(e, notes)] for i, e in episodes), room))

    parts = {name: (HERE / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    data = " ".join(base64.b64encode(part).decode() for part in packed)
    write_text(page, parts["html"].format(data=data, **parts))


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly spaced, the first and last included."""
    if len(items) <= most:
        return items
    return [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def _row(offset: int, e: Episode) -> Row:
    texts = (e.question.text, " | ".join(e.question.answers), e.answer or "")
    question, gold, answer = (text[: LONGEST + 1] for text in texts)
    return Row(e.question.id, question, gold, answer, e.correct, e.end, e.rounds, offset)


def _alike(lists: dict[str, list[Row]]) -> list[list[str]]:
    """The names of the lists that have the same questions, and so can stand side by side."""
    by_questions = defaultdict(list)
    for name, rows in lists.items():
        by_questions[tuple(row[:2] for row in rows)].append(name)
    return [names for names in by_questions.values() if len(names) > 1]


def _turned(first: list[Row], last: list[Row]) -> list[int]:
    """A few rows that went from wrong to right."""
    turned = (i for i, row in enumerate(first) if row.correct is False and last[i].correct)
    return list(islice(turned, PAIRS))


def _with_lists(run: dict[str, Any], lists: dict[str, list[Row]]) -> bytes:
    """Every episode is listed. Its texts are cut as short as it takes to leave half the room."""
    for limit in (LONGEST, 512, 256, 128, 64, 32, 0):
        sets = []
        for name, rows in lists.items():
            short = [[r.id, *(_cut(text, limit) for text in r[1:4]), *r[4:7]] for r in rows]
            sets.append({"name": name, "rows": short})

        raw = _line(run | {"sets": sets, "cut_at": limit if limit < LONGEST else None})
        if len(raw) <= INFLATES * ROOM / 2 and len(packed := gzip.compress(raw, 4)) <= ROOM / 2:
            return packed
    return gzip.compress(raw, 4)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def _with_question(episode: Episode, asked: Mapping[Any, Question]) -> Episode:
    episode.question = asked.get(episode.question[:2], episode.question)
    return episode


def _wrong_first(
    path: Path, rows: list[Row], paired: list[int], asked: Mapping[Any, Question]
) -> Iterator[tuple[int, Episode]]:
    """And void ones next. Only the few `paired` rows come before them."""
    rank = {False: 0, None: 1, True: 2}
    with path.open("rb") as file:
        for i in sorted(range(len(rows)), key=lambda i: (i not in paired, rank[rows[i].correct])):
            file.seek(rows[i].offset)
            yield i, _with_question(parse_episode(file.readline(), path), asked)


def _as_many_as_fit(records: Iterable[object], room: int) -> bytes:
    """Lines of JSON, in gzip. One that is too large is passed over, and a few of them end it."""
    packer = zlib.compressobj(4, wbits=31)
    packed = bytearray()
    inflated = 0
    misses = 0

    for line in map(_line, records):
        trial = packer.copy()
        more = trial.compress(line) + trial.flush(zlib.Z_SYNC_FLUSH)
        if len(packed) + len(more) <= room and inflated + len(line) <= INFLATES * room:
            packer = trial
            packed += more
            inflated += len(line)
        elif (misses := misses + 1) == 10:
            break
    return bytes(packed) + packer.flush()


def _line(record: object) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="replace") + b"\n"
