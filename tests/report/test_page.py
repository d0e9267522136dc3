"""The page, driven in headless Chromium."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import Server, call, chat_reply, lines, script
from playwright.sync_api import expect, sync_playwright

import itersynth

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), ""
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

# The least contrast of any text with what lies behind it, as WCAG 2 defines it.
CONTRAST = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const linear = v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4;
  const light = colour => [0.2126, 0.7152, 0.0722]
    .reduce((sum, share, i) => sum + share * linear(channels(colour)[i] / 255), 0.05);
  const behind = node => channels(getComputedStyle(node).backgroundColor)[3] === 0
    ? behind(node.parentElement) : getComputedStyle(node).backgroundColor;
  const texts = [...document.querySelectorAll("body :not(script)")]
    .filter(node => [...node.childNodes].some(child => child.nodeType === Node.TEXT_NODE));
  return Math.min(...texts.map(node => {
    const style = getComputedStyle(node);
    const ratio = light(node.tagName === "text" ? style.fill : style.color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


class Reader:
    """A browser's tab."""

    def __init__(self, page):
        self.page = page

    def open(self, out, address=""):
        self.page.goto(f"{(out / 'report.html').as_uri()}#{address}")
        return self.text()

    def text(self):
        drawn = "document.querySelector('main').dataset.address === location.hash"
        while not self.page.evaluate(drawn):
            assert not self.faults
        return self.page.locator("main").inner_text()

    def click(self, name):
        self.page.get_by_role("link", name=name).first.click()
        return self.text()

    def choose(self, name, value):
        self.page.select_option(f"#{name}", value)
        return self.text()

    def listed(self):
        return [text.partition(":")[0] for text in self.page.locator("li > a").all_inner_texts()]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every run that the tests look at."""
    out = tmp_path_factory.mktemp("runs")
    script(
        "train_rdpo", "--steps", 2, "--batch-size", 4, "--eval-limit", 60, "--out", out / "default"
    )
    script("train_sft", "--limit", 8, "--steps", 3, "--out", out / "sft")
    script("eval", "--agent", "rag", "react", "itersynth", "--limit", 8, "--out", out / "agents")
    replay(out / "real", json.loads(Path(__file__).with_name("smollm2.json").read_bytes()))
    replay(out / "scripted", SCRIPTED)
    return out


@pytest.fixture(scope="module")
def browser(runs):
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture
def reader(browser):
    reader = Reader(browser.new_page())
    reader.faults = []
    reader.page.on("pageerror", reader.faults.append)
    reader.page.on("console", reader.faults.append)
    reader.page.on(
        "request", lambda r: r.url.startswith(("file:", "data:")) or reader.faults.append(r)
    )
    yield reader
    reader.page.close()
    assert not reader.faults


def replay(out, recording):
    """Evaluate a server that gives each question's replies in order, and then refuses."""
    left = {one["question"]: list(one["replies"]) for one in recording["data"]}

    def handler(request):
        prompt = request.json["messages"][-1]["content"]
        replies = next((left[question] for question in left if question in prompt), ["OK"])
        return chat_reply(replies.pop(0)) if replies else (400, {"error": "nothing is left"})

    server = Server(handler)
    settings = {name: value for name, value in recording.items() if name != "about"}
    itersynth.evaluate(model=server.url, out=out, resample_malformed=0, **settings)
    server.close()


MARKUP = "</script><img src=x onerror=alert(1)><!-- {css} {{RUN}}"
FILLER = " ".join(f"Source {n % 7} says it is so." for n in range(150))
SCRIPTED = {
    "max_context": 24000,
    "snippet_chars": 90000,
    "corpus": [
        {"title": "Aldermill", "text": f"Aldermill was built in 1815. {MARKUP}"},
        {"title": "Ledger", "text": "Ledger " + "entry " * 12000 + "The weir is granite."},
    ],
    "data": [
        {
            "id": "mill",
            "question": f"When was Aldermill built? {MARKUP}",
            "answer": "1815",
            "replies": [
                f"{MARKUP}\n{call(query='Aldermill')}",
                f"<summary>{FILLER} Aldermill was built in 1815. 北京很远。 {FILLER}</summary>",
                call(query="nothing"),
                f"<summary>{FILLER} Aldermill was built in 1851. 南京很远。 {FILLER}</summary>",
                f"<answer>{MARKUP}</answer>",
            ],
        },
        {
            "id": "weir",
            "question": "What is the weir made of?",
            "answer": "granite",
            "replies": [
                f"<think>{FILLER * 10}That is all.</think>{call(query='Ledger')}",
                "<summary>None.</summary>",
                "<answer>granite</answer>",
            ],
        },
        {"id": "lost", "question": "Who keeps the lock?", "answer": "Oda", "replies": []},
    ],
}


