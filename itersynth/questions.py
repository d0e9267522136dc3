"""Questions from a file. The published benchmarks are recognised by their columns."""

import ast
import base64
import hashlib
import itertools
import random
import re
import sys
from pathlib import Path
from typing import Any

from itersynth.episode import Hop, Question
from itersynth.errors import UserError
from itersynth.records import as_text, read_records
from itersynth.settings import Settings
from itersynth.world import world_file

QUESTION_COLUMNS = ("question", "problem", "prompt")
ANSWER_COLUMNS = ("answer", "answers", "final_answer", "golden_answers", "answer_aliases")


def load_questions(settings: Settings, split: str, need_answers: bool = True) -> list[Question]:
    """The first --limit of --data or, without it, of the generated world's train or test split."""
    if not settings.data and settings.search in ("serper", "searxng"):
        raise UserError(f"--search {settings.search} needs --data: the generated world's people are not on the web")
    path = Path(settings.data) if settings.data else world_file(Path(settings.cache_dir), split)
    return read_questions(path, need_answers)[: settings.limit or None]


def read_questions(path: Path, need_answers: bool = True) -> list[Question]:
    questions: dict[str, Question] = {}
    with_image = 0
    for row, record in read_records(path, QUESTION_COLUMNS):
        if as_text(record.get("image")):  # HLE: the papers use the text-only part
            with_image += 1
            continue
        try:
            question = _question(_decrypted(record), default_id=str(len(questions) + 1))
            if need_answers and not question.answers:
                raise ValueError("no answer; rollout.py runs such questions, but they can't be scored or trained on")
        except ValueError as error:
            raise UserError(f"{path}, row {row}: {error}") from None
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise UserError(f"{path}, row {row}: gold hops are not as docs/formats.md describes ({error!r})") from None
        while question.id in questions:
            question = question._replace(id=f"{question.id}#{len(questions) + 1}")
        questions[question.id] = question
    if with_image:
        print(f"{path}: skipped {with_image} questions that have an image", file=sys.stderr)
    if not questions:
        raise UserError(f"{path}: holds no questions")
    return list(questions.values())


def _question(record: dict[str, Any], default_id: str) -> Question:
    cell = next((record[name] for name in QUESTION_COLUMNS if name in record), None)
    if isinstance(cell, list | dict) or not as_text(cell):
        raise ValueError(f"no question text; the columns are {', '.join(record)}")
    answers = [answer for name in ANSWER_COLUMNS for answer in _answers(record.get(name)) if answer]
    name = as_text(record.get("id", record.get("task_id"))) or default_id
    return Question(name, as_text(cell), tuple(dict.fromkeys(answers)), _hops(record))


def _unpacked(cell: Any) -> Any:
    """A table's cell holds a list as text: ["a", "b"] or ['a', 'b']."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*["'{\]]""", cell):
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError):
            pass  # ordinary text that starts with a bracket
    return cell


def _answers(cell: Any) -> list[str]:
    values = value if isinstance(value := _unpacked(cell), list) else [value]
    if any(isinstance(value, dict | list) for value in values):
        raise ValueError("an answer must be text, a number or a list of those")
    return [as_text(value) for value in values]


def _hops(record: dict[str, Any]) -> tuple[Hop, ...]:
    if steps := _unpacked(record.get("question_decomposition")):  # MuSiQue: "#1" stands for hop 1's answer
        titles = {paragraph["idx"]: paragraph["title"] for paragraph in _unpacked(record.get("paragraphs")) or []}

        def earlier_answer(mark: re.Match[str]) -> str:
            return as_text(steps[int(mark[1]) - 1]["answer"]) if int(mark[1]) <= len(steps) else mark[0]

        return tuple(
            Hop(
                re.sub(r"#([1-9])\b", earlier_answer, step["question"]).replace(" >> ", " "),
                as_text(step["answer"]),
                titles.get(step.get("paragraph_support_idx"), ""),
            )
            for step in steps
        )
    hops = _unpacked(record.get("hops"))
    if not isinstance(hops, list):  # absent, or a column that merely counts them
        return ()
    return tuple(Hop(as_text(hop["query"]), as_text(hop["answer"]), as_text(hop.get("title"))) for hop in hops)


def _decrypted(record: dict[str, Any]) -> dict[str, Any]:
    """Encrypted cells are base64 of the text XORed with a repeating key, made from the row's canary."""
    canary = as_text(record.get("canary")).encode()
    if canary and "prompt" in record:  # xbench-DeepSearch
        key = canary
    elif canary and ("problem" in record or ("topic" in record and _is_base64(record))):
        key = hashlib.sha256(canary).digest()  # BrowseComp and BrowseComp-ZH
    else:  # HLE and SEAL-0 have a canary too, beside plain text
        return record
    try:
        cells = {name: base64.b64decode(record[name]) for name in (*QUESTION_COLUMNS, "answer") if name in record}
        return record | {
            name: bytes(a ^ b for a, b in zip(cell, itertools.cycle(key))).decode() for name, cell in cells.items()
        }
    except (ValueError, TypeError):
        raise ValueError("does not decrypt with its canary; use the file as published") from None


def _is_base64(record: dict[str, Any]) -> bool:
    """SEAL-0 has BrowseComp-ZH's columns among its own, but its questions are plain sentences."""
    return bool(re.fullmatch(r"[A-Za-z0-9+/]+=*", as_text(record.get("question"))))


def hold_out(questions: list[Question], share: float, most: int) -> list[Question]:
    """A fixed sample for evaluation. It depends on the questions alone, so every seed gets the same."""
    count = min(most, max(1, round(share * len(questions))))
    return random.Random(0).sample(questions, count)


def without(questions: list[Question], held_out: list[Question]) -> list[Question]:
    """Compare by text, not id: a repeated question must not stand on both sides."""
    taken = {" ".join(question.text.casefold().split()) for question in held_out}
    return [question for question in questions if " ".join(question.text.casefold().split()) not in taken]


def question_record(question: Question) -> dict[str, Any]:
    hops = [hop._asdict() for hop in question.hops]
    return {"id": question.id, "question": question.text, "answer": question.answers, "hops": hops}
