"""Chat servers as people have met them. Each quirk is laid over a server that scores 100%."""

import json
import re

import pytest
from helpers import call, chat_reply, lines, script, write

from itersynth.distributed import Ranks
from itersynth.files.errors import ServiceDown, UserError
from itersynth.files.storage import read_json

FACTS = {"Quillon": "Orsa Venn", "Tarn": "1874"}
XML = (
    "<tool_call>\n<function=search>\n<parameter=query>\n{}\n</parameter>\n</function>\n</tool_call>"
)


def honest(request):
    """It searches for the place, copies the results, and answers only from its summary."""
    text = request.json["messages"][-1]["content"]
    place = next((place for place in FACTS if place in text.partition("Summary")[0]), None)
    if not place:
        return "OK"
    if "You are the Synthesizer" in text:
        return "<summary>{}</summary>".format(re.search("(?s)<results>(.*)</results>", text)[1])
    return f"<answer>{FACTS[place]}</answer>" if FACTS[place] in text else call(query=place)


def refusal(status, message):
    return status, {"error": {"message": message}}


@pytest.fixture
def evaluate(serve, tmp_path):
    questions = [
        {"question": "Who dug the Quillon well?", "answer": "Orsa Venn"},
        {"question": "When was the Tarn mill built?", "answer": "1874"},
    ]
    passages = [{"title": place, "text": f"{place}: {fact}."} for place, fact in FACTS.items()]

    def run(quirk, *flags):
        """`quirk(body, reply)` gives the response, or None to send the reply as it is."""

        def handler(request):
            reply = honest(request)
            return quirk(request.json, reply) or chat_reply(reply)

        run.server = serve(handler)
        flags = "--data", write(tmp_path / "q.jsonl", questions), "--out", tmp_path / "out", *flags
        if "--search" not in flags:
            flags += "--corpus", write(tmp_path / "c.jsonl", passages)
        script("eval", "--model", run.server.url, "--api-model", "m", *flags)
        summary = read_json(tmp_path / "out/summary.json")
        return summary["accuracy"], summary["questions"]

    return run


def as_call(rewrite):
    def quirk(body, reply):
        if reply.startswith("<tool_call>"):
            return rewrite(json.loads(re.sub("</?tool_call>", "", reply))["arguments"]["query"])

    return quirk


def native(arguments):
    function = {"name": "search", "arguments": arguments}
    return chat_reply(None, "tool_calls", tool_calls=[{"function": function}])


def capped(message):
    return lambda body, reply: body["max_tokens"] > 3000 and refusal(400, message)


