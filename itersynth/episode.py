"""The records that flow through the program.

    question → agent → judge → rewards → advantages → packing → loss

Each stage fills in more of one `Episode` and its `Turn`s.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple


class Hop(NamedTuple):
    """One gold step of a chain: this query finds this answer in the document with this title.

    A hop without a query is a step of reasoning: its answer follows from the hops before it.
    Further lines of a query rephrase it, for when the first fails.
    """

    query: str
    answer: str
    title: str = ""

    @property
    def queries(self) -> list[str]:
        return self.query.split("\n")


class Question(NamedTuple):
    id: str
    text: str
    answers: tuple[str, ...] = ()  # the gold answer, then its aliases
    hops: tuple[Hop, ...] = ()
    columns: Mapping[str, Any] = {}  # the rest of its record, for a judge or reward of your own


class Message(NamedTuple):
    role: str  # system, user or assistant; outside text only ever goes in a user message
    content: str


class Source(NamedTuple):
    title: str
    url: str


class Action(NamedTuple):
    name: str  # a tool's name, "answer", or "several" for a reply with more than one tool call
    arguments: dict[str, Any]

    @property
    def calls(self) -> list["Action"]:
        if self.name == "several":
            return [Action(*call) for call in self.arguments["calls"]]
        return [self]


@dataclass
class Turn:
    """One prompt and one response: the unit of judging, and one sample in training."""

    role: str  # planner, synthesizer, researcher, actor, reader, or one of your own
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
    reasons: list[str] = field(default_factory=list)  # the judge's, by check or dimension
    reward: float | None = None
    advantage: float | None = None

    @property
    def prompt(self) -> str:
        return "\n\n".join(message.content for message in self.messages)

    @property
    def answer(self) -> str | None:
        if self.action and self.action.name == "answer":
            return self.action.arguments["text"]
        return None

    @property
    def calls_tool(self) -> bool:
        return self.action is not None and self.answer is None


@dataclass
class Episode:
    question: Question
    sample: int = 0  # which of the question's episodes this is
    agent: str = "itersynth"
    prompts: str = "full"
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    correct: bool | None = None  # None: void, or there is no gold answer
    end: str = ""  # answered, forced, malformed, context_full, or failed: a service was down
    error: str = ""  # why it failed
    attempts: int = 1  # more than 1 after not-attempted resampling
    sources: list[Source] | None = None  # the pages that it was shown; None in older files
    judge_reply: str = ""  # an LLM judge's, about the answer

    @property
    def rounds(self) -> int:
        return max(self.round_numbers(), default=0)

    def round_numbers(self) -> list[int]:
        """Each turn's round. A role that acts begins one, so a Synthesizer shares its Planner's."""
        roles = [turn.role for turn in self.turns]
        acting = {turn.role for turn in self.turns if turn.action} or roles[:1]
        return list(accumulate(int(role in acting) for role in roles))
