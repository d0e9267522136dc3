"""The papers' claims, tried at small scale. docs/results.md has the outcomes.

For each experiment that is named, this runs the seeds that have no score in experiments/results,
JOBS (2) at a time. Then it prints every arm's figures, and brings the docs' plots and table of
claims up to date. So after --again, `git diff` shows your scores against ours.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from experiments.hard import world_files
from experiments.plots import figure_of, interval, minus, plot
from experiments.protocol import EXPERIMENTS
from experiments.scores import files, fill, read_scores

DOCS = Path(__file__).parent.parent / "docs"


class Claim(NamedTuple):
    text: str
    paper: str  # the difference that it reports
    experiment: str
    arm: str
    other: str  # the arm that is subtracted
    figure: str = ""  # accuracy, unless it is named


CLAIMS = [
    Claim("RDPO beats GRPO", "+1.8", "pools", "rdpo", "grpo"),
    Claim("… that has the same rubric", "", "pools", "rdpo", "grpo-rubric"),
    Claim("… and more SFT", "", "pools", "rdpo", "sft"),
    Claim("… and GRPO, with a mended rubric", "", "rubric", "rdpo, watchful", "grpo"),
    Claim("Role pools beat one mixed pool", "+3.5", "pools", "rdpo", "rdpo-mixed"),
    Claim("… with a noisy judge", "", "judges", "rdpo, noisy", "rdpo-mixed, noisy"),
    Claim("… with one that is kind to summaries", "", "judges", "rdpo, kind", "rdpo-mixed, kind"),
    Claim("Two roles beat one", "+2.7, +2.9", "agents", "itersynth", "iterresearch"),
    Claim("… for the same tokens", "", "agents", "itersynth", "iterresearch", "right within 900"),
    Claim("Two roles beat ReAct", "+4.5, +5.5", "agents", "itersynth", "react"),
    Claim("… for the same tokens", "", "agents", "itersynth", "react", "right within 900"),
    Claim("Training improves the Planner", "+41.1", "swap", "rdpo", "cold planner"),
    Claim("… and the Synthesizer", "+17.4", "swap", "rdpo", "cold synthesizer"),
    Claim("EAPO takes fewer rounds than GSPO", "−1.09", "discount", "eapo", "gspo", "rounds"),
    Claim("… as accurately", "", "discount", "eapo", "gspo"),
    Claim("Ours: `recall` helps a tight summary", "", "recall", "recall", "search again"),
    Claim("… that keeps the right facts", "", "recall", "recall", "choose"),
]

PANELS = {  # the figures in each experiment's plot
    "pools": ["accuracy", "overlooks a miss"],
    "rubric": ["accuracy", "overlooks a miss"],
    "judges": ["accuracy"],
    "agents": ["accuracy", "tokens", "right within 900"],
    "swap": ["accuracy"],
    "discount": ["accuracy", "rounds"],
    "recall": ["accuracy", "tokens"],
    "default": ["accuracy"],
}


def row(claim: Claim) -> list[str]:
    scores = read_scores(claim.experiment)
    suffix = f": {claim.figure}" if claim.figure else ""
    arms = [scores.get(arm + suffix, []) for arm in (claim.arm, claim.other)]
    differences = minus(*arms)
    here = interval(differences, claim.figure or "accuracy", "+") if differences else "not run"

    name = claim.experiment
    compared = f"{claim.arm} − {claim.other}{suffix}"
    repeat = f"[`{name}`](#{name}), {EXPERIMENTS[name].minutes} min"
    return [claim.text, claim.paper, f"**{here}**", compared, str(len(differences)), repeat]


def claims_table() -> str:
    header = ["Claim", "Paper", "Here", "What is subtracted", "Seeds", "Experiment"]
    rows = [header, ["---"] * len(header), *map(row, CLAIMS)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def publish(name: str) -> None:
    scores = read_scores(name)
    for key, values in scores.items():
        print(f"{name:9} {key:36} {interval(values, figure_of(key))}")
    if name in PANELS:
        plot(scores, PANELS[name], DOCS / f"img/{name}.svg")

    page = DOCS / "results.md"
    text = re.sub(r"\| Claim \|.*\n(\|.*\n)+", claims_table(), page.read_text("utf-8"))
    page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.claims", description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--again", action="store_true", help="first delete the stored scores")
    arguments = parser.parse_args()

    world_files()
    for name in arguments.names:
        for path in files(name) if arguments.again else ():
            path.unlink(missing_ok=True)

        experiment = EXPERIMENTS[name]
        print(f"{name}: all its seeds take about {experiment.minutes} minutes on two cores")
        fill(name, experiment)
        publish(name)


if __name__ == "__main__":
    main()
