"""Comparing texts without a model: exact match for answers, and whether a text shows a gold fact."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from itersynth.episode import Hop
from itersynth.search import CJK

MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")  # Hindi's vowels, say
# A number keeps its sign and point, and a word its + or #: 3.5 is not 35, and C++ is not C.
WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:\.\d+)*|[{CJK}]|(?:[^\W\d_{CJK}]|[{MARKS}])+[+#]*")


@functools.lru_cache(4096)
def normalise(text: str) -> str:
    """Without case, punctuation, articles, or the marks in 1,000 and U.S.A. and 1969.0."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d)\.0+(?![.]?\d)", "", text)
    words = WORD.findall(text)
    # "The Hague" loses its article, but "vitamin A" ends in none.
    kept = [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
    return " ".join(kept) or text.strip()


def exact_match(answer: str, gold: Iterable[str]) -> bool:
    return normalise(answer) in map(normalise, gold)


def mentions(text: str, phrase: str) -> bool:
    return f" {normalise(phrase)} " in f" {normalise(text)} "


def shows(results: str, hop: Hop) -> bool:
    """Whether one result holds both the hop's document title and its answer."""
    hits = (line for line in results.split("\n") if line.startswith("- "))  # other lines echo the model's own words
    return any(mentions(hit, hop.answer) and (not hop.title or mentions(hit, hop.title)) for hit in hits)


def names_and_numbers(text: str) -> list[str]:
    """What a model could make up and a program can look for: numbers, and capitalised words inside a sentence."""
    found = re.findall(r"(?<=[^\s.!?:*#-] )[A-Z][^\W\d_]+|(?<![\d.,])\d{2,}(?:[.,]\d+)*|(?<=《)[^《》]+", text)
    return list(dict.fromkeys(found))
