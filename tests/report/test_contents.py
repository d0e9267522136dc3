"""What a report holds. test_page.py reads the same through a browser."""

import base64
import random
import re
from pathlib import Path

import pytest
from helpers import call, lines, play, report_data, script, world, write

from itersynth.advantages import ALGORITHMS, Algorithm, assign_advantages
from itersynth.episode import Episode, Hop, Message, Question, Turn
from itersynth.files.storage import write_json
from itersynth.report import write as writing
from itersynth.report.arithmetic import explain
from itersynth.report.headline import of_training
from itersynth.report.turns import in_full
from itersynth.rewards import outcome
from itersynth.run.episodes import to_record
from itersynth.run.metrics import breakdown, episode_stats

SETTINGS = {"alpha": 0.5, "gamma": 0.9999}
PAGES = {
    "mill": [
        {"title": "Aldermill", "text": "Aldermill was built by Ines Varga. It has two wheels."}
    ],
    "born": [{"title": "Ines Varga", "text": "Ines Varga was born in 1815."}],
}
HOPS = Hop("who built Aldermill", "Ines Varga"), Hop("when was Ines Varga born", "1815")
QUESTION = Question("q", "When was the builder of Aldermill born?", ("1815",), HOPS)


def group(rubrics, correct):
    roles = ["planner", "synthesizer"] * 9
    return [
        Episode(
            Question("q", "?"),
            turns=[Turn(role, [], rubric=r) for role, r in zip(roles, scores, strict=False)],
            correct=right,
        )
        for scores, right in zip(rubrics, correct, strict=True)
    ]


def lines_of(episodes, algorithm):
    assign_advantages(episodes, algorithm, **SETTINGS)
    notes = explain(episodes, algorithm, SETTINGS)
    return [notes[id(turn)] for episode in episodes for turn in episode.turns]


@pytest.mark.parametrize(
    ("name", "pool", "advantage"),
    [
        # The Synthesizers' rewards are 1.5 and 0.5.
        ("rdpo", "2 synthesizer turns of this question, μ = 1, σ = 0.5", "−1"),
        # All six are 1, 1.5, 1.5, 0, 0.5 and −0.5: μ = 4 / 6, and σ² = 6 / 6 − μ² = 5 / 9.
        ("rdpo-mixed", "6 turns of this question, μ = 0.66667, σ = 0.7454", "−0.2236"),
    ],
)
def test_the_worked_example(name, pool, advantage):
    episodes = group([[0, 1, 1], [0, 1, -1]], [True, False])
    reward, members, A = lines_of(episodes, ALGORITHMS[name])[4]
    assert reward == "r = r_acc + α · r_rubric = 0 + 0.5 × 1 = 0.5"
    assert members == f"Pool: {pool}" and A.endswith(f" = {advantage}")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_line_of_arithmetic_is_true(name):
    rng = random.Random(0)
    checked = 0
    for _ in range(30):
        rubrics = [rng.choices([None, -1, 0, 0.3, 1], k=rng.randint(1, 5)) for _ in range(4)]
        episodes = group(rubrics, rng.choices([True, True, False, None], k=4))
        for line in sum(lines_of(episodes, ALGORITHMS[name]), []):
            if found := re.search(r"= ([-−+×^/()\d.e ]+) = (\S+)$", line):
                sums = [side.translate({8722: "-", 215: "*", 94: "**"}) for side in found.groups()]
                assert eval(sums[0]) == pytest.approx(eval(sums[1]), abs=2e-3), line
                checked += 1
    assert checked > 100


def test_a_rule_of_ones_own_is_given_no_pool():
    def raw(group):
        for turn in (turn for episode in group for turn in episode.turns):
            turn.advantage = turn.reward

    assert lines_of(group([[0]], [True]), Algorithm(outcome, rule=raw)) == [
        ["r = r_acc = 1", "A = 1, by your own rule"]
    ]


def summarised(*summaries, question=QUESTION, **settings):
    replies = []
    for query, summary in zip(["mill", "born", "none"], summaries, strict=False):
        replies += [call(query=query), f"<summary>{summary}</summary>"]
    settings = {"search": lambda query: PAGES.get(query, [])} | settings
    return play([*replies, "<answer>1851</answer>"], question, rubric=True, **settings)


def histories(episode):
    facts = in_full(episode, {})["facts"]
    return [[(e["round"], e["what"], e.get("instead", "")) for e in f["events"]] for f in facts]


def test_a_fact_is_followed_through_the_summaries():
    episode = summarised(
        "Ines Varga built Aldermill.",
        "Ines Varga built Aldermill. Ines Varga was born in 1851.",
        "Nothing new.",
    )
    assert histories(episode) == [
        [(1, "found", ""), (1, "kept", ""), (2, "kept", ""), (3, "dropped", "")],
        [(2, "found", ""), (2, "altered", "Ines Varga was born in 1851.")],
    ]
    assert in_full(episode, {})["turns"][3]["unsupported"] == ["1851"]
    assert [turn.reasons for turn in episode.turns[2:5]] == [
        ["+1.00: its results show the next gold fact"],
        # Of Varga, Aldermill and 1851, one is invented: (1 − 1/12) / 2 − 1
        ["-0.54: it keeps 1 of 2 gold facts; invented 0.33, pasted 0.00"],
        ["-0.50: its results don't show the next gold fact"],
    ]