def test_the_headline_and_the_values_on_the_curves(reader, runs):
    before, first, last = lines(runs / "default/metrics.jsonl")
    text = reader.open(runs / "default")
    assert f"Held-out, before\n{before['eval_accuracy']:.1%}\n95% interval" in text
    assert f"Held-out, after step 2\n{last['eval_accuracy']:.1%}" in text
    assert "Cost: 64 training episodes, 120 held out episodes" in text

    def planner_reward():
        chart = reader.page.locator("figure", has_text="Mean reward")
        return float(chart.locator("div", has_text="planner").locator("b").inner_text())

    assert planner_reward() == pytest.approx(last["reward_planner_mean"], rel=0.01)
    reader.page.locator("#step").press("ArrowLeft")
    assert planner_reward() == pytest.approx(first["reward_planner_mean"], rel=0.01)
    assert "step=1" in reader.page.url


def test_sft_has_its_loss(reader, runs):
    first, _, last = lines(runs / "sft/metrics.jsonl")
    assert f"Loss\n{first['loss']:.3g} → {last['loss']:.3g}" in reader.open(runs / "sft")
    assert reader.page.locator("nav a").all_inner_texts() == ["Overview"]


def test_an_advantage_can_be_checked_by_hand(reader, runs):
    episodes = lines(runs / "default/episodes/step-2.jsonl")
    row, turn = next(
        (n, i)
        for n, e in enumerate(episodes)
        for i, t in enumerate(e["turns"])
        if t["advantage"] < 0
    )
    stored = episodes[row]["turns"][turn]
    reader.open(runs / "default", f"view=episode&set=episodes/step-2&row={row}&turn={turn}")
    section = reader.page.locator(f"[data-turn='{turn}']")
    expect(section).to_be_in_viewport()

    text = section.inner_text().replace("−", "-")
    r, mu, sigma = (float(re.search(p + r" = (-?[\d.]+)", text)[1]) for p in ("× \\S+", "μ", "σ"))
    assert (r - mu) / sigma == pytest.approx(stored["advantage"], rel=0.01)
    assert stored["reasons"][0] in text


def test_before_and_after(reader, runs):
    before, after = (lines(runs / f"default/held-out/step-{n}.jsonl") for n in (0, 2))
    turned = [(a, b) for a, b in zip(before, after, strict=True) if b["correct"] > a["correct"]]
    reader.open(runs / "default")
    assert f"{len(turned)} went from wrong to right" in reader.click("Before and after")

    def check(pair):
        sides = reader.page.locator(".sides > div").all_inner_texts()
        assert all(
            f"answer: {e['answer'] or 'none'}" in s for e, s in zip(pair, sides, strict=True)
        )

    check((turned or [(before[0], after[0])])[0])
    reader.choose("row", "7")
    check((before[7], after[7]))


def test_finding_an_episode_and_coming_back(reader, runs):
    episodes = lines(runs / "default/held-out/step-0.jsonl")
    ids = [e["question_id"] for e in episodes]
    wrong = [e["question_id"] for e in episodes if not e["correct"]]
    page = reader.page

    reader.open(runs / "default", "view=episodes")
    assert reader.listed() == ids[:50]
    reader.click("Next page")
    assert reader.listed() == ids[50:]
    reader.choose("verdict", "wrong")
    assert reader.listed() == wrong

    page.fill("#search", wrong[-1])
    assert reader.listed()[0] == wrong[-1]
    text = reader.click(wrong[-1])
    page.reload()
    assert reader.text() == text and f"id {wrong[-1]}" in text

    page.go_back()
    reader.text()
    assert (page.input_value("#search"), page.input_value("#verdict")) == (wrong[-1], "wrong")
    page.go_back()
    reader.text()
    assert (page.input_value("#search"), page.input_value("#verdict")) == ("", "")
    assert reader.listed() == ids[50:]


def test_a_link_to_a_step_that_is_gone_opens_no_other(reader, runs):
    text = reader.open(runs / "default", "view=episode&set=held-out/step-1&row=0")
    assert text.startswith("This report does not hold held-out/step-1")


def test_back_returns_to_the_same_place_in_the_list(reader, runs):
    reader.open(runs / "default", "view=episodes")
    link = reader.page.locator("li > a").nth(40)
    link.click()
    reader.text()
    reader.page.go_back()
    reader.text()
    expect(link).to_be_in_viewport()


