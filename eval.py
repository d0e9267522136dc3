"""Score an agent on questions with answers.

    python eval.py --model runs/train_rdpo/final
    python eval.py --model Qwen/Qwen3-8B --data questions.jsonl --corpus corpus.jsonl --out runs/mine
    python eval.py --agent itersynth iterresearch react --out runs/agents

Writes episodes.jsonl, summary.json and report.html. Several --agent or --data values each get a folder, and
one table compares them. The same command carries on where it stopped.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from itersynth.collect import collect, describe
from itersynth.distributed import Ranks
from itersynth.errors import UserError
from itersynth.flags import flag, parse_flags, run_script
from itersynth.questions import load_questions
from itersynth.settings import EVAL_RESAMPLES, CollectFlags, resolve
from itersynth.storage import atomic


@dataclass(frozen=True, kw_only=True)
class EvalFlags(CollectFlags):
    resample_malformed: int = flag(EVAL_RESAMPLES, "times to draw a malformed action again")


def comparison(rows: list[tuple[str, dict[str, Any]]]) -> str:
    lines = [
        "| Data | Agent | Questions | Accuracy | 95% interval | Rounds | Tokens | Peak context | Failed | EM | F1 |",
        "|---" * 11 + "|",
    ]
    for data, s in rows:
        lines.append(
            f"| {data} | {s['agent']} | {s['questions']} | {s['accuracy']:.1%} "
            f"| {s['interval'][0]:.1%} to {s['interval'][1]:.1%} | {s['rounds']:.1f} "
            f"| {s['prompt_tokens'] + s['response_tokens']:,.0f} | {s['peak_context']:,} | {s['endings']['failed']} "
            f"| {s['exact_match']:.1%} | {s['f1']:.1%} |"
        )
    return "\n".join([*lines, "", f"Judge: {s['judge']}. Search: {s['search']}. Tools: {', '.join(s['tools'])}.\n"])


def main() -> None:
    given = parse_flags(EvalFlags, __doc__, several=("agent", "data"))
    agents, files = given.pop("agent", ()), given.pop("data", ("",))
    base, ranks = resolve(EvalFlags, given, "eval"), Ranks()
    runs = [replace(base, data=data, agent=agent) for data in files for agent in agents or [base.agent]]
    names = [Path(run.data or "world").stem for run in runs]
    if len(runs) > 1:
        runs = [replace(run, out=f"{run.out}/{name}-{run.agent}") for run, name in zip(runs, names, strict=True)]
    if len({run.out for run in runs}) < len(runs):
        raise UserError("two --data files, or two agents, have the same name")
    questions = [load_questions(run, "test") for run in runs]  # a bad file stops us before anything is spent

    summaries = []
    for run, asked in zip(runs, questions, strict=True):
        summaries.append(collect(run, ranks, asked))
        ranks.print(f"{describe(summaries[-1])}\nWrote {Path(run.out, 'summary.json')} and report.html")
    if len(runs) > 1 and ranks.rank == 0:
        print(table := comparison(list(zip(names, summaries, strict=True))))
        with atomic(Path(base.out, "comparison.md")) as scratch:
            scratch.write_text(table, encoding="utf-8")
    ranks.close()


if __name__ == "__main__":
    run_script(main)
