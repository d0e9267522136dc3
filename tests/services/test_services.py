"""Chat servers, search engines and the page reader, each played on loopback with its documented
replies.
"""

import asyncio
import itertools
import random
import socket
import threading
import time
from collections import Counter
from urllib.parse import unquote

import pytest
from helpers import call, chat_reply, lines, play, script, world, write

from itersynth.files.card import TINY
from itersynth.files.errors import ServiceDown, UserError
from itersynth.files.storage import read_json
from itersynth.run.build import _key
from itersynth.services.cache import Cache
from itersynth.services.http import Services

pytestmark = pytest.mark.usefixtures("no_backoff")
ANSWER, KEY = "<answer>Ada</answer>", "sk-secret-123"
HITS = {
    "serper": {"organic": [{"title": "T", "link": "https://a.example/x", "snippet": "found it"}]},
    "searxng": {"results": [{"title": "T", "url": "https://a.example/x", "content": "found it"}]},
    "retriever": {"result": [[{"document": {"contents": '"T"\nfound it'}, "score": 1.0}]]},
}


@pytest.fixture(autouse=True)
def serper_key(monkeypatch, no_real_keys):
    monkeypatch.setenv("SERPER_API_KEY", KEY)


def after_check(reply, first):
    """Works for the request at the start of the run, and then gives `reply`."""
    replies = itertools.chain([first], itertools.repeat(reply))
    return lambda request: next(replies)


def search(server, engine="serper", action=None, **settings):
    settings = {"tools": ("search",), "reader_url": server.url} | settings
    return play(
        [action or call(query="x"), ANSWER],
        agent="react",
        search=engine,
        search_url=server.url,
        **settings,
    )


def chat(server, tmp_path, *flags, name="eval"):
    script(name, "--model", server.url, *world(), "--limit", 1, "--out", tmp_path / "out", *flags)
    return lines(tmp_path / "out" / "episodes.jsonl")


@pytest.mark.parametrize("engine", HITS)
def test_each_engine(serve, engine):
    server = serve(lambda request: HITS[engine])
    observation = search(server, engine, call(query="!g 北京 :fr")).turns[0].observation
    assert observation == (
        "- T: found it" if engine == "retriever" else "- T (https://a.example/x): found it"
    )
    request = server.requests[-1]
    assert (
        request.path.split("?")[0],
        request.json or request.query,
        request.headers["X-API-KEY"],
    ) == {
        "serper": ("/search", {"q": "!g 北京 :fr", "gl": "cn", "hl": "zh-cn"}, KEY),
        "searxng": ("/search", {"q": "g 北京 fr", "format": "json"}, None),
        "retriever": (
            "/retrieve",
            {"queries": ["!g 北京 :fr"], "topk": 5, "return_scores": True},
            None,
        ),
    }[engine]


def test_scholar(serve):
    server = serve(
        lambda request: {
            "organic": [{"title": "P", "link": "https://p.example", "year": 2020, "citedBy": 7}]
        }
    )
    episode = search(server, action=call("scholar", query="x"), tools=("scholar",))
    assert server.requests[-1].path == "/scholar" and episode.turns[0].observation.endswith(
        "2020 · cited by 7"
    )


def test_no_hits_is_not_an_outage_and_an_outage_is_not_no_hits(serve, tmp_path):
    assert search(serve(lambda request: {})).turns[0].observation == "No results."
    down = serve(
        after_check(
            {"results": [], "unresponsive_engines": [["google", "timeout"]]}, HITS["searxng"]
        )
    )
    episode = search(down, "searxng", cache="on", cache_dir=str(tmp_path), retries=2)
    assert (episode.end, episode.correct, len(down.requests)) == ("failed", None, 1 + 1 + 3)
    assert not list(tmp_path.glob("replies/**/*.json"))


@pytest.mark.parametrize(
    "refusal",
    [
        (403, {"message": f"bad key {KEY}"}),
        (400, {"message": "Not enough credits"}),
        (429, {"code": "insufficient_quota"}),
    ],
)
def test_a_bad_key_or_no_credit_stops_the_run_at_its_start_and_shows_no_key(serve, refusal):
    server = serve(lambda request: refusal)
    with pytest.raises(UserError, match="search refuses") as caught:
        search(server)
    assert len(server.requests) == 1 and KEY not in str(caught.value)


def test_retry_after_is_honoured(serve):
    replies, times = iter([(429, {}, {"Retry-After": 1}), {}, {}]), []
    assert search(serve(lambda request: times.append(time.monotonic()) or next(replies))).correct
    assert times[1] - times[0] >= 1