def test_a_comparison_of_agents(reader, runs):
    text = reader.open(runs / "agents")
    accuracy = json.loads((runs / "agents/world-itersynth/summary.json").read_text())["accuracy"]
    assert re.search(rf"itersynth\s+8\s+{accuracy:.1%}", text)

    reader.click("Side by side")
    reader.choose("left", "world-react")
    left, right = reader.page.locator(".sides > div").all_inner_texts()
    assert "· actor" in left and "· synthesizer" in right and "· actor" not in right


def test_a_changed_fact_in_a_long_summary(reader, runs):
    text = reader.open(runs / "scripted", "view=episode&row=0")
    second = reader.page.locator(".diff").nth(1)
    assert second.locator("del").all_inner_texts() == [" 1815", " 北"]
    assert second.locator("ins").all_inner_texts() == [" 1851", " 南"]
    assert "found in round 1, kept in round 1, altered in round 2" in text
    assert "Gold fact altered: 1815. It now says: Aldermill was built in 1851." in text
    assert "Not in its prompt: 1851" in text


def test_text_stays_text(reader, runs):
    # In the question, the answer twice, the words beside the call, and the results.
    assert reader.open(runs / "scripted", "view=episode&row=0").count(MARKUP) == 5
    assert reader.open(runs / "scripted", "view=episodes").count(MARKUP) == 2
    for address in [
        "view=constructor",
        "view=episode&row=9&turn=%22]",
        f"view=episodes&set={MARKUP}",
    ]:
        reader.open(runs / "scripted", address)
    assert reader.page.locator("img").count() == 0


def test_trimmed_results_are_not_shown_as_seen(reader, runs):
    text = reader.open(runs / "scripted", "view=episode&row=1")
    assert "never reached the model" in text and "trimmed in round 1" in text
    assert "The weir is granite" not in text
    reader.page.get_by_text("never reached the model").click()
    reader.page.get_by_text("Thinking").click()
    assert "The weir is granite" in reader.text() and "That is all." in reader.text()


def test_a_void_episode_is_not_wrong(reader, runs):
    assert "Warning: 1 episodes are void" in reader.open(runs / "scripted")
    assert "3 of 3 episodes: 1 right, 1 wrong, 1 void" in reader.click("Episodes")
    for name, value, ids in [("verdict", "wrong", "mill"), ("verdict", "void", "lost")]:
        reader.choose(name, value)
        assert reader.listed() == [ids]
    assert "0 of 3" in reader.choose("end", "answered")
    reader.choose("verdict", "")
    reader.page.fill("#search", "南京")  # which only a summary says
    assert reader.listed() == ["mill"]


def test_a_real_models_prompts_and_replies_are_all_within_reach(reader, runs):
    episodes = lines(runs / "real/episodes.jsonl")
    turns = [turn for episode in episodes for turn in episode["turns"]]
    assert any(turn["response"].find("</think>") > 1000 for turn in turns)
    assert any(turn["malformed"] for turn in turns) and any(turn["observation"] for turn in turns)
    assert any(re.search("[一-鿿]{5}", turn["response"]) for turn in turns)

    for row, episode in enumerate(episodes):
        reader.open(runs / "real", f"view=episode&row={row}")
        sections = reader.page.locator(".turn").all()
        for turn, section in zip(episode["turns"], sections, strict=True):
            section.get_by_text("Prompt and whole reply").press("Enter")
            *prompt, reply = section.locator("details[open] .box").all_text_contents()
            assert ("\n\n".join(prompt), reply) == (turn["prompt"], turn["response"])
            assert ("malformed" in section.locator("h3").inner_text()) == turn["malformed"]


def test_the_keyboard_alone_reaches_an_episode(reader, runs):
    def tab_to(selector):
        for _ in range(10):
            reader.page.keyboard.press("Tab")
            if reader.page.evaluate("s => document.activeElement.matches(s)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    reader.open(runs / "scripted")
    for selector, keys in [("a[href$=episodes]", "Enter"), ("#verdict", "w"), ("li a", "Enter")]:
        tab_to(selector)
        reader.page.keyboard.press(keys)
        text = reader.text()
    assert "id mill" in text


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_a_phone_and_has_contrast(reader, runs, scheme):
    reader.page.set_viewport_size({"width": 320, "height": 640})
    reader.page.emulate_media(color_scheme=scheme)
    views = [(run, f"view={view}") for run in os.listdir(runs) for view in ("overview", "episodes")]
    views += [("default", "view=sides"), ("default", "view=episode&set=episodes/step-1&row=0")]
    views += [(run, f"view=episode&row={row}") for run in ("scripted", "real") for row in range(3)]
    for run, address in views:
        reader.open(runs / run, address)
        reader.page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert reader.page.evaluate("document.documentElement.scrollWidth") <= 320, (run, address)
        assert reader.page.evaluate(CONTRAST) >= 4.5, (run, address)
