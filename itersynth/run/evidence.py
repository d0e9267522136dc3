"""What a record of a multi-hop data set holds beside its question: passages, and gold evidence."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from itersynth.episode import Hop
from itersynth.files.records import as_text, unpacked
from itersynth.matching import mentions, normalise


def field(record: Mapping[str, Any], name: str) -> Any:
    """FlashRAG keeps all but the question and answer under `metadata`."""
    metadata = unpacked(record.get("metadata"))
    inner = metadata.get(name) if isinstance(metadata, dict) else None
    return unpacked(record.get(name, inner))


def pages(record: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """The passages that come with a question, each as its title and its sentences."""
    steps = _listed(field(record, "question_decomposition"))
    paragraphs = _listed(field(record, "paragraphs"))
    paragraphs = paragraphs or [step.get("support_paragraph") for step in steps]  # MuSiQue's
    found = [(p["title"], [p["paragraph_text"]]) for p in paragraphs if isinstance(p, dict)]
    context = _pairs(field(record, "context"))
    return found or [(title, text) for title, text in context if isinstance(text, list)]


def gold_hops(record: dict[str, Any], question: str, answers: tuple[str, ...]) -> tuple[Hop, ...]:
    if steps := _listed(field(record, "question_decomposition")):
        return tuple(_decomposition(steps, _listed(field(record, "paragraphs"))))
    if hops := _listed(field(record, "hops")):
        return tuple(
            Hop(as_text(h["query"]), as_text(h["answer"]), as_text(h.get("title"))) for h in hops
        )

    facts = _pairs(field(record, "supporting_facts"))
    if not (facts and answers):
        return ()
    # The answer follows from the facts by a step of reasoning, be it a name, a choice or a yes.
    return *_supporting(facts, dict(pages(record)), question), Hop("", answers[0])


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else []  # and not a column that merely counts them


def _pairs(cell: Any) -> list[Any]:
    """[title, x] pairs. The hub and FlashRAG store them as two parallel lists."""
    if isinstance(cell, dict) and len(cell) == 2 and "title" in cell:
        (other,) = cell.keys() - {"title"}
        return list(zip(cell["title"], cell[other], strict=True))
    return [pair for pair in _listed(cell) if isinstance(pair, list) and len(pair) == 2]


def _decomposition(steps: list[Any], paragraphs: list[Any]) -> Iterator[Hop]:
    """MuSiQue's hops, in which "#1" stands for the answer of the first."""
    titles = {paragraph["idx"]: paragraph["title"] for paragraph in paragraphs}
    answers = {f"#{n}": as_text(step["answer"]) for n, step in enumerate(steps, 1)}

    for step in steps:
        query = re.sub(r"#[1-9]\b", lambda mark: answers.get(mark[0], mark[0]), step["question"])
        own = step.get("support_paragraph") or {}
        title = titles.get(step.get("paragraph_support_idx"), own.get("title", ""))
        # MoreHopQA, in which a step without a page is reasoning.
        if "paragraph_support_title" in step:
            title = as_text(step["paragraph_support_title"])
            query = query if title else ""
        yield Hop(query.replace(" >> ", " "), as_text(step["answer"]), title)


def _supporting(facts: list[Any], texts: dict[str, list[str]], question: str) -> Iterator[Hop]:
    """A hop for each page, whose answer is its supporting sentences, a line each.

    A student knows no gold title. So a query has only words that the question or an earlier hop
    has shown, and the page that is best known goes first.
    """
    left: dict[str, list[str]] = {}
    for title, i in facts:
        sentence = texts.get(title, [])[i : i + 1]  # a few published indices are past the end
        left.setdefault(title, []).extend(" ".join(text.split()) for text in sentence)
    seen = question

    def known(title: str) -> tuple[float, int]:
        """The share of its name that has been seen, and then its words in the question."""
        name = _name(title)
        shared = set(normalise(" ".join(left[title])).split()) & set(normalise(question).split())
        return sum(mentions(seen, word) for word in name) / max(1, len(name)), len(shared)

    while left:
        title = max(left, key=known)
        name = " ".join(word for word in _name(title) if mentions(seen, word))
        query = name if known(title)[0] >= 0.5 else question
        sentences = "\n".join(filter(None, left.pop(title))) or title
        yield Hop(query, sentences, title)
        seen += f"\n{title}\n{sentences}"


def _name(title: str) -> list[str]:
    """Its words, without the brackets that tell namesakes apart."""
    return title.partition(" (")[0].split()