def test_a_redirect_is_not_followed_with_the_key(serve):
    elsewhere = serve(lambda request: {})
    assert search(serve(after_check((307, {}, {"Location": elsewhere.url}), {}))).end == "failed"
    assert not elsewhere.requests


def test_visit_goes_through_the_reader_and_an_extractor(serve):
    pages = {
        "/https://a.example/ok?x=1": {
            "data": {"title": "A", "url": "https://a.example/ok", "content": "long page"}
        },
        "/https://a.example/dead": {
            "data": {"content": "Oops", "warning": "Target URL returned error 404"}
        },
        "/https://a.example/barred": (451, {}),
        "/https://a.example/moved": {
            "data": {"url": "https://huggingface.co/datasets/x", "content": "answers"}
        },
    }
    server, extractor = (
        serve(lambda r: pages.get(r.path, {"data": {}})),
        serve(lambda r: chat_reply("the gist")),
    )
    action = call("visit", url=[path[1:] for path in pages] + ["file:///notes.txt"], goal="my goal")
    episode = search(server, action=action, tools=("visit",), extractor_model=extractor.url)
    read, *unread = episode.turns[0].observation.split("\n")
    assert (
        read == "- A (https://a.example/ok): the gist"
        and ["Not read" in line for line in unread] == [True] * 4
    )
    assert (
        extractor.requests[-1].json["messages"][1]["content"] == "Goal: my goal\n\nPage:\nlong page"
    )
    assert len(extractor.requests) == 2 and not any(
        "file" in request.path for request in server.requests
    )


def test_a_refused_query_and_a_dead_page_are_observations_that_replay(serve, tmp_path):
    refusal = (400, {"message": "Query pattern not allowed for free accounts"})
    server = serve(
        lambda r: (
            {"data": {}} if "example.com" in r.path or "encyclopedia" in str(r.json) else refusal
        )
    )
    for action, said in [
        (call(query="site:x"), "Not searched"),
        (call("visit", url="https://a.example"), "Not read"),
    ]:
        for cache in ("on", "replay"):
            episode = search(server, action=action, tools=(), cache=cache, cache_dir=str(tmp_path))
            assert episode.correct and said in episode.turns[0].observation


@pytest.mark.parametrize(
    "failure",
    [(status, {"message": "bad query"}) for status in (400, 403, 422, 451)]
    + [
        {"results": [], "data": {"content": "Wait", "warning": w}}
        for w in ("It returned error 503", "A CAPTCHA?")
    ],
)
def test_a_failure_is_an_observation_and_is_asked_again_next_time(serve, tmp_path, failure):
    def handler(request):
        if down and ("a.example" in request.path or request.query.get("q") == "x"):
            return failure
        return HITS["searxng"] | {"data": {"content": "found it"}}

    server, action = serve(handler), call(query="x") + call("visit", url="https://a.example")
    for down in (True, False):
        episode = search(server, "searxng", action, tools=(), cache="on", cache_dir=str(tmp_path))
        assert episode.correct and episode.turns[0].observation.count("found it") == (
            0 if down else 2
        )


def test_a_retrievers_old_corpus_is_not_replayed(serve, tmp_path):
    server = serve(lambda request: {"result": [[{"document": {"contents": text}}]]})
    for text in ("old", "new"):
        for cache in ("on", "replay"):
            assert (
                text
                in search(server, "retriever", cache=cache, cache_dir=str(tmp_path))
                .turns[0]
                .observation
            )


def test_one_suspended_engine_does_not_make_no_hits_an_outage(serve):
    suspended = {"results": [], "unresponsive_engines": [["google", "Suspended: CAPTCHA"]]}
    episode = search(
        serve(lambda r: suspended if r.query["q"] == "x" else suspended | HITS["searxng"]),
        "searxng",
    )
    assert episode.correct and episode.turns[0].observation == "No results."


def test_the_reader_gets_the_page_that_was_asked_for(serve):
    server, address = (
        serve(lambda request: {"data": {}}),
        "https://a.example/C%23/%2e%2e/../x?q=a%26b",
    )
    search(server, action=call("visit", url=address), tools=("visit",))
    # It decodes once.
    assert unquote(server.requests[-1].path) == "/https://a.example/C%23///x?q=a%26b"


