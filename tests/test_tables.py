"""The two baselines, an answer's sources, and one table for several models."""

import shutil

import pytest
from helpers import call, chat_reply, lines, play, script, write

from itersynth import weights
from itersynth.episode import Episode, Question
from itersynth.files.card import TINY
from itersynth.run.metrics import paired_difference

ANSWER = "<answer>Ada</answer>"


@pytest.fixture
def corpus(tmp_path):
    passages = [{"title": f"Well {n}", "text": f"Who dug it? {'Ada did. ' * 80}"} for n in range(5)]
    return str(write(tmp_path / "c.jsonl", passages))


def test_direct_has_no_tools_and_no_word_of_them():
    episode = play([ANSWER], agent="direct", data="needs no corpus")
    (turn,) = episode.turns
    assert episode.correct and episode.sources == []
    assert not any(word in turn.prompt.lower() for word in ("tool", "search", "result"))


def test_rag_searches_once_for_the_question(corpus):
    episode = play([ANSWER], agent="rag", corpus=corpus, results=2)
    (turn,) = episode.turns
    assert episode.correct and "- Well 1: Who dug it?" in turn.prompt and "tool" not in turn.prompt
    assert [source.title for source in episode.sources] == ["Well 0", "Well 1"]
    assert play([call(query="x")], agent="rag", corpus=corpus).end == "malformed"


def test_a_result_that_was_trimmed_away_is_no_source(corpus):
    replies = [call(query="dug"), ANSWER]
    episode = play(replies, agent="iterresearch", prompts="brief", corpus=corpus, max_context=600)
    shown = [n for n in range(5) if f"Well {n}: Who dug it?" in episode.turns[1].prompt]
    assert 0 < len(shown) < 5 and episode.sources == [(f"Well {n}", "") for n in shown]


def test_one_question_ends_with_its_answer_and_the_sources_that_bear_on_it(serve, tmp_path, capsys):
    passages = [
        {"title": "Quillon", "text": "Ada dug the well.", "url": "https://a.example/q"},
        {"title": "Tarn", "text": "This well is dry."},
    ]
    server = serve(lambda request: chat_reply(ANSWER))
    flags = (
        "--model",
        server.url,
        "--corpus",
        write(tmp_path / "c.jsonl", passages),
        "--agent",
        "rag",
    )
    script("rollout", *flags, "--question", "Who dug the well?", "--out", tmp_path / "out")
    assert capsys.readouterr().out.endswith(
        "Answer: Ada\n  Source: Quillon (https://a.example/q)\n"
    )
    assert len(lines(tmp_path / "out/episodes.jsonl")[0]["sources"]) == 2


def test_the_paired_difference():
    def run(results):
        return [Episode(Question(str(i), ""), correct=right) for i, right in enumerate(results)]

    # Of 18 questions, 6 are gained and 2 lost. The void one is left out.
    first = run([False] * 6 + [True] * 12 + [None])
    second = run([True] * 6 + [False] * 2 + [True] * 11)
    # With the halves, n = 20, the centre is 4/20 and the variance 9/20 − 0.2² = 0.41.
    # The interval is 0.2 ± 1.96 · √(0.41 / 20) = 0.2 ± 0.2806.
    assert paired_difference(first, second) == pytest.approx((4 / 18, -0.0806, 0.4806), abs=1e-4)


def test_several_models_are_each_loaded_once(tmp_path, monkeypatch):
    loads = []
    load = weights.load_model
    monkeypatch.setattr(
        weights, "load_model", lambda *given: loads.append(given[0]) or load(*given)
    )
    twin = shutil.copytree(TINY, tmp_path / "twin")
    flags = "--agent", "itersynth", "direct", "--limit", 8, "--out", tmp_path / "out"
    script("eval", "--model", "tiny", twin, *flags)

    rows = (tmp_path / "out/comparison.md").read_text().splitlines()[2:6]
    differences = [row.split("|")[-2].strip() for row in rows]
    assert loads == [TINY, twin] and differences[0] == "" and differences[1] == differences[3]
    assert differences[1].startswith("-") and differences[2] == "+0.0 (-19.6 to +19.6)"
