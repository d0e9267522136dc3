"""What a record of a multi-hop data set holds beside its question: passages, and gold evidence."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from itersynth.episode import Hop
from itersynth.files.records import as_text, unpacked
from itersynth.matching import mentions, normalise

PAGE_TEXTS = ("paragraph_text", "text", "sentences", "content", "contents")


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
    context = field(record, "context")
    listed = [context] if isinstance(context, str) else _pairs(context) or _listed(context)
    found = map(_page, list(filter(None, paragraphs)) or filter(None, listed))
    return [(title, sentences) for title, sentences in found if any(sentences)]


def _page(page: Any) -> tuple[str, list[str]]:
    """From its text alone, a pair or a record."""
    if isinstance(page, dict):
        name = next((name for name in PAGE_TEXTS if name in page), "")
        page = page.get("title"), page.get(name)
    title, text = ("", page) if isinstance(page, str) else page
    return as_text(title), _listed(text) or [as_text(text)]


def gold_hops(record: dict[str, Any], question: str, answers: tuple[str, ...]) -> tuple[Hop, ...]:
    if steps := _listed(field(record, "question_decomposition")):
        return tuple(_decomposition(steps, _listed(field(record, "paragraphs"))))
    if hops := _listed(field(record, "hops")):
        return tuple(map(_hop, hops))

    facts = _pairs(field(record, "supporting_facts"))
    if not (facts and answers):
        return ()
    # The answer follows from the facts by a step of reasoning, be it a name, a choice or a yes.
    return *_supporting(facts, dict(pages(record)), question), Hop("", answers[0])


def _hop(hop: dict[str, Any]) -> Hop:
    queries = "\n".join(map(as_text, _listed(hop["query"]) or [hop["query"] or ""]))
    return Hop(queries, as_text(hop["answer"]), as_text(hop.get("title")))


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
    question = " ".join(question.split())  # a query is one line
    seen = question
    last = ""

    def known(title: str) -> tuple[float, int]:
        """The share of its name that has been seen, and then its words in the question."""
        name = _name(title)
        shared = set(normalise(" ".join(left[title])).split()) & set(normalise(question).split())
        return sum(mentions(seen, word) for word in name) / max(1, len(name)), len(shared)

    while left:
        title = max(left, key=known)
        name = " ".join(word for word in _name(title) if mentions(seen, word))
        query = name if known(title)[0] >= 0.5 else question
        # A page may go by another name than the one that led to it. Then those words may find it.
        rephrased = f"\n{last}" if last and known(title)[0] < 1 else ""
        sentences = [text for text in left.pop(title) if re.search(r"\w", text)] or [title]
        yield Hop(query + rephrased, "\n".join(sentences), title)
        last = " ".join(sentences)
        seen += f"\n{title}\n{last}"


def _name(title: str) -> list[str]:
    """Its words, without the brackets that tell namesakes apart."""
    return title.partition(" (")[0].split()
