"""The arithmetic behind docs/results.md, and that the docs say what the stored scores do."""

import html
import itertools
import re

import pytest
from helpers import ROOT, call, play

from experiments import scores
from experiments.claims import PANELS, claims_table
from experiments.plots import figure_of, interval, minus, t_95
from experiments.protocol import EXPERIMENTS, kind, noisy, overlooks_a_miss, right_within, watchful
from experiments.scores import Experiment, fill, read_scores
from itersynth.episode import Episode, Hop, Question, Turn
from itersynth.files.storage import read_json

PAGE = (ROOT / "docs/results.md").read_text(encoding="utf-8")


def test_an_interval_is_students_t():
    # Mean 0.5, and a sample deviation of 0.1:  4.303 · 0.1 / √3 = 0.248
    assert interval([0.4, 0.5, 0.6]) == "50.0 ± 24.8"
    assert interval([-4, -5, -6], "rounds") == "−5.00 ± 2.48"


@pytest.mark.parametrize(("seeds", "in_the_tables"), [(2, 12.706), (6, 2.571), (31, 2.042)])
def test_students_t_for_any_number_of_seeds(seeds, in_the_tables):
    assert t_95(seeds) == pytest.approx(in_the_tables, abs=1e-3)


def test_pairing_removes_what_the_seeds_share():
    assert interval(minus([0.25, 0.75, 0.5], [0.0, 0.5, 0.25]), sign="+") == "+25.0 ± 0.0"


def right_as_often_as_the_seed(seed):
    return {"arm": [Episode(Question("q", "?"), n, correct=n < seed) for n in range(4)]}


def sample(episode):
    return episode.sample


def test_an_experiment_carries_on_from_its_stored_scores(monkeypatch, tmp_path):
    monkeypatch.setattr(scores, "RESULTS", tmp_path)
    # It was stopped between its two files, so seed 2 is in only one.
    scores.write_scores("x", {"arm": [0.9], "arm: sample": [9.0, 9.0]})
    fill("x", Experiment(right_as_often_as_the_seed, range(1, 4), 0, {"sample": sample}))
    assert read_json(tmp_path / "x.json") == {"arm": [0.9, 0.5, 0.75]}
    assert read_json(tmp_path / "x-other.json") == {"arm: sample": [9.0, 1.5, 1.5]}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_stored_scores_follow_the_protocol(name):
    experiment = EXPERIMENTS[name]
    stored = read_scores(name)
    assert {figure_of(key) for key in stored} == {"accuracy", *experiment.figures}
    assert {len(values) for values in stored.values()} == {len(experiment.seeds)}
    assert all(0 <= x <= 1 for key in stored if ": " not in key for x in stored[key])


def test_the_table_of_claims_is_made_from_the_scores():
    assert claims_table() in PAGE


@pytest.mark.parametrize("name", PANELS)
def test_each_plot_is_made_from_the_scores(name):
    drawn = html.unescape((ROOT / f"docs/img/{name}.svg").read_text(encoding="utf-8"))
    shown = {key: v for key, v in read_scores(name).items() if figure_of(key) in PANELS[name]}
    labels = [interval(values, figure_of(key)) for key, values in shown.items()]
    assert sorted(re.findall(r">([^<>]+ ± [^<>]+)<", drawn)) == sorted(labels)
    assert f"img/{name}.svg" in PAGE


def test_each_interval_in_the_prose_is_an_arms_or_a_paired_difference():
    known = set()
    for name in EXPERIMENTS:
        stored = read_scores(name)
        known |= {interval(values, figure_of(key)) for key, values in stored.items()}
        for a, b in itertools.permutations(stored, 2):
            if figure_of(a) == figure_of(b):
                known.add(interval(minus(stored[a], stored[b]), figure_of(a)))

    prose = " ".join((PAGE + (ROOT / "README.md").read_text(encoding="utf-8")).split())
    quoted = set(re.findall(r"−?\d[\d.,]* ± \d+(?:\.\d+)?", prose))
    assert quoted and not quoted - known


def test_the_kind_judge_lifts_only_the_synthesizer():
    right = Episode(Question("q", "?"), correct=True)
    assert kind(right, Turn("planner", [], rubric=-0.5)) == 1 + 0.5 * -0.5
    assert kind(right, Turn("synthesizer", [], rubric=-0.5)) == 1 + 0.5 * 0.25


def test_the_noisy_judge_errs_on_three_turns_in_ten():
    turn = Turn("planner", [], rubric=1.0)
    rewards = [noisy(Episode(Question("q", "?"), n, correct=False), turn) for n in range(2000)]
    assert sum(r != 0.5 for r in rewards) == pytest.approx(600, abs=60)


def test_an_answer_past_the_budget_is_wrong():
    turns = [Turn("planner", [], prompt_tokens=400, response_tokens=50)] * 2
    episode = Episode(Question("q", "?"), turns=turns, correct=True)
    assert right_within(900, episode) and not right_within(899, episode)


def test_the_rule_rubric_is_blind_to_a_namesakes_fact_as_the_docs_say():
    async def search(query):
        return [
            {"title": "Bako of Ashford", "text": "No rival is on file."},
            {"title": "Bako of Fenwick", "text": "Records say the rival is Nomi of Ashwick."},
        ]

    hop = Hop("rival of Bako of Ashford", "Lumi of Elmwick", "Bako of Ashford")
    question = Question("q", "Who is Bako of Ashford's rival?", (hop.answer,), (hop,))
    episodes = []
    for note in ("not found by search", "Nomi of Ashwick"):
        summary = f"<summary>{hop.query}: {note}.</summary>"
        replies = [call(query=[hop.query]), summary, "<answer>?</answer>"]
        episodes.append(play(replies, question, rubric=True, search=search))

    assert [overlooks_a_miss(episode) for episode in episodes] == [False, True]
    assert episodes[0].turns[1].rubric == episodes[1].turns[1].rubric

    # The watchful judge differs from it in that one turn.
    changed = [[watchful(e, turn) != 0.5 * turn.rubric for turn in e.turns] for e in episodes]
    assert changed == [[False, False, False], [False, True, False]]
    assert watchful(episodes[1], episodes[1].turns[1]) == 0.5 * -1
