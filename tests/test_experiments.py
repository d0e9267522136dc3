"""The arithmetic behind docs/results.md."""

import pytest

from experiments.algorithms import episodes_needed
from experiments.plots import interval, minus, t_95


def test_an_interval_is_students_t():
    # Mean 0.5, and a sample deviation of 0.1:  4.303 · 0.1 / √3 = 0.248
    assert interval([0.4, 0.5, 0.6]) == "50.0 ± 24.8"


@pytest.mark.parametrize(("seeds", "in_the_tables"), [(2, 12.706), (6, 2.571), (31, 2.042)])
def test_students_t_for_any_number_of_seeds(seeds, in_the_tables):
    assert t_95(seeds) == pytest.approx(in_the_tables, abs=1e-3)


def test_pairing_removes_what_the_seeds_share():
    assert interval(minus([0.25, 0.75, 0.5], [0.0, 0.5, 0.25])) == "25.0 ± 0.0"


def test_episodes_needed_is_the_first_crossing():
    # 80% lies half-way from 70% to 90%
    assert episodes_needed(
        [(0, 0.6), (100, 0.7), (200, 0.9), (300, 0.7), (400, 0.9)]
    ) == pytest.approx(150)
    assert episodes_needed([(0, 0.6), (100, 0.79)]) is None