QUIRKS = {
    "a call as XML": as_call(lambda query: chat_reply(XML.format(query))),
    "with a list in it": as_call(lambda query: chat_reply("So. " + XML.format([query]))),
    "arguments as an object": as_call(lambda query: native({"query": [query]})),
    "all in the reasoning": lambda body, reply: chat_reply(None, reasoning_content=reply),
    "a cap on replies": capped("max_tokens is over this model's cap"),
    "a range": capped("Range of max_tokens should be [1, 3000]"),
    "no system role": lambda body, reply: (
        body["messages"][0]["role"] == "system" and refusal(400, "System role not supported")
    ),
    "said with a 500": lambda body, reply: (
        body["messages"][0]["role"] == "system" and refusal(500, "System role not supported")
    ),
    "a cap by another name": capped("maxOutputTokens must be at most 3000"),
    "streams unless told": lambda body, reply: body.get("stream", True) and (200, b"data: {}\n\n"),
    "a model that ignores the check": lambda body, reply: reply == "OK" and chat_reply(""),
    "thinking that takes the check's whole limit": lambda body, reply: (
        reply == "OK" and refusal(400, "max_tokens or model output limit was reached")
    ),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_a_quirk_costs_nothing(evaluate, name):
    assert evaluate(QUIRKS[name]) == (1, 2)


def test_an_error_that_echoes_the_request_costs_only_the_field_that_it_names(evaluate):
    def quirk(body, reply):
        if "seed" in body:
            return 422, {"detail": [{"loc": ["body", "seed"], "input": body}]}
        if "Tarn" in str(body):  # and after a good start, none
            return 400, {"error": "flagged", "input": body}

    assert evaluate(quirk) == (1, 1)
    assert all(request.json["temperature"] == 0.6 for request in evaluate.server.requests)


def test_a_passing_error_without_a_number_is_retried(evaluate, no_backoff):
    errors = iter([{"error": {"code": "rate_limit_exceeded"}}, {"object": "error", "code": 503}])
    assert evaluate(lambda body, reply: next(errors, None)) == (1, 2)


def test_the_opening_check_has_a_real_requests_shape(evaluate):
    evaluate(lambda body, reply: None)
    first, *rest = (request.json for request in evaluate.server.requests)
    assert first["messages"][0]["role"] == "system"
    assert first["max_tokens"] == max(body["max_tokens"] for body in rest)


def test_a_field_that_a_server_needs_can_be_given(evaluate):
    def quirk(body, reply):
        return body.get("enable_thinking", True) and refusal(400, "enable_thinking must be false")

    with pytest.raises(UserError, match="must be false.*--api-body"):
        evaluate(quirk)
    with pytest.raises(UserError, match="--api-body is a JSON object"):
        evaluate(quirk, "--api-body", "enable_thinking=false")
    assert evaluate(quirk, "--api-body", '{"enable_thinking": false}') == (1, 2)


def test_the_judge_gets_its_own_fields_and_its_reply_is_kept(evaluate, serve, tmp_path):
    judge = serve(lambda request: chat_reply("Close enough.\nCorrect: yes"))
    flags = "--judge", judge.url, "--judge-api-body", '{"thinking": {"type": "disabled"}}'

    def quirk(body, reply):
        return chat_reply(reply.replace("<answer>", "<answer>about "))

    assert evaluate(quirk, *flags) == (1, 2)
    assert all(request.json["thinking"] == {"type": "disabled"} for request in judge.requests)
    assert not any("thinking" in request.json for request in evaluate.server.requests)
    replies = {episode["judge_reply"] for episode in lines(tmp_path / "out/episodes.jsonl")}
    assert replies == {"Close enough.\nCorrect: yes"}


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"error": {"code": 402, "message": "the purse is empty"}}, "credit.*the purse is empty"),
        ({"error": "no such model here"}, "no such model here"),
        ({"detail": "wrong door"}, "wrong shape.*wrong door"),
        ((200, b"<html>Sign in</html>"), "wrong shape.*Sign in"),
        (chat_reply(None) | {"usage": {"completion_tokens": 25}}, "strips tool calls"),
    ],
)
def test_a_server_that_cannot_work_stops_the_run_at_once(evaluate, response, cause):
    with pytest.raises((UserError, ServiceDown), match=cause):
        evaluate(lambda body, reply: response)
    assert len(evaluate.server.requests) == 1


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    "response",
    [
        {"error": {"code": 502, "message": "the provider is away"}},
        refusal(429, "insufficient_quota, see https://help.example/errors#token-limit"),
    ],
)
def test_a_passing_error_is_retried(evaluate, response):
    responses = iter([None, response, response])
    assert evaluate(lambda body, reply: next(responses, None)) == (1, 2)


def test_an_error_inside_a_200_voids_only_its_own_episode(evaluate, tmp_path):
    flagged = {"error": {"code": 403, "message": "flagged input"}}
    assert evaluate(lambda body, reply: "Tarn" in reply and flagged) == (1, 1)
    assert "flagged input" in lines(tmp_path / "out/episodes.jsonl")[1]["error"]


def test_a_safety_system_is_not_the_system_role(evaluate):
    assert evaluate(lambda body, reply: "Tarn" in reply and refusal(400, "our safety system")) == (
        1,
        1,
    )
    assert all(r.json["messages"][0]["role"] == "system" for r in evaluate.server.requests)


def test_loopback_is_reached_past_a_proxy(evaluate, serve, monkeypatch):
    proxy = serve(lambda request: (502, b"not for local addresses"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    assert evaluate(lambda body, reply: None, "--retries", 0) == (1, 2) and not proxy.requests


@pytest.mark.parametrize(
    "document",
    [{"content": '"All"\nOrsa Venn, 1874'}, {"title": "All", "text": "Orsa Venn, 1874"}],
)
def test_a_retriever_with_other_fields(evaluate, serve, document):
    retriever = serve(lambda request: {"result": [[{"document": document}]]})
    flags = "--search", "retriever", "--search-url", retriever.url
    assert evaluate(lambda body, reply: None, *flags) == (1, 2)


def test_a_retriever_with_unknown_fields_is_refused_with_them(evaluate, serve):
    retriever = serve(lambda request: {"result": [[{"document": {"chunk": "x"}}]]})
    with pytest.raises(ServiceDown, match="this row has chunk"):
        evaluate(lambda body, reply: None, "--search", "retriever", "--search-url", retriever.url)
    assert len(retriever.requests) == 1


@pytest.mark.parametrize(
    "variables", [{"SLURM_STEP_NUM_TASKS": "2"}, {"RANK": "0", "WORLD_SIZE": "2"}]
)
def test_several_tasks_without_torchrun_are_told_to_use_it(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="torchrun"):
        Ranks()
