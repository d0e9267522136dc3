"""Saying what an RL run can learn from, and noticing when that is nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from itersynth.advantages import Algorithm
from itersynth.episode import Episode, Question
from itersynth.files.errors import Outage, UserError
from itersynth.judge import gold_facts
from itersynth.run.log import Log
from itersynth.run.metrics import judged_like
from itersynth.run.schedule import is_due

# The mean gap in a token's log-probability that rounding explains, by the bytes of a number, and
# what each step of lag may add.
ROUNDING = {4: 0.01, 2: 0.25}
PER_STEP_OF_LAG = 0.1

# What the rule judge checks of an action and of a summary, by what the data gives it.
CHECKS = {
    "gold hops": "an action finds the next hop, or answers once all are found, and that a summary "
    "keeps the hops that it was shown",
    "only a gold answer": "an action finds that answer, and then gives it, and that a summary "
    "keeps it. Any other step scores 0; --judge would score them all",
    "an answer that no page can show": "no action is repeated, and no summary pastes the results",
}


def describe_signal(algorithm: Algorithm, settings: Any, questions: Sequence[Question]) -> str:
    """`settings` are those of train_rdpo.py."""
    if settings.reward or not isinstance(settings.algorithm, str) or settings.turn_judge:
        return "Signal: your own."
    if not algorithm.rubric:
        return "Signal: every turn gets the outcome alone."
    if settings.models["judge"][0]:
        return "Signal: every turn gets the outcome, and the LLM judge's rubric for its role."

    lines = ["Signal: every turn gets the outcome, and the rule judge's rubric."]
    for kind, count in Counter(map(_kind, questions)).items():
        lines.append(f"  {count:,} questions have {kind}. It checks that {CHECKS[kind]}.")
    return "\n".join(lines)


def describe_calls(settings: Any, algorithm: Algorithm) -> str:
    """The most that a run of train_rdpo.py can ask of its services."""
    s = settings
    trained = s.steps * s.batch_size * s.group_size
    evaluations = sum(is_due(step, s.eval_every, s.steps) for step in range(s.steps + 1))
    episodes = trained + evaluations * s.eval_limit

    turns = (2 if s.agent == "itersynth" else 1) * s.max_rounds + 1
    verdicts = episodes + trained * turns * algorithm.rubric if s.models["judge"][0] else 0
    return (
        f"Calls: up to {episodes:,} episodes. If each takes all its {s.max_rounds} rounds, that is "
        f"{episodes * s.max_rounds:,} searches and {verdicts:,} verdicts of an LLM"
    )


def check_gap(gap: float, lag: float, width: int) -> None:
    """If sampler and trainer are different policies, every gradient is silently wrong."""
    limit = ROUNDING[width] + PER_STEP_OF_LAG * lag
    if not gap <= limit:  # NaN too
        cause = "Lower --lr or --max-staleness" if lag else "On a GPU, try --no-fast-path"
        raise UserError(
            f"the sampler and the trainer differ by {gap:.2g} in log π, and rounding and lag "
            f"explain {limit:.2g} at most. {cause}. This step is not saved"
        )


def _kind(question: Question) -> str:
    if not gold_facts(question):
        return "an answer that no page can show"
    return "gold hops" if question.hops else "only a gold answer"


def check_for_outage(episodes: Sequence[Episode]) -> None:
    """A few void episodes merely leave their pools. If most are void, there is nothing to learn."""
    errors = [episode.error for episode in episodes if episode.error]
    if 2 * len(errors) > len(episodes):
        raise Outage(f"{len(errors)} of {len(episodes)} episodes failed: {errors[0]}")
    check_verdicts(episodes)


def check_verdicts(episodes: Sequence[Episode]) -> None:
    """Matching answers need no judge, so one that is down can hide behind them."""
    missing = [e for e in episodes if e.end == "failed" and e.answer is not None]
    given = {e.question.id for e in judged_like(missing, episodes)}
    if len({e.question.id for e in missing}) > max(1, len(given)):  # one question proves nothing
        raise Outage(f"{len(missing)} answers got no verdict: {missing[0].error}")


def check_signal(episodes: Sequence[Episode], algorithm: Algorithm, cause: str) -> dict[str, float]:
    """How much of a step has nothing to teach: flat pools, and turns without a score."""
    turns = [turn for episode in episodes for turn in episode.turns]

    flat: dict[tuple[str, str], bool] = {}
    for episode in episodes:
        for turn in episode.turns if episode.correct is not None else []:
            if turn.reward is not None:
                pool = episode.question.id, turn.role
                flat[pool] = flat.get(pool, True) and not turn.advantage

    row = {"flat_pools": sum(flat.values()) / max(1, len(flat))}

    # Over half of any one role is an outage: that role would go untrained.
    totals = Counter(turn.role for turn in turns if algorithm.rubric and not turn.malformed)
    unjudged = Counter(turn.role for turn in turns if turn.rubric is None)
    for role, total in totals.items():
        if 2 * unjudged[role] > total:
            raise Outage(f"{unjudged[role]} of {total} {role} turns have no score: {cause}")
        row[f"unjudged_{role}"] = unjudged[role]

    advantages = [turn.advantage for turn in turns if turn.reward is not None]
    if turns and not advantages:
        raise UserError("no turn got a reward; if it reads the rubric, set rubric=True")
    if not all(A is not None and math.isfinite(A) for A in advantages):
        raise UserError("an algorithm's rule must set turn.advantage to a finite number")
    return row


def warn(log: Log) -> None:
    """Say if the steps so far have taught nothing, or have left turns out."""
    steps = [row for row in log.rows() if "flat_pools" in row]
    if not steps:
        return

    say = log.ranks.print
    never_right = all(row["accuracy"] == 0 for row in steps)
    if all(row["flat_pools"] == 1 for row in steps):
        cause = "a question's episodes all end alike; try a larger --group-size or --temperature"
        if never_right:
            cause = (
                "no episode was right; it needs a cold start (train_sft.py), or easier questions"
            )
        elif all(row["accuracy"] == 1 and not row["end_failed"] for row in steps):
            cause = "every episode was right; it needs harder questions"
        say(f"warning: nothing was learned in {len(steps)} steps: every pool was flat, as {cause}")
    elif never_right:
        say(f"warning: no episode was right in {len(steps)} steps, so the outcome taught nothing")

    for name in sorted({name for row in steps for name in row if name.startswith("unjudged_")}):
        if count := sum(row.get(name, 0) for row in steps):
            role = name.removeprefix("unjudged_")
            say(f"warning: {count} {role} turns got no rubric score, and were not trained on")


def conclude(log: Log, last: int) -> None:
    if scores := [row for row in log.rows() if "eval_accuracy" in row and row["step"] <= last]:
        log.ranks.print(
            "Held-out accuracy on {1[eval_questions]} questions: {0[eval_accuracy]:.1%} before, "
            "{1[eval_accuracy]:.1%} after step {1[step]}".format(scores[0], scores[-1])
        )
    warn(log)
