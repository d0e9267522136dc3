"""An episode in full: what each turn saw and said, and what became of each gold fact."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import Any

from itersynth.episode import Episode, Message, Question, Turn
from itersynth.files.text import CJK
from itersynth.judge import Fact, gold_facts
from itersynth.matching import LONGEST_NAME, keeps, mentions, names_and_numbers, normalise, shows
from itersynth.parsing import split_thinking, tagged
from itersynth.prompts import TRIMMED, defuse

ENDS = 100  # of a longer episode, so many turns from each end
NAME = re.compile(rf"(?<=\S )[A-Z]\w+|\d+|[{CJK}]")  # Chinese has no capitals to go by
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
        "facts": [_history(fact, episode, results) for fact in facts],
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

    length = max(_before_the_cut(text, prompt) for prompt in prompts)
    return text[:length], text[length:]


def _before_the_cut(text: str, prompt: str) -> int:
    """How much of the text's beginning the prompt has, up to its mark of trimmed results."""
    kept = prompt.rpartition(TRIMMED)[0].rpartition("<results>\n")[2]
    return bisect_left(range(len(text)), True, key=lambda n: text[: n + 1] not in kept)


def _reply(turn: Turn) -> dict[str, Any]:
    """Its thinking, what it says beside its summary and action, and what it made up."""
    thinking, rest = split_thinking(turn.response)
    for tag in ("summary", "report", "tool_call", "answer"):
        if not turn.malformed and (element := tagged(rest, tag)):
            start = rest.rfind(f"<{tag}>", 0, element.start)
            rest = f"{rest[: max(start, 0)]}\n{rest[element.end :]}".strip()

    claims = names_and_numbers(turn.summary or "")
    unsupported = [claim for claim in claims if not mentions(turn.messages[-1].content, claim)]
    return {"thinking": thinking, "rest": rest, "unsupported": unsupported}


def _history(fact: Fact, episode: Episode, results: list[tuple[str, str]]) -> dict[str, Any]:
    """Each turn at which something became of the fact."""
    events = []
    source = ""  # the text that last carried it to the model
    for i, (turn, t) in enumerate(zip(episode.turns, episode.round_numbers(), strict=True)):
        if source and turn.summary:
            instead = _instead(fact, episode.question, source, turn.summary)
            what = "altered" if instead else "kept" if _holds(turn.summary, fact) else "dropped"
            events.append({"turn": i, "round": t, "what": what, "instead": instead})
            source = turn.summary if what == "kept" else ""

        if not source and any(shows(turn.observation, hop) for hop in fact):
            seen = results[i][0]
            source = seen if any(shows(seen, hop) for hop in fact) else ""
            events.append({"turn": i, "round": t, "what": "found" if source else "trimmed"})
    return {"query": fact[0].queries[0], "answer": fact[0].answer, "events": events}


def _holds(text: str, fact: Fact) -> bool:
    return any(keeps(text, hop.answer) for hop in fact)


def _instead(fact: Fact, question: Question, source: str, summary: str) -> str:
    """A sentence of the summary about the fact's subject, with another name or number in it."""
    query = fact[0].queries[0]
    if len(fact[0].answer.split()) > LONGEST_NAME:  # a sentence, which may be reworded
        return ""

    if _holds(summary, fact):
        # In a chain it also stands as the next subject. So one that quotes the query decides.
        subjects = [_words(query)]
        sentences = [s for s in SENTENCE_END.split(summary) if query and mentions(s, query)]
    else:
        # Its subject is in the words that it shared with the query or, failing that, in the rest.
        asked = _words(query or question.text)
        stated = [_words(s) for s in SENTENCE_END.split(source) if _holds(s, fact)]
        subjects = [w & asked if len(w & asked) > 1 else w - _words(fact[0].answer) for w in stated]
        sentences = SENTENCE_END.split(summary)

    if any(_holds(sentence, fact) for sentence in sentences):
        return ""
    for subject, sentence in product(subjects, sentences):
        names = Counter(normalise(" ".join(NAME.findall(sentence))).split())
        if subject and subject <= _words(sentence) and names - Counter(subject):
            return sentence
    return ""


def _words(text: str) -> set[str]:
    return set(normalise(text).split())
