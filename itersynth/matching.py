"""Comparing texts without a model: is an answer the gold one, and does a text show a gold fact?"""

import functools
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from itersynth.episode import Hop
from itersynth.files.text import CJK, fold

# Marks that belong to a word, such as Hindi's vowels.
MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
LETTER = rf"[^\W\d_{CJK}]"
WORD = re.compile(
    rf"""
      {LETTER}+ (?:[{MARKS}]{LETTER}*)* [+#]*         # a word: C++ is not C
    | (?:(?<!\w)-)? (?:(?<![\w.])\.)? \d+(?:\.\d+)*   # with its sign and point: -.5 is not 5
    | [{CJK}]                                         # Chinese goes by character
    | [<>=+^±×÷♭♮\u2190-\u22ff]                       # a symbol with a meaning: √2 is not 2
    | /(?<=\d/)(?=\d)                                 # a fraction is not a range
    | -(?<=[a-z]-)(?![\w-])                           # a grade or blood group: O- is not O
    """,
    re.VERBOSE,
)
SPELLINGS = {"−": "-", "–": "-", "‐": "-", "♯": "#", "⁄": "/"}
LONGEST_NAME = 6  # words
UNITS = set("$€£¥₹%°")
# The forms of a date that we read. 01/02/2024 is ambiguous, and is not among them.
DATES = ("%Y %m %d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")


@functools.lru_cache(64)
def normalise(text: str) -> str:
    """The words of a text, without case, accents, "the" or punctuation."""
    # A line at a time, since a search result comes back as a line of the next prompt.
    return " ".join(filter(None, map(_normalise_line, text.split("\n")))) or fold(text).strip()


@functools.lru_cache(8192)
def _normalise_line(text: str) -> str:
    if not unicodedata.is_normalized("NFKC", text):
        # Folding alone would turn 2⁵ into 25, and 1½ into 11/2.
        text = re.sub(r"[⁰¹²³⁴-⁹⁻](?<=[0-9].)", r"^\g<0>", text)
        text = re.sub(r"[¼-¾⅐-⅞]", r" \g<0>", text)

    text = fold(text)
    for fancy, plain in SPELLINGS.items():
        text = text.replace(fancy, plain)

    text = re.sub(r",(?<=\d,)(?=\d{3}\b)", "", text)  # 1,000
    # Most pieces are plain words, and need no pattern.
    pieces = [p if p.isalpha() and p.isascii() else " ".join(WORD.findall(p)) for p in text.split()]
    text = f" {' '.join(filter(None, pieces))} "

    # Twice, since neighbours share a space.
    return text.replace(" the ", " ").replace(" the ", " ").strip()


def _answer_key(answer: str) -> str:
    """What is left when every difference of form is taken away."""
    # An article goes, but not the A of "A, B" or "A minor".
    answer = re.sub(r"(?i)^\W*an? (?=\w\w)(?!(major|minor|flat|sharp)$)", "", answer)
    answer = re.sub(r"([$€£¥₹])(?<=[-−–].)", "", answer)  # so that -$5 keeps its sign
    text = normalise(answer)

    date = re.sub(r"(?<=\d) (st|nd|rd|th|年|月|日)\b| of\b| /|(?<=\bsep)t\b", "", text)
    for form in DATES:
        with suppress(ValueError):
            return datetime.strptime(date, form).isoformat()

    # A quantity leads, and 3.50 is 3.5. After a name it may be a version, and Python 3.10 is not
    # Python 3.1.
    if number := re.match(r"(-?)(\d*)\.(\d*?)0*(?= |$)", text):
        sign, whole, fraction = number.groups()
        text = f"{sign}{whole or 0}.{fraction}".removesuffix(".") + text[number.end() :]
    return re.sub(r"(?<!\d) | (?![\d.-])", "", text)  # O'Neill is ONeill, but 1 2 is not 12


def exact_match(answer: str, gold: Iterable[str]) -> bool:
    """Our own verdict. standard_scores.py has the cruder one that published figures use."""

    def same(a: str, b: str) -> bool:
        units_a = UNITS.intersection(a)
        units_b = UNITS.intersection(b)
        units_agree = units_a == units_b or not units_a or not units_b  # $5 is 5, but not €5
        return units_agree and _answer_key(a) == _answer_key(b)

    return any(same(answer, alias) for alias in gold)


def mentions(text: str, phrase: str) -> bool:
    return f" {normalise(phrase)} " in f" {normalise(text)} "


def hits(results: str) -> list[str]:
    """The lines of an observation that came from a source.

    The others echo the model's own words.
    """
    lines = results.split("\n")
    return [line for line in lines if line.startswith("- ") and ": Not read: " not in line]


def shows(results: str, hop: Hop) -> bool:
    """Whether one result holds both the hop's document title and its answer."""
    wanted = hop.answer.split("\n") + [hop.title] * bool(WORD.search(hop.title))
    return any(all(mentions(hit, part) for part in wanted) for hit in hits(results))


def keeps(text: str, fact: str) -> bool:
    """A name or a number must be there as it is. A sentence may be reworded: half of it will do."""
    words = set(normalise(fact).split())
    if len(words) <= LONGEST_NAME:
        return mentions(text, fact)
    return 2 * len(words.intersection(normalise(text).split())) >= len(words)


def names_and_numbers(text: str) -> list[str]:
    """What a model could make up: numbers, and capitalised words inside a sentence."""
    found = re.findall(
        r"(?<=[^\s.!?:*#-] )[A-Z][^\W\d_]+|(?<![\d.,])\d{2,}(?:[.,]\d+)*|(?<=《)[^《》]+", text
    )
    return list(dict.fromkeys(found))