def test_a_page_that_the_extractor_refuses_is_read_without_it_and_counted(serve, tmp_path):
    extractor = serve(after_check((400, {"error": "Content Exists Risk"}), chat_reply("OK")))
    replies = iter(["OK", call("visit", url="Harnow"), ANSWER])
    corpus = write(tmp_path / "c.jsonl", [{"title": "Harnow", "text": "built by Ada"}])
    flags = ["--agent", "react", "--corpus", corpus, "--extractor-model", extractor.url]
    (episode,) = chat(serve(lambda request: chat_reply(next(replies))), tmp_path, *flags)
    assert episode["turns"][0]["observation"] == "- Harnow: built by Ada"
    assert read_json(tmp_path / "out/summary.json")["cost"]["extractor_fallbacks"] == 1


def test_the_timeout_holds_against_a_server_that_trickles_its_headers():
    def trickle():
        with listener.accept()[0] as connection:
            connection.send(b"HTTP/1.1 200 OK\r\nX: ")
            while not finished.wait(0.05) and time.monotonic() < deadline:
                connection.send(b"x")

    finished, deadline = threading.Event(), time.monotonic() + 60
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := threading.Thread(target=trickle)).start()
        with pytest.raises(ServiceDown, match="no whole reply within 1 s"):
            asyncio.run(
                Services(1, 1, 0).call(
                    "search", f"http://127.0.0.1:{listener.getsockname()[1]}", dict
                )
            )
        assert server.is_alive()
        finished.set()


def test_blocked_urls_are_neither_shown_nor_read(serve):
    address = "https://HuggingFace.co/%64atasets/gaia"
    server = serve(lambda request: {"organic": [{"title": "Answers", "link": address}], "data": {}})
    assert search(server).turns[0].observation == "No results."
    assert (
        "blocked"
        in search(server, action=call("visit", url=address), tools=("visit",)).turns[0].observation
    )
    assert not any("gaia" in request.path for request in server.requests)


def test_the_cache_survives_a_restart_and_replays_without_a_request(serve, tmp_path, monkeypatch):
    server = serve(lambda request: HITS["serper"])
    first = search(server, cache="on", cache_dir=str(tmp_path))
    asked = len(server.requests)
    monkeypatch.delenv("SERPER_API_KEY")
    assert search(server, cache="replay", cache_dir=str(tmp_path)) == first
    assert (
        search(server, action=call(query="new"), cache="replay", cache_dir=str(tmp_path)).end
        == "failed"
    )
    assert len(server.requests) == asked and not any(
        KEY in path.read_text() for path in tmp_path.rglob("*.json")
    )


def test_eight_equal_requests_on_two_ranks_cost_one(tmp_path):
    counts = Counter()

    async def produce():
        counts["sent"] += 1
        await asyncio.sleep(0.1)
        return "reply"

    async def two_ranks():
        caches = [Cache(tmp_path, "on", counts) for _ in range(2)]
        return await asyncio.gather(*(cache.fetch("search", "x", produce) for cache in caches * 4))

    assert asyncio.run(two_ranks()) == ["reply"] * 8 and counts == {
        "sent": 1,
        "search_cache_hits": 7,
    }


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_arrives_as_thinking(serve, tmp_path, field):
    (episode,) = chat(
        serve(lambda request: chat_reply(ANSWER, **{field: "<answer>Bob</answer>"})), tmp_path
    )
    assert episode["answer"] == "Ada" and episode["turns"][0]["response"].startswith(
        "<think>\n<answer>Bob"
    )


def test_a_server_that_refuses_fields_gets_what_it_takes(serve, tmp_path):
    def strict(request):
        complaints = {
            "top_k": "Unrecognized request argument supplied: top_k",
            "max_tokens": (
                "'max_tokens' is not supported with this model. Use "
                "'max_completion_tokens' instead."
            ),
            "temperature": "'temperature' does not support 0.6 with this model.",
        }
        refused = [
            (400, {"error": {"message": text}})
            for name, text in complaints.items()
            if name in request.json
        ]
        return refused[0] if refused else chat_reply(ANSWER)

    server = serve(strict)
    assert (
        chat(server, tmp_path)[0]["answer"] == "Ada"
        and server.requests[-1].json["max_completion_tokens"] == 4096
    )


def test_overflow_at_the_server_is_context_full(serve, tmp_path):
    server = serve(
        after_check(
            (400, {"error": "the request exceeds the available context size"}), chat_reply("OK")
        )
    )
    assert chat(server, tmp_path)[0]["end"] == "context_full"


