"""Score an agent on questions with answers.

    python eval.py --model runs/train_rdpo/final
    python eval.py --model Qwen/Qwen3-8B --data q.jsonl --corpus c.jsonl --out runs/mine
    python eval.py --agent direct rag react iterresearch itersynth --out runs/agents

Writes episodes.jsonl, summary.json and report.html. Several --model, --data or --agent values each
get a folder, and one table compares them. The same command carries on where it stopped.
"""

import itertools
import re
from collections import ChainMap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from itersynth.distributed import Ranks
from itersynth.files.card import is_server
from itersynth.files.errors import UserError
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import ignore_in_git, write_text
from itersynth.questions import load_questions
from itersynth.report.write import write_report
from itersynth.run.build import Loaded
from itersynth.run.collect import collect
from itersynth.run.episodes import read_episodes
from itersynth.run.metrics import paired_difference
from itersynth.settings import EVAL_RESAMPLES, FIRST_FLAGS, CollectFlags, resolve

HEADER = """\
| Data | Agent | Questions | Accuracy | 95% interval | Rounds | Tokens | Peak context | Failed \
| EM | F1 | Model | Points from the first |
|---|---|---|---|---|---|---|---|---|---|---|---|---|
"""
ROW = """\
| {} | {agent} | {questions} | {accuracy:.1%} | {interval[0]:.1%} to {interval[1]:.1%} \
| {rounds:.1f} | {:,.0f} | {peak_context:,} | {endings[failed]} | {exact_match:.1%} | {f1:.1%} \
| {model} | {} |
"""


@dataclass(frozen=True, kw_only=True)
class EvalFlags(CollectFlags):
    resample_malformed: int = flag(EVAL_RESAMPLES, "times to draw a malformed action again")


def run(given: dict[str, Any]) -> str:
    settings = resolve(EvalFlags, given, "eval")
    collect(settings, load_questions(settings, "test"))
    return settings.out


def compare(runs: list[EvalFlags]) -> None:
    data = short_names([Path(s.data or "world").with_suffix("").parts for s in runs])
    models = short_names([(s.model, s.api_model) if s.api_model else (s.model,) for s in runs])
    folders = []
    for s, name, model in zip(runs, data, models, strict=True):
        parts = [name, s.agent, model[-100:]] if len(set(models)) > 1 else [name, s.agent]
        folders.append(Path(s.out, "-".join(re.sub(r"[/\\:]+", "-", part) for part in parts)))
    if len(set(folders)) < len(runs):
        raise UserError("two --data files, two agents or two models have the same name")

    # A bad file stops us before anything is spent.
    questions = [load_questions(settings, "test") for settings in runs]

    table = HEADER
    loaded: Loaded = {}
    for i, settings in enumerate(runs):
        if i and settings.model != runs[i - 1].model:  # a model's runs follow each other
            loaded.clear()
        summary = collect(replace(settings, out=str(folders[i])), questions[i], loaded=loaded)

        first = data.index(data[i])  # the first row on the same questions
        pair = (read_episodes(folders[n] / "episodes.jsonl") for n in (first, i))
        points = [100 * share for share in paired_difference(*pair)]
        difference = "{:+.1f} ({:+.1f} to {:+.1f})".format(*points) if i != first else ""
        tokens = summary["prompt_tokens"] + summary["response_tokens"]
        table += ROW.format(data[i], tokens, difference, **summary | {"model": models[i]})
        if summary["tools"] or not i:
            used = summary | {"tools": ", ".join(summary["tools"]) or "none"}

    table += "\nJudge: {judge}. Search: {search}. Tools: {tools}.\n".format(**used)
    ranks = Ranks()
    ranks.print(table)
    out = Path(runs[0].out)
    ranks.on_rank_zero(ignore_in_git, out, ["/report.html"])  # it holds the questions
    ranks.on_rank_zero(write_text, out / "comparison.md", table)
    ranks.on_rank_zero(write_report, out, list(itertools.chain(*questions)), None, folders)
    ranks.print(f"Wrote {out / 'comparison.md'} and report.html")


def short_names(paths: list[tuple[str, ...]]) -> list[str]:
    """The last part of each path, or as many parts as it takes to tell them apart."""
    length = 1
    while len({path[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return ["/".join(path[-length:]) for path in paths]


def each_model(given: dict[str, Any]) -> list[dict[str, str]]:
    """Each --model. Servers take the --api-model names in order, or one server takes them all."""
    listed = [{"model": model} for model in given.get("model", [])] or [{}]
    names = [{"api_model": name} for name in given.get("api_model", [])]
    if len(listed) == 1:
        return [listed[0] | name for name in names or [{}]]

    servers = [one for one in listed if is_server(one["model"])]
    if names and len(names) != len(servers):
        raise UserError(f"give an --api-model for each of the {len(servers)} servers in --model")
    for server, name in zip(servers, names, strict=False):
        server.update(name)
    return [one if one in servers else one | {"api_model": "", "api_body": ""} for one in listed]


def main() -> None:
    given = parse_flags(EvalFlags, __doc__, FIRST_FLAGS, ("model", "api_model", "data", "agent"))
    choices = [[{name: one} for one in given[name]] for name in ("data", "agent") if name in given]
    runs = [
        {**given, **ChainMap(*choice)} for choice in itertools.product(each_model(given), *choices)
    ]
    if len(runs) == 1:
        run(runs[0])
    else:
        compare([resolve(EvalFlags, flags, "eval") for flags in runs])


if __name__ == "__main__":
    run_script(main)
