"""The paper's filter for a teacher: mend calls, drop unsupported reasoning, keep what is right."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from types import MethodType

from itersynth.episode import Episode, Turn
from itersynth.matching import mentions, names_and_numbers
from itersynth.parsing import join_thinking, parse_step, parse_text, repair, split_thinking
from itersynth.tools import STOCK, Stock, signature

SIGNATURES = {name: signature(MethodType(getattr(Stock, name), Stock)) for name in STOCK}


def filter_episodes(episodes: Iterable[Episode], counts: Counter[str]) -> Iterator[Episode]:
    """Yield what is fit to train on, and count what each stage did."""
    for episode in episodes:
        if is_usable(episode, counts):
            counts["unsupported"] += remove_unsupported(episode)
            yield episode


def is_usable(episode: Episode, counts: Counter[str]) -> bool:
    """The quick stages: mend or drop each malformed turn, and keep the episode if it was right."""
    usable = [turn for turn in episode.turns if _well_formed(turn)]
    counts["episodes"] += 1
    counts["repaired"] += sum(turn.repaired for turn in usable)
    counts["malformed"] += len(episode.turns) - len(usable)
    counts["incorrect"] += not episode.correct
    episode.turns = usable
    return bool(episode.correct)


def remove_unsupported(episode: Episode) -> int:
    # A conversation is trained on as the user brought it.
    return sum(_remove_unsupported(turn) for turn in episode.turns if turn.role != "assistant")


def describe(counts: dict[str, int]) -> str:
    counts = Counter(counts)
    return (
        f"Filtered {counts['episodes']} episodes:\n"
        f"  1. repaired {counts['repaired']} calls, removed {counts['malformed']} malformed turns\n"
        f"  2. removed {counts['incorrect']} episodes that were not verified correct\n"
        "  3. sentences of unsupported reasoning are removed, and counted, as each batch is read"
    )


def _well_formed(turn: Turn) -> bool:
    if turn.malformed:
        return False
    if turn.role == "synthesizer":
        return parse_text(turn.response, "summary") is not None
    if turn.action or turn.role not in ("planner", "researcher", "actor"):  # or else free text
        return True

    # The rest is for files that store no actions.
    if parse_step(turn.response, SIGNATURES, turn.role == "researcher")[1]:
        return True

    if mended := repair(turn.response, SIGNATURES):
        turn.response = mended
        turn.repaired = True
    return mended is not None


def _remove_unsupported(turn: Turn) -> int:
    """Drop each sentence of thinking that states a name or number found nowhere in the input.

    The teacher knew those by heart, and a student would learn to make them up. A guess that the
    action goes on to test or give is the reason for that action, and stays.
    """
    thinking, rest = split_thinking(turn.response)
    sentences = re.split(r"(?<=[.!?] )|(?<=[。！？\n])", thinking)
    evidence = f"{turn.prompt}\n{rest}"
    kept = [
        s for s in sentences if all(mentions(evidence, claim) for claim in names_and_numbers(s))
    ]
    if len(kept) < len(sentences):
        turn.response = join_thinking("".join(kept).strip(), rest)
    return len(sentences) - len(kept)
