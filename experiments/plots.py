"""Intervals, tables and plots for the experiments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

Curves = Mapping[str, Sequence[Sequence[tuple[Any, float]]]]  # label → seed → points


def t_95(seeds: int) -> float:
    """Student's t. With t = √ν · tan θ, the density of θ is proportional to cos^(ν−1) θ."""
    nu = seeds - 1
    theta = np.linspace(0, np.pi / 2, 1_000_000)
    mass = np.cumsum(np.cos(theta) ** (nu - 1))
    return float(np.sqrt(nu) * np.tan(np.interp(0.95 * mass[-1], mass, theta)))


def half_width(values: Sequence[float]) -> float:
    return t_95(len(values)) * stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def interval(values: Sequence[float], scale: float = 100, digits: int = 1) -> str:
    """The mean over seeds, and half of its 95% interval."""
    if len(values) < 2:
        return "".join(f"{scale * value:.{digits}f}" for value in values) or "never"
    return f"{scale * fmean(values):.{digits}f} ± {scale * half_width(values):.{digits}f}"


def minus(a: Sequence[float], b: Sequence[float]) -> list[float]:
    """Differences paired by seed, which decides the order of the questions in both arms."""
    return [x - y for x, y in zip(a, b, strict=True)]


def by_seed(
    xs: Sequence[float], results: Sequence[Sequence[float]]
) -> list[list[tuple[float, float]]]:
    """From every seed's value at each x, to a curve for each seed."""
    return [list(zip(xs, ys, strict=True)) for ys in zip(*results, strict=True)]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(
        "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]),
        end="\n\n",
        flush=True,
    )


def plot(
    name: str, x_label: str, panels: Mapping[str, Curves], levels: Mapping[str, float] | None = None
) -> None:
    """Each curve is a mean over seeds, with its 95% interval."""
    plt.rcParams.update(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "",
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )
    figure, axes = plt.subplots(
        1, len(panels), figsize=(1 + 4.2 * len(panels), 3), squeeze=False, layout="constrained"
    )
    for axis, (y_label, curves) in zip(axes[0], panels.items(), strict=True):
        for label, seeds in curves.items():
            ys = [[y for _, y in points] for points in zip(*seeds, strict=True)]
            xs = [x for x, _ in seeds[0]]
            errors = [half_width(y) for y in ys]
            axis.errorbar(
                xs, [fmean(y) for y in ys], errors, marker="o", markersize=4, capsize=3, label=label
            )
        for label, level in (levels or {}).items():
            axis.axhline(level, color="grey", linestyle=":", label=label)
        axis.set(xlabel=x_label, ylabel=y_label)
        if len(xs) > 1:
            axis.legend(frameon=False)
        else:
            axis.margins(x=0.25)
    Path("docs/img").mkdir(parents=True, exist_ok=True)
    figure.savefig(f"docs/img/{name}.svg", metadata={"Date": None, "Creator": None})
