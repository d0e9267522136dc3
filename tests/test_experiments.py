"""The arithmetic behind docs/results.md."""

import pytest
from helpers import ROOT

from experiments.algorithms import episodes_needed
from experiments.plots import interval, minus, t_95
from experiments.protocol import EXPERIMENTS, SEEDS, kind, noisy
from experiments.scores import read_scores
from itersynth.episode import Episode, Question, Turn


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


@pytest.mark.parametrize("name", ["pilot", "pools"])
def test_the_stored_scores_follow_the_protocol(name):
    scores, tokens = read_scores(name), read_scores(f"{name}-tokens")
    assert scores.keys() == EXPERIMENTS[name].keys()
    for arm, accuracies in scores.items():
        assert len(tokens[arm]) == len(accuracies) <= len(SEEDS[name])
        assert all(0 <= accuracy <= 1 for accuracy in accuracies)


def test_the_docs_give_the_pilots_figures():
    pilot = read_scores("pilot")
    page = " ".join((ROOT / "docs/results.md").read_text(encoding="utf-8").split())
    assert f"{interval(minus(pilot['grpo'], pilot['rdpo']))} points *below* `grpo`" in page
    assert f"{interval(minus(pilot['rdpo'], pilot['rdpo-mixed']))} above `rdpo-mixed`" in page


def test_the_kind_judge_lifts_only_the_synthesizer():
    right = Episode(Question("q", "?"), correct=True)
    assert kind(right, Turn("planner", [], rubric=-0.5)) == 1 + 0.5 * -0.5
    assert kind(right, Turn("synthesizer", [], rubric=-0.5)) == 1 + 0.5 * 0.25


def test_the_noisy_judge_errs_on_three_turns_in_ten():
    turn = Turn("planner", [], rubric=1.0)
    rewards = [noisy(Episode(Question("q", "?"), n, correct=False), turn) for n in range(2000)]
    assert sum(r != 0.5 for r in rewards) == pytest.approx(600, abs=60)
