"""An episode in full: what each turn saw and said, and what became of each gold fact."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any

from itersynth.episode import Episode, Message, Question, Turn
from itersynth.judge import Fact, gold_facts
from itersynth.matching import keeps, mentions, names_and_numbers, normalise, shows
from itersynth.parsing import split_thinking, tagged
from itersynth.prompts import TRIMMED, defuse

ENDS = 100  # of a longer episode, so many turns from each end
SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|[\n。！？；]")


def in_full(episode: Episode, arithmetic: Mapping[int, list[str]]) -> dict[str, Any]:
    turns = episode.turns
    results = [_results(turn.observation, turns[i : i + 3]) for i, turn in enumerate(turns)]
    facts = gold_facts(episode.question)
    messages: dict[Message, int] = {}  # each is stored once, since prompts repeat them

    shown = []
    for i, (turn, round_number) in enumerate(zip(turns, episode.round_numbers(), strict=True)):
        if i < ENDS or i >= len(turns) - ENDS:
            seen, unseen = results[i]
            record = _fields(turn, "role response action summary malformed retries reasons")
            record |= _fields(turn, "rubric reward advantage") | _reply(turn)
            record.update(index=i, round=round_number, arithmetic=arithmetic.get(id(turn), []))
            record.update(seen=seen, unseen=unseen)
            record["prompt"] = [messages.setdefault(m, len(messages)) for m in turn.messages]
            shown.append(record)

    return _fields(episode, "answer error judge_reply sources") | {
        "question": episode.question.text,
        "gold": episode.question.answers,
        "facts": [[fact[0], list(_history(fact, episode, results))] for fact in facts],
        "turns": shown,
        "messages": list(messages),
    }


def _fields(record: object, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}


def _results(observation: str, turns: list[Turn]) -> tuple[str, str]:
    """The part that reached one of these turns' prompts, and the rest."""
    text = defuse(observation)
    prompts = [turn.messages[-1].content for turn in turns]
    if any(text in prompt for prompt in prompts):
        return text, ""

    cut = "\0".join(prompt.rpartition(TRIMMED)[0] for prompt in prompts)
    length = bisect_left(range(len(text)), True, key=lambda n: text[: n + 1] not in cut)
    return text[:length], text[length:]


def _reply(turn: Turn) -> dict[str, Any]:
    """Its thinking, what it says beside its summary and action, and what it made up."""
    thinking, rest = split_thinking(turn.response)
    for tag in ("summary", "report", "tool_call", "answer") * (not turn.malformed):
        if element := tagged(rest, tag):
            start = rest.rfind(f"<{tag}>", 0, element.start)
            rest = f"{rest[: max(start, 0)]}\n{rest[element.end :]}".strip()

    claims = names_and_numbers(turn.summary or "")
    unsupported = [claim for claim in claims if not mentions(turn.messages[-1].content, claim)]
    return {"thinking": thinking, "rest": rest, "unsupported": unsupported}


def _history(
    fact: Fact, episode: Episode, results: list[tuple[str, str]]
) -> Iterator[tuple[int, int, str, str]]:
    """Each turn at which something became of it: its index and round, what, and any new words."""
    source = ""  # the text that last carried the fact to the model
    for i, (turn, t) in enumerate(zip(episode.turns, episode.round_numbers(), strict=True)):
        if source and turn.summary:
            if _holds(turn.summary, fact):
                yield i, t, "kept", ""
                source = turn.summary
            else:
                instead = _instead(fact, episode.question, source, turn.summary)
                yield i, t, "altered" if instead else "dropped", instead
                source = ""

        if not source and any(shows(turn.observation, hop) for hop in fact):
            seen = results[i][0]
            source = seen if any(shows(seen, hop) for hop in fact) else ""
            yield i, t, "found" if source else "trimmed", ""


def _holds(text: str, fact: Fact) -> bool:
    return any(keeps(text, hop.answer) for hop in fact)


def _instead(fact: Fact, question: Question, source: str, summary: str) -> str:
    """A sentence of the summary that is about the same thing as one that stated the fact."""
    hop = fact[0]
    asked = _words(hop.query or question.text)
    for stated in SENTENCE_END.split(source):
        # Its subject is in the words that it shares with the query or, failing that, in the rest.
        words = _words(stated)
        subject = words & asked if len(words & asked) > 1 else words - _words(hop.answer)
        if subject and _holds(stated, fact):
            for sentence in SENTENCE_END.split(summary):
                if subject < _words(sentence):
                    return sentence
    return ""


def _words(text: str) -> set[str]:
    return set(normalise(text).split())