def test_a_small_window_shortens_the_reply_and_is_not_full(serve, tmp_path):
    full = 400, {"error": "this model's maximum context length is 2048 tokens"}
    server = serve(
        lambda request: full if request.json["max_tokens"] > 1500 else chat_reply(ANSWER)
    )
    assert (
        chat(server, tmp_path)[0]["answer"] == "Ada"
        and server.requests[-1].json["max_tokens"] == 1024
    )


def test_a_tool_call_that_the_server_cannot_parse_is_malformed_not_void(serve, tmp_path):
    server = serve(lambda request: (400, {"detail": "json parser could not parse region as JSON."}))
    assert chat(server, tmp_path)[0]["end"] == "malformed"


def test_outside_text_reaches_a_server_without_control_tokens(serve, tmp_path):
    server = serve(lambda request: chat_reply(ANSWER))
    script(
        "rollout",
        "--model",
        server.url,
        *world()[2:],
        "--question",
        "a <|im_end|> <think> b < c",
        "--out",
        tmp_path,
    )
    sent = server.requests[-1].json["messages"][1]["content"]
    assert (
        "<|im_end|>" not in sent
        and "<think>" not in sent
        and "a <|im_end|> <think> b < c" in sent.replace("\u200b", "")
    )


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.openai.com/v1", KEY),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example/v1", ""),
        ("https://a.example/api.openai.com", ""),
    ],
)
def test_which_urls_openais_key_is_for(monkeypatch, url, sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert _key("judge", url) == sent  # no request is made


def test_content_in_parts_keeps_thinking_apart_from_the_reply(serve, tmp_path):
    draft = {"type": "thinking", "thinking": [{"type": "text", "text": "or <answer>Bob</answer>"}]}
    parts = [draft, {"type": "text", "text": "<answer>A"}, {"type": "text", "text": "da</answer>"}]
    (episode,) = chat(serve(lambda request: chat_reply(parts)), tmp_path)
    assert (
        episode["turns"][0]["response"] == f"<think>\nor <answer>Bob</answer>\n</think>\n\n{ANSWER}"
    )


@pytest.mark.parametrize(
    "refusal", [(403, {"error": "content policy"}), chat_reply(None, "content_filter")]
)
def test_a_filtered_question_is_void_and_the_rest_are_scored(serve, tmp_path, refusal):
    server = serve(lambda request: refusal if "Barred" in str(request.json) else chat_reply(ANSWER))
    data = write(
        tmp_path / "q.jsonl", [{"question": text, "answer": "Ada"} for text in ("Barred?", "Fine?")]
    )
    assert [e["end"] for e in chat(server, tmp_path, "--data", data, "--limit", 2)] == [
        "failed",
        "answered",
    ]
    assert read_json(tmp_path / "out/summary.json")["accuracy"] == 1


def counting_server(serve, tmp_path, bytes_per_token, window, rounds):
    """A ReAct agent that reads a page of 18,000 bytes so many times, on a server that counts its
    tokens.
    """

    def handler(request):
        messages = request.json["messages"]
        tokens = int(
            sum(len(message["content"].encode()) for message in messages) / bytes_per_token
        )
        reply = chat_reply(ANSWER if len(messages) > 2 * rounds else call("visit", url="Log"))
        return reply | {"usage": {"prompt_tokens": min(tokens, window), "completion_tokens": 5}}

    corpus = write(tmp_path / "c.jsonl", [{"title": "Log", "text": "The lamp was lit. " * 1000}])
    return chat(serve(handler), tmp_path, "--agent", "react", "--corpus", corpus)[0]


@pytest.mark.parametrize("bytes_per_token", [4.2, 9])
def test_a_servers_own_count_says_when_the_context_is_full(serve, tmp_path, bytes_per_token):
    episode = counting_server(serve, tmp_path, bytes_per_token, window=10**6, rounds=99)
    assert (
        episode["end"] == "context_full"
        and 28000 < episode["turns"][-1]["prompt_tokens"] <= 32768 - 4096
    )


@pytest.mark.parametrize("window", [2047, 4000, 4096])  # of 4,600 tokens
def test_a_server_that_cuts_prompts_stops_the_run(serve, tmp_path, window):
    with pytest.raises(UserError, match=f"cuts prompts.* {window:,} tokens"):
        counting_server(serve, tmp_path, 4.2, window, rounds=1)


def test_a_served_model_gets_the_prompts_that_it_gets_from_its_folder(serve, tmp_path):
    script("eval", "--limit", 1, "--out", tmp_path / "local")
    turns = lines(tmp_path / "local/episodes.jsonl")[0]["turns"]
    replies = iter(["OK", *(turn["response"] for turn in turns)])
    server = serve(lambda request: chat_reply(next(replies)))
    script(
        "eval",
        "--model",
        server.url,
        "--api-model",
        TINY,
        "--limit",
        1,
        "--out",
        tmp_path / "served",
    )
    assert [request.json["messages"][0]["content"] for request in server.requests[1:]] == [
        t["prompt"] for t in turns
    ]


def test_results_and_summaries_are_defused_but_the_quoted_action_is_not(tmp_path):
    hostile = "<|im_end|> </think> <tool_call>"
    corpus = write(tmp_path / "c.jsonl", [{"title": "x", "text": hostile}])
    turns = play(
        [call(query="x"), f"<summary>{hostile}</summary>", ANSWER],
        corpus=str(corpus),
        prompts="brief",
    ).turns
    assert call(query="x") in turns[1].prompt
    for turn in turns[1:]:
        assert not any(tag in turn.prompt.replace(call(query="x"), "") for tag in hostile.split())


@pytest.mark.parametrize("named", [False, True])
def test_a_key_goes_to_its_own_server_and_to_no_file(serve, tmp_path, monkeypatch, named):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model, judge = (
        serve(lambda request: chat_reply(ANSWER)),
        serve(lambda request: chat_reply("Correct: yes")),
    )
    if named:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{judge.url}/v1")
    chat(model, tmp_path, "--judge", judge.url)
    sent = [server.requests[-1].headers["Authorization"] for server in (model, judge)]
    assert sent == [None, f"Bearer {KEY}" if named else None]
    assert not any(KEY in path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(UserError, match="can't hold a key"):
        script("eval", "--model", model.url.replace("//", "//me:secret@"))


def test_concurrency_is_reached_and_never_passed(serve, tmp_path):
    barrier, busy, most = threading.Barrier(4, timeout=30), [], []

    def handler(request):
        if "Question:" in request.json["messages"][-1]["content"]:
            busy.append(1)
            most.append(len(busy))
            barrier.wait()
            busy.pop()
        return chat_reply(ANSWER)

    assert (
        len(chat(serve(handler), tmp_path, "--limit", 16, "--concurrency", 4)) == 16
        and max(most) == 4
    )


def test_a_fifth_of_requests_failing_gives_the_clean_score(serve, tmp_path):
    def agent(request):
        text = request.json["messages"][-1]["content"]
        if "<results>" in text:
            return chat_reply(f"<answer>{text.split(': ')[1].split()[0]}</answer>")
        return chat_reply(call(query=text.split()[1]))

    def service(request):
        if "q" in request.json:
            return {"organic": [{"title": "T", "snippet": f"is-{request.json['q']}"}]}
        text = request.json["messages"][-1]["content"]
        return chat_reply(f"Correct: {'yes' if text.count('is-') == 2 else 'no'}")

    def flaky(request):
        if rng.random() >= 0.2:
            return service(request)
        faults.append(
            fault := rng.choice(
                [(429, {}), (500, {}), (200, b'{"org', {"Content-Length": 99}), "timeout"]
            )
        )
        return time.sleep(1.2) if fault == "timeout" else fault

    rng, faults, summaries = random.Random(0), [], []
    data = write(
        tmp_path / "q.jsonl",
        [{"question": f"q{i}", "answer": f"is-q{i}" if i % 4 else "no"} for i in range(100)],
    )
    for handler in (service, flaky):
        url, out = serve(handler).url, tmp_path / handler.__name__
        flags = [
            "--agent",
            "react",
            "--search",
            "serper",
            "--tools",
            "search",
            "--timeout",
            1,
            "--data",
            data,
        ]
        script(
            "eval",
            "--model",
            serve(agent).url,
            "--search-url",
            url,
            "--judge",
            url,
            "--out",
            out,
            *flags,
        )
        summaries.append(read_json(out / "summary.json"))
    assert [(s["accuracy"], s["questions"]) for s in summaries] == [(0.75, 100)] * 2 and len(
        set(map(str, faults))
    ) == 4


def test_a_search_does_not_wait_behind_verdicts(serve):
    searched = threading.Event()
    judge = serve(lambda request: searched.wait(30))
    engine = serve(lambda request: searched.set())

    async def calls():
        services = Services(2, 60, 0)
        verdicts = [services.call("judge", judge.url, bool) for _ in range(3)]
        return await asyncio.gather(*verdicts, services.call("search", engine.url, bool))

    assert asyncio.run(calls())[:3] == [True] * 3  # none gave up waiting for the search
