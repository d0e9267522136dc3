"""Questions from a file. The published benchmarks are recognised by their columns."""

import base64
import hashlib
import itertools
import operator
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from itersynth.episode import Question
from itersynth.files.errors import UserError
from itersynth.files.records import as_text, lacking, read_records, unpacked
from itersynth.run.evidence import gold_hops

# In each list, the first that a file has is used. Any other column is kept as it is.
QUESTION_COLUMNS = (
    "question problem prompt query question_text user_input input instruction".split()
)
IDS = "id task_id _id question_id query_id qid".split()
OTHER_ANSWERS = "reward_model answer_text short_answer short_answers target targets".split()
# Of these, all are used.
ANSWERS = "answer answers final_answer golden_answers".split()
ALIASES = "answer_aliases aliases possible_answers acceptable_answers alternative_answers".split()
# Where SQuAD, TriviaQA and verl keep the text, when an answer is a record.
INSIDE = "text value aliases ground_truth target".split()
READ = ANSWERS + ALIASES + "id hops question_decomposition canary".split()

# Beside a column with such a name, `answer` is what some system replied.
GOLD = re.compile(
    r"gold|golden_answer|ground_?truths?|(gold|gt|reference|expected|correct)_?answers?"
)
# A question that comes with one of these can't be answered from text.
ATTACHMENT = re.compile(r"(image|audio|video|attachment)(_path|_url|_file)?s?|file_(name|path)")


def read_questions(path: Path, need_answers: bool = True) -> list[Question]:
    questions: dict[str, Question] = {}
    skipped: Counter[str] = Counter()
    for row, record in read_records(path, QUESTION_COLUMNS):
        attached = [
            name
            for name in filter(ATTACHMENT.fullmatch, record)
            if as_text(record[name]).lower() not in ("", "[]", "false", "none")
        ]
        if attached:
            skipped[attached[0]] += 1
            continue

        if not questions and "answer" in record and (gold := _gold_columns(record)):
            print(f"{path}: the gold is taken from {gold[0]}, not from answer", file=sys.stderr)

        if not questions and len(found := [n for n in QUESTION_COLUMNS if n in record]) > 1:
            taken = " and ".join(_asked(record))
            print(f"{path}: of {', '.join(found)}, the question is {taken}", file=sys.stderr)

        try:
            question = _question(_decrypted(record), str(len(questions) + 1), need_answers)
        except ValueError as error:
            raise UserError(f"{path}, row {row}: {error}") from None
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise UserError(
                f"{path}, row {row}: its prompt or gold evidence is not as "
                f"docs/formats.md describes ({error!r})"
            ) from None

        while question.id in questions:
            question = question._replace(id=f"{question.id}#{len(questions) + 1}")
        questions[question.id] = question

    if skipped:
        columns = " or ".join(skipped)
        notice = f"skipped {skipped.total()} questions that come with a file, in {columns}"
        if not questions:
            raise UserError(f"{path}: {notice}; if that only names a source, rename the column")
        print(f"{path}: {notice}", file=sys.stderr)

    if not questions:
        raise UserError(f"{path}: holds no questions")
    return list(questions.values())


def _question(record: dict[str, Any], default_id: str, need_answers: bool) -> Question:
    asked = _asked(record)
    if not (text := "\n".join(_text(record, column) for column in asked).strip()):
        raise ValueError(lacking("question text", QUESTION_COLUMNS, record))

    usual = ANSWERS if record.keys() & ANSWERS else _first(OTHER_ANSWERS, record)
    gold = _gold_columns(record) or usual
    answers = tuple(dict.fromkeys(_answers([_cell(record, name) for name in gold + ALIASES])))
    if need_answers and not answers:
        cause = lacking("answer", [*ANSWERS, "ground_truth", *OTHER_ANSWERS], record)
        raise ValueError(f"{cause}. It can be rolled out, but not scored or trained on")

    name = next((as_text(record[name]) for name in _first(IDS, record)), "") or default_id
    others = {key: value for key, value in record.items() if key not in READ + asked + gold}
    return Question(name, text, answers, gold_hops(record, text, answers), others)


def _first(names: list[str], record: dict[str, Any]) -> list[str]:
    return [name for name in names if name in record][:1]


def _asked(record: dict[str, Any]) -> list[str]:
    """Alpaca's question is in two parts."""
    column = _first(QUESTION_COLUMNS, record)
    return ["instruction", "input"] if column == ["input"] and "instruction" in record else column


def _cell(record: dict[str, Any], name: str) -> Any:
    """[1, 2] may be an interval, but under a name in the plural it is two answers."""
    cell = record.get(name)
    if name.endswith("s") and isinstance(cell, str) and re.fullmatch(r"\[[-\d., ]+\]", cell):
        return re.findall(r"-?[\d.]+", cell)
    return cell


def _text(record: dict[str, Any], column: str) -> str:
    cell = unpacked(record[column])
    if not (isinstance(cell, list) and cell and isinstance(cell[0], dict)):
        return "" if isinstance(cell, list | dict | None) else as_text(record[column])

    # verl's prompt is a list of messages, often with another agent's instructions in it.
    message, *more = (message["content"] for message in cell if message["role"] == "user")
    if more:
        raise ValueError("its prompt is a conversation, and we take one question")
    plain = (unpacked(record.get("extra_info")) or {}).get("question")
    return as_text(plain or message.rpartition("Question:")[2])


def _gold_columns(record: dict[str, Any]) -> list[str]:
    # Elsewhere, a reference may be a citation.
    is_rag_set = record.keys() & {"contexts", "retrieved_contexts", "user_input"}
    return [name for name in record if GOLD.fullmatch(name) or (name == "reference" and is_rag_set)]


def _answers(cell: Any) -> Iterator[str]:
    cell = unpacked(cell)
    if isinstance(cell, dict):
        inside = {str(name).lower(): value for name, value in cell.items()}
        if not inside.keys() & INSIDE:
            raise ValueError("an answer must be text, a number or a list of those")
        cell = [inside.get(name) for name in INSIDE]

    if not isinstance(cell, list):
        yield from filter(None, [as_text(cell)])
        return
    for item in cell:
        yield from _answers(item)


def _decrypted(record: dict[str, Any]) -> dict[str, Any]:
    """Encrypted cells are base64 of the text XORed with a repeating key from the row's canary."""
    canary = as_text(record.get("canary")).encode()
    if canary and "prompt" in record:  # xbench-DeepSearch
        key = canary
    elif canary and ("problem" in record or ("topic" in record and _is_base64(record))):
        key = hashlib.sha256(canary).digest()  # BrowseComp and BrowseComp-ZH
    else:  # HLE and SEAL-0 have a canary too, beside plain text
        return record

    try:
        for name in record.keys() & {"question", "problem", "prompt", "answer"}:
            cell = base64.b64decode(record[name])
            record[name] = bytes(map(operator.xor, cell, itertools.cycle(key))).decode()
        return record
    except (ValueError, TypeError):
        raise ValueError("does not decrypt with its canary; use the file as published") from None


def _is_base64(record: dict[str, Any]) -> bool:
    """SEAL-0 has BrowseComp-ZH's columns among its own, but its questions are plain sentences."""
    return bool(re.fullmatch(r"[A-Za-z0-9+/]+=*", as_text(record.get("question"))))


def question_record(question: Question) -> dict[str, Any]:
    hops = [hop._asdict() for hop in question.hops]
    record = {"id": question.id, "question": question.text, "answer": question.answers}
    return {**record, "hops": hops, **question.columns}
