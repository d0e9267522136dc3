"""Intervals and plots for the experiments."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

import matplotlib.pyplot as plt
import numpy as np

from experiments.scores import Scores

# A figure that is not listed is a share, and is shown in per cent.
DIGITS = {"tokens": 0, "rounds": 2, "malformed": 3}


def t_95(seeds: int) -> float:
    """Student's t. With t = √ν · tan θ, the density of θ is proportional to cos^(ν−1) θ."""
    nu = seeds - 1
    theta = np.linspace(0, np.pi / 2, 1_000_000)
    mass = np.cumsum(np.cos(theta) ** (nu - 1))
    return float(np.sqrt(nu) * np.tan(np.interp(0.95 * mass[-1], mass, theta)))


def half_width(values: Sequence[float]) -> float:
    return t_95(len(values)) * stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def minus(a: Sequence[float], b: Sequence[float]) -> list[float]:
    """Differences paired by seed, which decides the order of the questions in both arms."""
    return [x - y for x, y in zip(a, b, strict=True)]


def figure_of(key: str) -> str:
    return key.partition(": ")[2] or "accuracy"


def scaled(values: Sequence[float], figure: str) -> list[float]:
    return [value if figure in DIGITS else 100 * value for value in values]


def interval(values: Sequence[float], figure: str = "accuracy", sign: str = "") -> str:
    """The mean over seeds, and half of its 95% interval."""
    values = scaled(values, figure)
    digits = DIGITS.get(figure, 1)
    mean = f"{fmean(values):{sign},.{digits}f}".replace("-", "−")
    return f"{mean} ± {half_width(values):,.{digits}f}" if len(values) > 1 else mean


def plot(scores: Scores, figures: Sequence[str], path: Path) -> None:
    """A panel for each figure. A dot is a seed, and a bar the 95% interval of their mean."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    arms = [key for key in scores if figure_of(key) == "accuracy"]
    size = 1.5 + 3.6 * len(figures), 0.8 + 0.5 * len(arms)
    page, axes = plt.subplots(
        1, len(figures), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )

    for axis, figure in zip(axes[0], figures, strict=True):
        for y, arm in enumerate(arms):
            values = scores[arm if figure == "accuracy" else f"{arm}: {figure}"]
            xs = scaled(values, figure)
            axis.plot(xs, [y] * len(xs), "o", color=f"C{y}", alpha=0.35, markeredgewidth=0)
            axis.errorbar(fmean(xs), y, xerr=half_width(xs), color="black", marker="|", capsize=3)
            axis.text(fmean(xs), y - 0.2, interval(values, figure), ha="center", size=9)

        axis.set_xlabel(figure if figure in DIGITS else f"{figure}, %")
        axis.set_yticks(range(len(arms)), arms)
        axis.set_ylim(len(arms) - 0.6, -0.6)
        axis.margins(x=0.18)
        axis.spines[["top", "right"]].set_visible(False)
    page.savefig(path, metadata={"Date": None, "Creator": None})
    plt.close(page)
