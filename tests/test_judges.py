import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from helpers import call, chat_reply, play

from itersynth.episode import Action, Episode, Hop, Message, Question, Turn
from itersynth.errors import UserError
from itersynth.filtering import filter_episodes
from itersynth.judge import RuleJudge
from itersynth.llm_judge import RUBRICS, parse_rubric, parse_verdict, read_rubric
from itersynth.matching import exact_match
from itersynth.metrics import episode_stats, pass_at, wilson

PLANNER = read_rubric(RUBRICS / "planner.toml")


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("the Hague.", "Hague"),
        ("1,000", "1000"),
        ("Ｕ.Ｓ.Ａ.", "USA"),
        ("北京。", "北京"),
        ("A", "a"),
        ("Jean-Luc", "jean luc"),
    ],
)
def test_exact_match_forgives_form(answer, gold):
    assert exact_match(answer, ["other", gold])


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("3.5", "35"),
        ("-5", "5"),
        ("C", "C++"),
        ("", "A"),
        ("?", "!"),
        ("vitamin", "vitamin A"),
        ("Ada or Bob", "Ada"),
        ("काम", "कीम"),
    ],
)
def test_exact_match_does_not_forgive_meaning(answer, gold):
    assert not exact_match(answer, [gold])


CHAIN = Question("q", "?", ("Cy",), (Hop("boss of Al", "Bo", "Al"), Hop("boss of Bo", "Cy", "Bo")))


def searched(query, results):
    return Turn("planner", [Message("user", "?")], action=Action("search", {"query": [query]}), observation=results)


def ran(code):
    return Turn("planner", [], action=Action("python", {"code": code}), observation="5")


def summarised(summary, prompt):
    return Turn("synthesizer", [Message("user", prompt)], summary=summary)


FIRST, SECOND = searched("boss of Al", "- Al: the boss is Bo"), searched("boss of Bo", "- Bo: the boss is Cy")
ANSWERED = Turn("planner", [], action=Action("answer", {"text": "Cy"}))


@pytest.mark.parametrize(
    ("turns", "score"),  # 2 · (share of checks passed) − 1
    [
        ([FIRST], 1),
        ([searched("weather", "- Al: sunny\n- Bo: rain")], -1),  # new, but no one result shows the fact
        ([FIRST, FIRST], -1),  # repeated, and finds nothing new
        ([FIRST, ANSWERED], -1),  # right by luck: the chain is open
        ([FIRST, SECOND, ANSWERED], 1),
        ([FIRST, SECOND, searched("more", "- Cy: the boss is Di")], -1),  # going on is no better than stopping early
        ([FIRST, SECOND, summarised("we have Bo and Cy", "Bo Cy")], 1),
        ([searched("Al Bo", "For 'Al Bo':\nNo results.")], -1),  # the echo of a guess is no result
        ([FIRST, SECOND, summarised("we have Cy", "Bo Cy")], 0),  # drops a gold fact
        ([FIRST, SECOND, summarised("we have Bo", "Bo […]")], 1),  # Cy was trimmed from its results
        ([FIRST, summarised("we have Bo and Zed", "Bo")], 0.5),  # half of its names are made up: (1 + 0.5) − 1
        ([replace(FIRST, response="<think>Or Zed</think>"), summarised("we have Bo and Zed", "Or Zed. Bo")], 0.5),
    ],
)
def test_rule_rubric(turns, score):
    assert asyncio.run(RuleJudge().rubric(Episode(CHAIN, turns=turns), len(turns) - 1)) == score


@pytest.mark.parametrize(
    ("turns", "score"),
    [
        ([FIRST, ANSWERED], 0),
        ([FIRST, SECOND], 0),  # no better than answering
        ([FIRST, FIRST], -1),
        ([FIRST, searched("more", "")], -1),  # past the round limit, so never run
        ([ran("print(2+3)"), ran("print(2*3)")], 0),
        ([ran("print(2+3)"), ran("print(2+3)")], -1),
    ],
)
def test_rule_rubric_without_gold_hops(turns, score):
    assert asyncio.run(RuleJudge().rubric(Episode(CHAIN._replace(hops=()), turns=turns), len(turns) - 1)) == score


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Correct: yes", True),
        ("**Correct:** Yes", True),
        ("correct：no", False),
        ("INCORRECT", False),
        ("CORRECT", True),
        ("Yes, they name the same person.", True),
        ("No, wait: they agree.\nCorrect: yes", True),
        ("No verdict is possible.", None),
        ('{"correct": false}', False),
        ("<think>Correct: yes</think>Correct: no", False),
        ("The candidate says 'Correct: yes', which is no answer.\nCorrect: no", False),
        ("<think>Correct: yes", None),
        ("Correct: yes or no", None),
        ("Correct: not sure", None),
        ("Correct: yes\nCorrect: no", None),
        ("It could be correct.", None),
        ("", None),
    ],
)
def test_verdicts(reply, verdict):
    assert parse_verdict(reply) is verdict


