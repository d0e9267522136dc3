"""Figures about episodes, for summary.json and metrics.jsonl."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean, pstdev
from typing import Any

from itersynth.episode import Episode, Question
from itersynth.files.records import as_text
from itersynth.matching import exact_match, normalise
from itersynth.run.episodes import broke_off
from itersynth.run.evidence import field
from itersynth.run.standard_scores import standard_scores

ENDINGS = ("answered", "forced", "malformed", "context_full", "failed")


def mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def wilson(p: float, n: int, z: float = 1.96) -> tuple[float, float]:
    """The 95% interval of a share p of n trials. Unlike p ± z·se, it is right near 0 and 1."""
    centre = p + z * z / (2 * n)
    spread = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    scale = 1 + z * z / n
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def pass_at(k: int, results: Sequence[bool]) -> float:
    # pass@k = 1 − C(n − c, k) / C(n, k),  for c right among n tries
    return 1 - math.comb(len(results) - sum(results), k) / math.comb(len(results), k)


def matches_gold(episode: Episode) -> bool:
    return exact_match(episode.answer or "", episode.question.answers)


def judged_like(unjudged: Sequence[Episode], episodes: Sequence[Episode]) -> list[Episode]:
    """The answers that the judge did get to. An LLM judge never sees one that matches the gold."""
    kinds = set(map(matches_gold, unjudged))
    judged = [e for e in episodes if kinds and None not in (e.answer, e.correct)]
    return [e for e in judged if matches_gold(e) in kinds]


def _scores(groups: list[list[Episode]]) -> dict[str, Any]:
    """Each question's episodes make a group, and each figure is a mean over questions."""
    verdicts = ([e.correct for e in group if e.correct is not None] for group in groups)
    results = list(filter(None, verdicts))
    episodes = list(chain(*groups))
    unjudged = [e for e in episodes if e.correct is None]

    # To leave out the answers without a verdict would flatter the model, since they are rarely the
    # ones that match the gold. They count as right as often as the judged answers of their kind.
    share = mean(bool(e.correct) for e in judged_like(unjudged, episodes)) or 0.0
    accuracy = mean(fmean(share if e.correct is None else e.correct for e in g) for g in groups)

    scores: dict[str, Any] = {
        "accuracy": accuracy,
        # Over questions, not episodes: repeats of one question are not independent.
        "interval": None if accuracy is None else wilson(accuracy, max(1, len(results))),
        "questions": len(results),
        "unjudged_answers": len(unjudged),
    }
    standard = [[standard_scores(e.answer, e.question.answers) for e in group] for group in groups]
    for name in ("exact_match", "f1"):
        scores[name] = mean(fmean(one[name] for one in tries) for tries in standard)

    ks = range(1, max(map(len, results), default=0) + 1)
    pass_rates = {k: mean(pass_at(k, r) for r in results if len(r) >= k) for k in ks}
    return scores | {"pass_at": pass_rates}


def episode_stats(episodes: Iterable[Episode]) -> dict[str, Any]:
    """A void episode counts among the endings. One that lacks only a verdict still has a score."""
    answers: dict[str, list[Episode]] = defaultdict(list)
    endings = Counter(dict.fromkeys(ENDINGS, 0))
    totals = Counter[str]()
    peak = 0

    for episode in episodes:
        endings[episode.end] += 1
        if episode.correct is not None or (episode.answer is not None and episode.question.answers):
            answers[episode.question.id].append(replace(episode, turns=[]))

        if episode.end == "failed":
            continue
        sizes = [turn.prompt_tokens + turn.response_tokens for turn in episode.turns]
        context = max(sizes, default=0)
        peak = max(peak, context)
        totals.update(
            rounds=episode.rounds,
            prompt_tokens=sum(turn.prompt_tokens for turn in episode.turns),
            response_tokens=sum(turn.response_tokens for turn in episode.turns),
            context=context,
            malformed_turns=sum(turn.malformed for turn in episode.turns),
            resampled_turns=sum(turn.retries for turn in episode.turns),
            resampled_episodes=episode.attempts - 1,
        )

    # These stay totals. The rest become means.
    names = "malformed_turns resampled_turns resampled_episodes".split()
    counts = {name: totals.pop(name, 0) for name in names}
    return {
        **_scores(list(answers.values())),
        "episodes": endings.total(),
        **{name: total / (endings.total() - endings["failed"]) for name, total in totals.items()},
        "peak_context": peak,
        "endings": dict(endings),
        **counts,
    }


def breakdown(episodes: Iterable[Episode], questions: Sequence[Question]) -> dict[str, Any]:
    """The figures that need more of a question than its stored episodes hold."""
    asked = {question.id: question for question in questions}
    recalls = []
    by_type = defaultdict(list)

    for episode in episodes:
        question = asked[episode.question.id]
        gold = {normalise(hop.title) for hop in question.hops if hop.title}
        if gold and episode.sources is not None and not broke_off(episode):
            # Evidence recall: the share of the gold pages that the episode was shown.
            shown = {normalise(source.title) for source in episode.sources}
            recalls.append(len(gold & shown) / len(gold))

        kind = field(question.columns, "type") or field(question.columns, "question_type")
        if kind and episode.correct is not None:
            by_type[as_text(kind)].append(replace(episode, turns=[]))

    stats = {kind: episode_stats(by_type[kind]) for kind in sorted(by_type)}
    names = "questions accuracy interval exact_match f1".split()
    scores = {kind: {name: stats[kind][name] for name in names} for kind in stats}
    return {"evidence_recall": mean(recalls), "by_type": scores}


def paired_difference(first: Iterable[Episode], second: Iterable[Episode]) -> tuple[float, ...]:
    """second − first in accuracy, on the questions that both scored, and its 95% interval."""
    a, b = map(_accuracy_by_question, (first, second))
    differences = [b[question] - a[question] for question in a.keys() & b.keys()]

    # Agresti and Min's interval adds half a question of each kind: a gain, a loss and two ties.
    # Without them, two runs that agree on ten questions would seem to be exactly equal.
    n = len(differences) + 2
    centre = sum(differences) / n
    variance = (sum(d * d for d in differences) + 1) / n - centre**2
    spread = 1.96 * math.sqrt(variance / n)
    return mean(differences) or 0.0, max(-1.0, centre - spread), min(1.0, centre + spread)


def _accuracy_by_question(episodes: Iterable[Episode]) -> dict[str, float]:
    tries = defaultdict(list)
    for episode in episodes:
        if episode.correct is not None:
            tries[episode.question.id].append(episode.correct)
    return {question: fmean(results) for question, results in tries.items()}


def rollout_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The figures for one line of metrics.jsonl."""
    summary = episode_stats(episodes)
    names = (
        "accuracy exact_match f1 questions rounds response_tokens malformed_turns resampled_turns"
    )
    row = {name: summary.get(name) for name in names.split()}
    row |= {f"end_{end}": count for end, count in summary["endings"].items()}
    values = defaultdict(list)

    for turn in (turn for episode in episodes for turn in episode.turns):
        for name in ("rubric", "reward", "advantage"):
            if (value := getattr(turn, name)) is not None:
                values[f"{name}_{turn.role}"].append(value)

    for name, found in values.items():
        row |= {f"{name}_mean": fmean(found), f"{name}_std": pstdev(found)}
    return row
