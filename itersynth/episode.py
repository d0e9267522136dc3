"""The records that flow through the program.

    question → agent → judge → rewards → advantages → packing → loss

Each stage fills in more of one `Episode` and its `Turn`s. docs/formats.md gives the stored form.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from itersynth.errors import UserError
from itersynth.standard_scores import standard_scores
from itersynth.storage import FORMAT, check_format

ROLES = ("planner", "synthesizer", "researcher", "actor")  # IterSynth's two, IterResearch's, ReAct's
SPOOL = ".episodes.sorting"  # holds a part of episodes.jsonl while that is being put in order


class Hop(NamedTuple):
    """One gold step of a chain: this query finds this answer in the document with this title.

    A hop without a query is a step of reasoning: its answer follows from the hops before it.
    """

    query: str
    answer: str
    title: str = ""


class Question(NamedTuple):
    id: str
    text: str
    answers: tuple[str, ...] = ()  # the gold answer, then its aliases
    hops: tuple[Hop, ...] = ()


class Message(NamedTuple):
    role: str  # system, user or assistant; outside text only ever goes in a user message
    content: str


class Action(NamedTuple):
    name: str  # a tool's name, "answer", or "several" for a reply with more than one tool call
    arguments: dict[str, Any]

    @property
    def calls(self) -> list["Action"]:
        return [Action(*call) for call in self.arguments["calls"]] if self.name == "several" else [self]


@dataclass
class Turn:
    """One prompt and one response: the unit of judging, and one sample in training."""

    role: str
    messages: list[Message]
    response: str = ""
    prompt_tokens: int = 0
    response_tokens: int = 0
    # Only a local model has these. The loss covers the sampled ids, never re-encoded text.
    prompt_ids: list[int] = field(default_factory=list)
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    # What the agent made of the response.
    action: Action | None = None
    observation: str = ""  # what the action returned
    summary: str | None = None  # the new summary or report
    malformed: bool = False
    repaired: bool = False  # by --repair; `response` is then the mended text
    retries: int = 0  # malformed attempts that evaluation drew again
    # What training made of the turn. None: it could not be judged, and is not trained on.
    rubric: float | None = None
    reward: float | None = None
    advantage: float | None = None

    @property
    def prompt(self) -> str:
        return "\n\n".join(message.content for message in self.messages)


@dataclass
class Episode:
    question: Question
    sample: int = 0  # which of the question's episodes this is
    agent: str = "itersynth"
    prompts: str = "full"
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    correct: bool | None = None  # None: void, or there is no gold answer
    end: str = ""  # answered, forced, malformed, context_full, or failed: void, since a service was down
    error: str = ""  # why it failed
    attempts: int = 1  # more than 1 after not-attempted resampling

    @property
    def rounds(self) -> int:
        return max(self.round_numbers(), default=0)

    def round_numbers(self) -> list[int]:
        """Each turn's round, from 1. A Synthesizer belongs to its Planner's."""
        return list(accumulate(int(turn.role != "synthesizer") for turn in self.turns))

    # The rest of this file is the stored form, which a first reading can skip.

    def to_record(self, keep_tokens: bool = False) -> dict[str, Any]:
        dropped = {"messages"} if keep_tokens else {"messages", "prompt_ids", "response_ids", "logprobs"}
        turns = [
            {"prompt": turn.prompt, "layout": [(m.role, len(m.content)) for m in turn.messages]}
            | {name: value for name, value in vars(turn).items() if name not in dropped}
            for turn in self.turns
        ]
        asked = self.question
        record = {"format": FORMAT, "question_id": asked.id, "gold": asked.answers, **vars(self)}
        record |= {"question": asked.text, "turns": turns, "exact_match": None, "f1": None}
        if asked.answers and (self.end != "failed" or self.answer is not None):
            record |= standard_scores(self.answer, asked.answers)
        return record

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Episode":
        asked = Question(record["question_id"], record["question"], tuple(record.get("gold", ())))
        known = {name: record[name] for name in Episode.__annotations__ if name in record}
        known.update(question=asked, turns=[_turn(turn) for turn in record["turns"]])
        return Episode(**known)


def _turn(record: dict[str, Any]) -> Turn:
    """`layout` cuts the stored prompt back into messages. Without one, it is a single user message."""
    prompt, messages, start = record["prompt"], [], 0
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
        raise UserError(f"{path} is incomplete, since it was being sorted; run the command that wrote it again")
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
        return Episode.from_record(record)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{where}: not an episode as rollout.py writes it ({type(error).__name__}: {error})") from None
