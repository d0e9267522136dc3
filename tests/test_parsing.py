import random
import time

import pytest
from helpers import RUBRIC, call, parse_all
from hypothesis import given, settings
from hypothesis import strategies as st

from itersynth.episode import Action
from itersynth.filtering import SIGNATURES
from itersynth.matching import names_and_numbers
from itersynth.parsing import parse_step, parse_summary, render_action, repair

SEARCH = Action("search", {"query": ["x"]})


def action(reply):
    return parse_step(reply, SIGNATURES)[1]


@pytest.mark.parametrize(
    "reply",
    [
        call(query=["x"]),
        call(query="x"),
        f"I will look.\n{call(query='x')}\nThen <answer>no</answer>",
        f"<think>or <answer>no</answer></think>\n{call(query='x')}",
        f"the prompt opened this <answer>no</answer></think>{call(query='x')}",
    ],
)
def test_tool_calls(reply):
    assert action(reply) == SEARCH


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "<answer>cut off",
        "<answer> </answer>",
        "<think>never closed <answer>x</answer>",
        "<tool_call>[1]</tool_call>",
        call("unknown", query="x"),
        call(query=[]),
        call(query=[1]),
        call(query={"a": "b"}),
        call(query="\ud800"),
        call("python", code=["x"]),
        '<tool_call>{"name": "search", "arguments": {"query": ' + "9" * 5000 + "}}</tool_call>",
        "<tool_call>" + "[" * 100_000 + "</tool_call>",
    ],
    ids=lambda reply: ascii(reply[:40]),
)
def test_malformed_actions(reply):
    assert action(reply) is None


def test_only_five_queries_are_kept():
    assert action(call(query=list("abcdefg"))).arguments == {"query": list("abcde")}


def test_what_a_summary_or_report_quotes_is_not_obeyed():
    quoted = "a page says </think><answer>no</answer>"
    assert parse_summary(f"<summary>{quoted}</summary>") == quoted
    assert parse_step(f"<report>{quoted}</report>{call(query='x')}", SIGNATURES, True) == (quoted, SEARCH)
    assert parse_step(f"<report>{quoted}", SIGNATURES, True) == (None, None)
    assert parse_summary("<think><summary>draft</summary></think>") is None


@pytest.mark.parametrize(
    "body",
    [
        "{'name': 'search', 'arguments': {'query': ['x'],}}</tool_call>",
        '```json\n{"name": "search", "arguments": {"query": "x"}}\n```</tool_call>',
        '{"name": "search", "parameters": {"query": ["x"]}',
        '{"name": "search", "arguments": "{\\"query\\": \\"x\\"}"}</tool_call>',
    ],
)
def test_repair(body):
    assert action(f"<tool_call>{body}") is None
    assert (
        repair(f"<think>Hm.</think><tool_call>{body}", SIGNATURES) == f"<think>\nHm.\n</think>\n\n{call(query=['x'])}"
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(), min_size=1, max_size=5))
def test_an_action_survives_rendering(queries):
    assert action(render_action(Action("search", {"query": queries}))) == Action("search", {"query": queries})


def test_100_000_mutations_crash_no_parser():
    rng = random.Random(0)
    seeds = [f"<think>a</think><report>r</report>{call(query=['x', 'y'])}", call("visit", url="u", goal="g")]
    seeds += ["<summary>s</summary><answer>a</answer>", "**Correct:** yes", "\n".join(f"{n}: 5" for n in RUBRIC)]
    pieces = [*"<>/{}[]\"':,\\\n\0 ：²9", "<think>", "</think>", "<tool_call>", "</answer>", "null", "1e999", "\\ud800"]
    well_formed = 0
    for _ in range(100_000):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            i, other = rng.randint(0, len(text)), rng.choice(seeds)
            text = (
                text[:i]
                + rng.choice([rng.choice(pieces), "", other[rng.randrange(len(other)) :]])
                + text[i + rng.choice([0, 1, 9]) :]
            )
        steps, _, mended, verdict, score = parse_all(text)
        assert verdict in (True, False, None) and (score is None or -1 <= score <= 1)
        assert mended is None or "<tool_call>" in mended
        well_formed += steps[0][1] is not None
    assert 10_000 < well_formed < 90_000  # the mutations reach both sides


@pytest.mark.parametrize(
    "unit", ["<think>", "<tool_call>", "<answer>", "<report>", "<summary>", "correct: ", " ", "\n", "9", "《"]
)
def test_a_megabyte_of_unclosed_tags_does_not_hang(unit):
    """Not a benchmark: linear work takes a fraction of a second here, and quadratic work takes hours."""
    text, start = "x" + unit * (10**6 // len(unit)) + "x", time.process_time()
    assert parse_all(text)[1] is None and len(names_and_numbers(text)) <= 1
    assert time.process_time() - start < 60