@pytest.mark.parametrize(
    ("summary", "what"),
    [
        ("Who built Aldermill: Otto Berg. Ines Varga was born.", "altered"),
        ("Who built Aldermill: Aldermill.", "altered"),
        ("Otto Berg built Aldermill.", "altered"),
        ("I still don't know who built Aldermill.", "dropped"),
        ("Tried: who built Aldermill. It was Ines Varga.", "kept"),
        ("Aldermill was built in 1790. Its builder is Ines Varga.", "kept"),
    ],
)
def test_what_counts_as_altered(summary, what):
    assert histories(summarised(summary))[0][1][1] == what


def test_an_answer_alone_is_followed_too():
    episode = summarised("-", "Born in 1815.", "Born in 1851.", question=QUESTION._replace(hops=()))
    assert histories(episode) == [
        [(2, "found", ""), (2, "kept", ""), (3, "altered", "Born in 1851.")]
    ]


@pytest.mark.parametrize("agent", ["itersynth", "iterresearch", "react", "rag"])
def test_results_are_split_where_the_prompt_cut_them(agent):
    text = " ".join(f"word{n} <think>" for n in range(300)) + " born in 1815."
    first = f"<report>r</report>{call(query='x')}"
    replies = [first, "<summary>s</summary>", "<answer>?</answer>"]
    replies = {"itersynth": replies, "rag": replies[2:]}.get(agent, replies[::2])
    settings = dict(agent=agent, prompts="brief", search=lambda query: [text], snippet_chars=9000)
    question = QUESTION._replace(hops=())

    whole = in_full(play(replies, question, **settings), {})
    assert whole["turns"][0]["unseen"] == "" and whole["facts"][0]["events"][0]["what"] == "found"

    if agent != "react":  # which trims nothing: its context is full
        episode = play(replies, question, max_context=800, **settings)
        turn = in_full(episode, {})["turns"][0]
        prompt = episode.turns[agent != "rag"].prompt
        assert f"<results>\n{turn['seen']} […]" in prompt and turn["unseen"].endswith("1815.")
        assert histories(episode) == [[(1, "trimmed", "")]]


def test_text_outside_the_tags_is_kept():
    reply = f"<think>Hm.</think>First the mill.\n{call(query='mill')}\nThen the year."
    turn = in_full(play([reply, "no tags", "<answer>x</answer>"]), {})["turns"][0]
    assert (turn["thinking"], turn["rest"].split()) == (
        "Hm.",
        "First the mill. Then the year.".split(),
    )


@pytest.mark.parametrize(
    ("high", "word"),
    [
        ({"flat_pools": 0.8}, "80% of pools were flat"),
        ({"end_failed": 25}, "20% of episodes were void"),
        ({"eval_end_failed": 2}, "2 held-out episodes were void"),
        ({"unjudged_planner": 100}, "10% of turns were unjudged"),
        ({"sampler_gap": 0.2}, "sampler gap reached 0.2"),
    ],
)
def test_warnings(high, word):
    usual = dict(step=1, flat_pools=0.2, end_answered=100, turns=900, sampler_gap=0.02)
    assert of_training([usual], {"algorithm": "rdpo"})["warnings"] == []
    (warning,) = of_training([usual | high], {"algorithm": "rdpo"})["warnings"]
    assert word in warning


def test_the_cost_is_of_every_step_and_evaluation():
    rows = [
        dict(step=0, eval_search_requests=7, eval_response_tokens=50.5),
        dict(step=1, search_requests=10, judge_prompt_tokens=300, response_tokens=40.5),
    ]
    assert of_training(rows, {})["cost"] == {"search_requests": 17, "judge_prompt_tokens": 300}


def test_what_does_not_fit_is_still_listed_and_wrong_ones_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "ROOM", 60_000)
    rng = random.Random(0)

    def noise(size):
        return base64.b64encode(rng.randbytes(size)).decode()

    episodes = []
    for i in range(300):
        turn = Turn("reader", [Message("user", noise(10**6 if i == 1 else 300))])
        question = Question(str(i), noise(300), ("a",))
        episodes.append(Episode(question, turns=[turn], correct=i % 10 != 1, end="answered"))
    write(tmp_path / "episodes.jsonl", map(to_record, episodes))
    summary = episode_stats(episodes) | breakdown([], []) | {"judge": "rule", "cost": {}}
    write_json(tmp_path / "summary.json", summary)
    write_json(tmp_path / "settings.json", {"settings": {}})
    writing.write_report(tmp_path)

    run, (full,) = report_data(tmp_path)
    assert [row[0] for row in run["sets"][0]["rows"]] == list(map(str, range(300)))
    assert run["cut_at"] == 64 and (tmp_path / "report.html").stat().st_size < 80_000 + 40_000
    assert list(full)[:29] == list(range(11, 300, 10)) and 1 not in full and 29 < len(full) < 100


def test_only_runs_on_the_same_questions_stand_side_by_side(tmp_path):
    questions = lines(Path(world()[1]))
    for name, some in {"a": questions[:2], "b": questions[2:4]}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name / "dev.jsonl", some)
    data = "--data", tmp_path / "a/dev.jsonl", tmp_path / "b/dev.jsonl", *world()[2:]
    script("eval", "--model", "teacher", "--agent", "direct", "react", *data, "--out", tmp_path)

    run, _ = report_data(tmp_path)
    assert run["alike"] == [[f"{name}-dev-direct", f"{name}-dev-react"] for name in "ab"]
    assert run["turned"]["b-dev-react"] == [0, 1] and "| a/dev | direct |" in run["comparison"]
