"""The top of a report: a run in a few figures, and what looks wrong with it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from itersynth.run.metrics import mean, wilson

COSTS = ("_requests", "_cache_hits", "_prompt_tokens", "_response_tokens")
Row = dict[str, Any]


def of_evaluation(summary: Row) -> dict[str, Any]:
    figures = []
    if summary["accuracy"] is not None:
        about = "95% interval {interval[0]:.1%} to {interval[1]:.1%}, on {questions:,} questions"
        figures.append(("Accuracy", f"{summary['accuracy']:.1%}", about.format(**summary)))
        standard = "{exact_match:.1%}, {f1:.1%}".format(**summary)
        figures.append(("Exact match, F1", standard, f"accuracy's judge: {summary['judge']}"))

    if summary["evidence_recall"] is not None:
        figures.append(("Evidence recall", f"{summary['evidence_recall']:.1%}", "of gold pages"))
    endings = ", ".join(f"{n:,} {end}" for end, n in summary["endings"].items() if n)
    figures.append(("Episodes", f"{summary['episodes']:,}", endings))

    if "rounds" in summary:  # unless every episode was void
        tokens = summary["prompt_tokens"] + summary["response_tokens"]
        figures.append(("An episode", f"{summary['rounds']:.1f} rounds", f"{tokens:,.0f} tokens"))

    void = summary["endings"]["failed"]
    warnings = [f"{void:,} episodes are void. Run the same command again."] if void else []
    return summary | {"figures": figures, "warnings": warnings}


def of_training(rows: list[Row], settings: Row) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for row in rows:
        total.update({name: value for name, value in row.items() if value})

    figures = []
    scores = [row for row in rows if row.get("eval_accuracy") is not None]
    for row in scores:
        row["eval_interval"] = wilson(row["eval_accuracy"], max(1, row["eval_questions"]))
    for row in scores[:1] + scores[1:][-1:]:
        when = f"after step {row['step']:,}" if row["step"] else "before"
        about = "95% interval {0[0]:.1%} to {0[1]:.1%}, on {1:,} questions"
        about = about.format(row["eval_interval"], row["eval_questions"])
        figures.append((f"Held-out, {when}", f"{row['eval_accuracy']:.1%}", about))

    steps = [row for row in rows if row["step"]]
    is_rl = "algorithm" in settings
    few = max(1, len(steps) // 10)
    name, title, form = ("accuracy", "In training", ".1%") if is_rl else ("loss", "Loss", ".3g")
    if len(values := [row[name] for row in steps if row.get(name) is not None]) > 1:
        change = f"{mean(values[:few]):{form}} → {mean(values[-few:]):{form}}"
        figures.append((title, change, f"over the first and last {few:,} of {len(steps):,} steps"))

    phases = {name: total[f"seconds_{name}"] for name in ("rollout", "update", "eval")}
    about = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in phases.items() if seconds)
    figures.append(("Time", _duration(sum(phases.values())), about))

    episodes = sum(count for name, count in total.items() if name.startswith("end_"))
    held_out = sum(count for name, count in total.items() if name.startswith("eval_end_"))
    cost = Counter(training_episodes=episodes, held_out_episodes=held_out)
    cost["trained_tokens"] = total["trained_tokens"]
    for name, count in total.items():
        service = name.removeprefix("eval_")
        cost[service] += count if service.endswith(COSTS) else 0
    return {"figures": figures, "warnings": _warnings(steps, total, episodes), "cost": +cost}


def _warnings(steps: list[Row], total: Mapping[str, float], episodes: int) -> list[str]:
    flat = total["flat_pools"] / max(1, len(steps))
    void = total["end_failed"] / max(1, episodes)
    unjudged = sum(count for name, count in total.items() if name.startswith("unjudged_"))
    unjudged /= max(1, unjudged + total["turns"])
    gap = max((row.get("sampler_gap") or 0 for row in steps), default=0)
    lost = total["eval_end_failed"]
    overlong = total["overlong_turns"]
    dropped = total["non_finite_updates"]

    checks = [
        (flat > 0.5, f"{flat:.0%} of pools were flat, and taught nothing: too easy or too hard."),
        (void > 0.02, f"{void:.0%} of episodes were void, as a service failed."),
        (lost, f"{lost:,} held-out episodes were void, as a service failed."),
        (unjudged > 0.02, f"{unjudged:.0%} of turns were unjudged, and not trained on."),
        (gap > 0.1, f"The sampler gap reached {gap:.2g} in log π: lag, or a fault of the sampler."),
        (overlong, f"{overlong:,} turns were over --max-context, and not trained on."),
        (dropped, f"{dropped:,} updates were not finite, and were dropped."),
    ]
    return [text for is_high, text in checks if is_high]


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds < 3600 else f"{seconds / 3600:,.1f} h"
