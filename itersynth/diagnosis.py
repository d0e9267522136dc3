"""Saying what an RL run can learn from, and noticing when that is nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from itersynth.advantages import Algorithm
from itersynth.episode import Episode, Question
from itersynth.errors import Outage
from itersynth.judge import gold_facts
from itersynth.metrics import needs_judge

# What the rule judge checks of an action and of a summary, by what the data gives it.
CHECKS = {
    "gold hops": ("finds the next hop, and answers once all are found", "keeps the hops that it was shown"),
    "only a gold answer": ("finds that answer, and then answers", "keeps that answer once it is shown"),
    "an answer that no page can show": ("does not repeat itself", "does not paste the results"),
}


def describe_signal(algorithm: Algorithm, judge: str, agent: str, questions: Sequence[Question]) -> str:
    if not algorithm.rubric:
        return "Signal: every turn gets the outcome alone."
    if judge != "rule":
        return "Signal: every turn gets the outcome, and the LLM judge's rubric for its role."
    lines = ["Signal: every turn gets the outcome, and the rule judge's rubric."]
    for kind, count in Counter(map(_kind, questions)).items():
        action, summary = CHECKS[kind]
        checks = {
            "itersynth": f"the Planner {action}; the Synthesizer {summary}",
            "iterresearch": f"the agent {action}; its report {summary}",
        }.get(agent, f"the agent {action}")
        lines.append(f"  {count:,} questions have {kind}. It checks that {checks}.")
    if not all(question.hops for question in questions):
        lines.append("  Without hops, any other step scores 0; --judge would score them all.")
    return "\n".join(lines)


def _kind(question: Question) -> str:
    if not gold_facts(question):
        return "an answer that no page can show"
    return "gold hops" if question.hops else "only a gold answer"


def check_verdicts(episodes: Sequence[Episode]) -> None:
    """Matching answers need no judge, so one that is down can hide behind them. A single question proves nothing."""
    missing = [e for e in episodes if e.end == "failed" and e.answer is not None]
    given = {e.question.id for e in episodes if missing and e.correct is not None and needs_judge(e)}
    if len({episode.question.id for episode in missing}) > max(1, len(given)):
        raise Outage(f"{len(missing)} answers got no verdict: {missing[0].error}")


def count_unjudged(episodes: Sequence[Episode], cause: str) -> dict[str, int]:
    """By role, the turns that got no rubric score. Over half of any one role is an outage: it would go untrained."""
    turns = [turn for episode in episodes for turn in episode.turns if not turn.malformed]
    totals = Counter(turn.role for turn in turns)
    unjudged = Counter(turn.role for turn in turns if turn.rubric is None)
    for role, total in totals.items():
        if 2 * unjudged[role] > total:
            raise Outage(f"{unjudged[role]} of {total} {role} turns have no score: {cause or 'the judge failed'}")
    return {f"unjudged_{role}": unjudged[role] for role in totals}


def learning_warnings(rows: Sequence[dict[str, Any]]) -> list[str]:
    """What a user must know of these lines of metrics.jsonl."""
    steps = [row for row in rows if "flat_pools" in row]
    warnings = []
    never_right = all(row["accuracy"] == 0 for row in steps)
    if steps and all(row["flat_pools"] == 1 for row in steps):
        cause = "each question's episodes all end alike; try a larger --group-size or --temperature"
        if never_right:
            cause = "no episode was right; the model needs a cold start (train_sft.py), or easier questions"
        elif all(row["accuracy"] == 1 and not row["end_failed"] for row in steps):
            cause = "every episode was right; it needs harder questions"
        warnings.append(f"nothing was learned in {len(steps)} steps: all rewards in each pool were equal, as {cause}")
    elif steps and never_right:
        warnings.append(f"no episode was right in {len(steps)} steps, so nothing is learned from the outcome")
    unjudged = sum((Counter({k: n for k, n in row.items() if k.startswith("unjudged_")}) for row in steps), Counter())
    for name, count in unjudged.items():
        warnings.append(f"{count} {name.removeprefix('unjudged_')} turns got no rubric score, and were not trained on")
    return [f"warning: {warning}" for warning in warnings]
