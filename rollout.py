"""Run an agent: on one question, with its rounds shown live, or on a file of them.

    python rollout.py --question "Who is Bako of Ashford's rival's mentor?"
    python rollout.py --model Qwen/Qwen3-8B --data questions.jsonl --corpus corpus.jsonl --out runs/mine
    python rollout.py --model teacher --out runs/teacher        (episodes for train_sft.py)

Writes episodes.jsonl and report.html. The same command carries on where it stopped.
"""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from itersynth.collect import collect, describe
from itersynth.distributed import Ranks
from itersynth.episode import Question, Turn, read_episodes
from itersynth.errors import UserError
from itersynth.flags import flag, parse_flags, run_script
from itersynth.questions import load_questions, question_record
from itersynth.settings import CollectFlags, resolve
from itersynth.storage import write_lines


@dataclass(frozen=True, kw_only=True)
class RolloutFlags(CollectFlags):
    question: str = flag("", "one question, in place of --data")
    select_from: float = flag(
        0.2, "with --group-size, the lowest success rate that selected.jsonl takes", high=1, may_change=True
    )
    select_to: float = flag(0.6, "the highest success rate that selected.jsonl takes", high=1, may_change=True)


def show(turn: Turn) -> None:
    text = f"\n[{turn.role}] {turn.response.strip()}" + (f"\n{turn.observation}" if turn.observation else "")
    # A page must not be able to send commands to the terminal.
    print("".join(c if c.isprintable() or c in "\n\t" else " " for c in text), flush=True)


def select(settings: RolloutFlags, questions: list[Question]) -> str:
    """Choosing RL questions (IterResearch): a group teaches most when some of its episodes succeed and some fail."""
    tries, out = defaultdict(list), Path(settings.out)
    for episode in read_episodes(out / "episodes.jsonl"):
        if episode.correct is not None:
            tries[episode.question.id].append(episode.correct)
    rates = {name: sum(results) / len(results) for name, results in tries.items()}
    chosen = [q for q in questions if settings.select_from <= rates.get(q.id, -1) <= settings.select_to]
    write_lines(out / "selected.jsonl", map(question_record, chosen))
    band = f"{settings.select_from:.0%} to {settings.select_to:.0%}"
    return f"{len(chosen)} questions were solved {band} of the time: {out / 'selected.jsonl'}"


def main() -> None:
    given = parse_flags(RolloutFlags, __doc__)
    if "question" in given:
        if "data" in given or not given["question"].strip():
            raise UserError("give either --data or a --question that is not empty")
        given.setdefault("out", f"runs/question-{time.strftime('%Y%m%d-%H%M%S')}")
    settings, ranks = resolve(RolloutFlags, given, "rollout"), Ranks()
    if settings.question:
        questions = [Question("1", settings.question)]
    else:
        questions = load_questions(settings, "train", need_answers=False)
    ranks.print(describe(collect(settings, ranks, questions, show if settings.question else None)))
    if settings.group_size > 1 and not settings.question:
        ranks.print(ranks.on_rank_zero(lambda: select(settings, questions)))
    ranks.print(f"Wrote {Path(settings.out, 'episodes.jsonl')} and report.html")
    ranks.close()


if __name__ == "__main__":
    run_script(main)
