"""Run an agent: on one question, with its rounds shown live, or on a file of them.

    python rollout.py --question "Who is Bako of Ashford's rival's mentor?"
    python rollout.py --model Qwen/Qwen3-8B --data q.jsonl --corpus c.jsonl --out runs/mine
    python rollout.py --model teacher --out runs/teacher        (episodes for train_sft.py)

Writes episodes.jsonl and report.html. The same command carries on where it stopped.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from itersynth.distributed import Ranks
from itersynth.episode import Episode, Question, Turn
from itersynth.files.errors import ServiceDown, UserError
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import write_lines
from itersynth.matching import hits, keeps, mentions
from itersynth.questions import load_questions, sometimes_solved
from itersynth.run.collect import collect
from itersynth.run.episodes import read_episodes
from itersynth.run.question_files import question_record
from itersynth.runner import Runner, question_jobs
from itersynth.settings import FIRST_FLAGS, CollectFlags, resolve


@dataclass(frozen=True, kw_only=True)
class RolloutFlags(CollectFlags):
    question: str = flag("", "one question, in place of --data")
    select_from: float = flag(0.2, "selected.jsonl's lowest success rate", high=1, may_change=True)
    select_to: float = flag(0.6, "and its highest; both need --group-size", high=1, may_change=True)


def show(turn: Turn) -> None:
    say(f"\n[{turn.role}] {turn.response.strip()}\n{turn.observation}".rstrip())


def show_answer(out: Path) -> None:
    """With the sources that state the answer, or that the question or the last summary names.

    If none does, all that it was shown.
    """
    episode = next(read_episodes(out / "episodes.jsonl"))
    answer = episode.answer or ""
    summaries = [turn.summary for turn in episode.turns if turn.summary]
    named = " ".join([episode.question.text, *summaries[-1:]])
    results = [hit for turn in episode.turns for hit in hits(turn.observation)]

    say(f"\nAnswer: {answer or 'none'}")
    sources = {}
    for title, url in episode.sources or []:
        source = f"{title} ({url})" if url else title
        own = [hit for hit in results if hit.startswith(" ".join(f"- {source}:".split()))]
        sources[source] = mentions(named, title) or any(keeps(hit, answer) for hit in own)

    bearing = [f"Source: {source}" for source, bears in sources.items() if bears]
    for line in bearing or [f"Shown: {source}" for source in sources]:
        say(f"  {line}")


def say(text: str) -> None:
    # A page must not be able to send commands to the terminal.
    print("".join(c if c.isprintable() or c in "\n\t" else " " for c in text), flush=True)


def select(settings: RolloutFlags, questions: list[Question]) -> None:
    path = Path(settings.out, "selected.jsonl")
    low = settings.select_from
    high = settings.select_to
    chosen = sometimes_solved(questions, read_episodes(path.with_name("episodes.jsonl")), low, high)
    write_lines(path, map(question_record, chosen))
    print(f"{len(chosen)} questions were solved {low:.0%} to {high:.0%} of the time: {path}")


def one_question(settings: RolloutFlags) -> list[Question]:
    if settings.data or not settings.question.strip():
        raise UserError("give either --data or a --question that is not empty")
    return [Question("1", settings.question)]


def ask(given: dict[str, Any]) -> Episode:
    settings = resolve(RolloutFlags, {"judge": "rule"} | given, "rollout")  # nothing is judged
    jobs = question_jobs(one_question(settings), 1, settings.seed)
    runner = Runner(settings, Ranks())
    (episode,) = runner.run(runner.open("model"), jobs)
    if episode.error:
        raise ServiceDown(episode.error)
    return episode


def run(given: dict[str, Any]) -> str:
    if "question" in given:
        given = {"out": time.strftime("runs/question-%Y%m%d-%H%M%S"), "judge": "rule"} | given
    settings = resolve(RolloutFlags, given, "rollout")

    if settings.question or "question" in given:
        collect(settings, one_question(settings), show)
        Ranks().on_rank_zero(show_answer, Path(settings.out))
    else:
        questions = load_questions(settings, "train", need_answers=False)
        collect(settings, questions)
        if settings.group_size > 1:
            Ranks().on_rank_zero(select, settings, questions)
    return settings.out


def main() -> None:
    run(parse_flags(RolloutFlags, __doc__, FIRST_FLAGS))


if __name__ == "__main__":
    run_script(main)