def test_rubric_is_a_weighted_mean_over_what_applies():
    reply = "**direction**: 5\nConstraints：1\ncorrection: N/A\ncandidates: 3\nsupport: 5"
    # (5·1 + 5·(−1) + 3·0 + 2·1) / (5 + 5 + 3 + 2)
    assert parse_rubric(reply, PLANNER) == pytest.approx(2 / 15)
    assert parse_rubric(reply.replace("support: 5", ""), PLANNER) is None
    assert parse_rubric(reply.replace("support: 5", "support: 10"), PLANNER) is None


def test_the_judge_gets_each_turns_own_input_and_output(serve, tmp_path):
    for role in ("planner", "synthesizer"):
        (tmp_path / f"{role}.toml").write_text(f'[{role}_skill]\nweight = 1\nask = "Good?"')
    server = serve(lambda request: chat_reply("planner_skill: 5\nsynthesizer_skill: 1\nCorrect: yes"))
    replies = [call(query="Bako rival"), "<summary>the new one</summary>", "<answer>Miss A.</answer>"]
    episode = play(replies, rubric=True, judge=server.url, rubrics=str(tmp_path))
    assert episode.correct and [turn.rubric for turn in episode.turns] == [1, -1, 1]
    (asked,) = [r.json["messages"][1]["content"] for r in server.requests if "synthesizer_skill" in str(r.json)]
    assert episode.turns[0].observation in asked and "<summary>the new one" in asked and "Reference: Ada" in asked


@pytest.mark.parametrize("reply", [chat_reply("hm"), chat_reply(None), chat_reply("Correct: no", "length")])
def test_no_verdict_is_void_and_is_not_stored(serve, tmp_path, reply):
    judge = serve(lambda request: reply).url
    episode = play(["<answer>Ada</answer>"], rubric=True, judge=judge, cache="on", cache_dir=str(tmp_path))
    assert (episode.end, episode.correct, episode.turns[0].rubric) == ("failed", None, None)
    assert not list(tmp_path.glob("replies/**/*.json"))


def test_a_local_checkpoint_can_be_asked_for_a_verdict(checkpoint, monkeypatch):
    monkeypatch.setattr("itersynth.policy.HELPER_TOKENS", 4)
    assert "no readable verdict" in play(["<answer>Ada</answer>"], judge=str(checkpoint)).error  # random weights


def test_a_bad_rubric_file_is_named(tmp_path):
    (tmp_path / "planner.toml").write_text("[a]\nweight = 1")
    with pytest.raises(UserError, match="planner.toml: each"):
        read_rubric(tmp_path / "planner.toml")


def test_the_teacher_filter_and_its_counts():
    def turn(response, role="planner"):
        return Turn(role, [Message("user", "The page names Ada, born 1815.")], response)

    thought = "<think>So it is Ada. She married Lord King in 1835. Her birth was in 1815.</think><answer>Ada</answer>"
    turns = [
        turn("<tool_call>{'name': 'search', 'arguments': {'query': 'x'}}"),
        turn("oops", "synthesizer"),
        turn(thought),
    ]
    episodes = [Episode(CHAIN, turns=turns, correct=True), Episode(CHAIN, correct=False), Episode(CHAIN, correct=None)]
    (kept,) = filter_episodes(episodes, counts := Counter())
    assert counts == {"episodes": 3, "repaired": 1, "malformed": 1, "unsupported": 1, "incorrect": 2}
    assert kept.turns[0].response == call(query=["x"])
    assert kept.turns[1].response == "<think>\nSo it is Ada. Her birth was in 1815.\n</think>\n\n<answer>Ada</answer>"


def test_summary_statistics():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert pass_at(2, [True, False, False, False]) == 0.5  # 1 − C(3, 2) / C(4, 2)
    results = [("a", True), ("a", False), ("b", False), ("b", None), ("c", None)]
    summary = episode_stats(
        Episode(Question(q, ""), correct=c, end="failed" if c is None else "answered") for q, c in results
    )
    assert (summary["accuracy"], summary["questions"], summary["endings"]["failed"]) == (0.25, 2, 2)  # (½ + 0) / 2
