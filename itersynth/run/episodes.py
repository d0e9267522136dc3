"""Episodes as they are stored, a line of JSON each. docs/formats.md describes the fields."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from itersynth.episode import Action, Episode, Message, Question, Source, Turn
from itersynth.files.errors import UserError
from itersynth.files.storage import FORMAT, check_format
from itersynth.run.standard_scores import standard_scores

SPOOL = ".episodes.sorting"  # holds a part of episodes.jsonl while that is being put in order


def to_record(episode: Episode, keep_tokens: bool = False) -> dict[str, Any]:
    dropped = ["messages"] if keep_tokens else "messages prompt_ids response_ids logprobs".split()
    turns = []
    for turn in episode.turns:
        layout = [(role, len(content)) for role, content in turn.messages]
        kept = {name: value for name, value in vars(turn).items() if name not in dropped}
        turns.append({"prompt": turn.prompt, "layout": layout} | kept)

    asked = episode.question
    record = {"format": FORMAT, "question_id": asked.id, "gold": asked.answers, **vars(episode)}
    record.update(question=asked.text, turns=turns, exact_match=None, f1=None)
    if asked.answers and not broke_off(episode):
        record |= standard_scores(episode.answer, asked.answers)
    return record


def broke_off(episode: Episode) -> bool:
    """Whether it has to be played again. A void episode with an answer lacks only its verdict."""
    return episode.end == "failed" and episode.answer is None


def from_record(record: dict[str, Any]) -> Episode:
    asked = Question(record["question_id"], record["question"], tuple(record.get("gold", ())))
    known = {name: record[name] for name in Episode.__annotations__ if name in record}
    known.update(question=asked, turns=[_turn(turn) for turn in record["turns"]])
    if known.get("sources"):
        known["sources"] = [Source(*source) for source in known["sources"]]
    return Episode(**known)


def _turn(record: dict[str, Any]) -> Turn:
    """`layout` cuts the stored prompt back into messages. Without one, it is one user message."""
    prompt = record["prompt"]
    messages = []
    start = 0
    for role, length in record.get("layout", [("user", len(prompt))]):
        messages.append(Message(role, prompt[start : start + length]))
        start += length + 2

    known = {name: record[name] for name in Turn.__annotations__ if name in record}
    action = Action(*record["action"]) if record.get("action") else None
    known.update(messages=messages, action=action, response=record["response"])
    turn = Turn(**known)
    if turn.prompt != prompt:
        raise ValueError("a turn's layout does not fit its prompt")
    return turn


def scan_episodes(path: Path) -> Iterator[tuple[int, Episode]]:
    """Each episode of a file, and the byte at which its line starts."""
    if path.name == "episodes.jsonl" and path.with_name(SPOOL).exists():
        raise UserError(f"{path} is incomplete, being sorted; run the command that wrote it again")
    with path.open("rb") as file:
        for row, line in enumerate(iter(file.readline, b""), 1):
            if line.strip():
                yield file.tell() - len(line), parse_episode(line, f"{path}, row {row}")


def read_episodes(path: Path) -> Iterator[Episode]:
    return (episode for _, episode in scan_episodes(path))


def parse_episode(line: bytes, where: object) -> Episode:
    try:
        record = json.loads(line)
        check_format(record, where)
        return from_record(record)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{where}: not an episode as rollout.py writes it ({cause})") from None
