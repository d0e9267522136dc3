"""examples/recall.py, and the teacher that the experiment on it has."""

import asyncio
from collections import defaultdict

import pytest
from helpers import Scripted, call, play

import itersynth
from examples.recall import recall, with_recall
from experiments import tight
from experiments.hard import START, WORDS, with_more_words
from itersynth.chat import Chat
from itersynth.episode import Hop, Question

FORGETS = "<summary>nothing</summary>"
PAGES = {"rival": "It is Lumi.", "heir": "It is Tora, a rival.", "mentor": "It is Nomi."}


async def search(query):
    await asyncio.sleep(0)  # other episodes get their turn
    return [{"title": "Page", "text": PAGES[query.split()[0]]}]


@pytest.mark.parametrize(
    ("query", "observation"),
    [
        ("RIVAL lumi", "For rival of Bako:\n- Page: It is Lumi."),
        ("Tora", "For heir of Bako:\n- Page: It is Tora, a rival."),
        ("Bako", "For mentor of Bako:\n- Page: It is Nomi."),  # all tie, and the latest wins
        ("Zura", "No results."),
        ("", "No results."),
    ],
)
def test_recall_brings_back_the_best_matching_round(query, observation):
    replies = [r for word in PAGES for r in (call(query=[f"{word} of Bako"]), FORGETS)]
    replies += [call("recall", query=query), FORGETS] * 2 + ["<answer>Ada</answer>"]
    episode = play(replies, agent=with_recall, tools=("search", recall), search=search)
    # It never recalls its own results.
    assert [turn.observation for turn in episode.turns[6:10:2]] == [observation] * 2


def test_an_episode_recalls_only_its_own_results(tmp_path):
    async def scripted(player):
        asked = player.episode.question.text
        replies = [call(query=[asked]), FORGETS, call("recall", query="Bako"), FORGETS]
        policy = Scripted([*replies, "<answer>Ada</answer>"])
        player.policies = defaultdict(lambda: policy)
        return await with_recall(player)

    data = [f"{word} of Bako" for word in PAGES]
    pieces = dict(agent=scripted, tools=["search", recall], search=search)
    episodes = itersynth.roll_out(data=data, out=tmp_path, **pieces).episodes
    assert [e.turns[2].observation.splitlines()[0] for e in episodes] == [f"For {q}:" for q in data]


JOIN = Question(
    "q",
    "Who is the link of Bako of Ashford's rival's heir and Tora of Oakford's mentor's doctor?",
    ("Zura of Bayford",),
    (
        Hop("rival of Bako of Ashford", "Lumi of Elmwick"),
        Hop("heir of Lumi of Elmwick", "Nomi of Ashwick"),
        Hop("mentor of Tora of Oakford", "Riko of Ivyford"),
        Hop("doctor of Riko of Ivyford", "Dami of Fenwick"),
        Hop("link of Nomi of Ashwick and Dami of Fenwick", "Zura of Bayford"),
    ),
)


@pytest.mark.parametrize(
    ("way", "after_both_chains", "correct"),
    [
        ("choose", ["link"], True),
        ("recall", ["heir", "link"], True),
        # To find one chain's end again drops the other's.
        ("search again", ["rival", "heir", "mentor", "doctor"], False),
    ],
)
def test_the_teacher_of_tight_summaries(way, after_both_chains, correct, tmp_path):
    async def teach(player):
        teacher = tight.TightTeacher(player.episode, way)
        player.policies = defaultdict(lambda: teacher)
        return await with_recall(player)

    async def gold(query):
        return [{"title": "Page", "text": hop.answer} for hop in JOIN.hops if hop.query == query]

    tools = tuple(tight.WAYS[way])
    episode = play([], JOIN, agent=teach, tools=tools, search=gold, max_rounds=8)
    asked = [
        "".join(t.action.arguments["query"]).split()[0] for t in episode.turns if t.observation
    ]
    assert asked == ["rival", "heir", "mentor", "doctor", *after_both_chains]
    assert episode.correct == correct

    # Each reply fits with its stop token, and a third fact would not.
    chat = Chat(with_more_words(START, [*WORDS, *tight.NEW_WORDS], tmp_path))
    three = " ".join(f"{hop.query}: {hop.answer}." for hop in JOIN.hops[:3])
    lengths = [len(chat.tokenizer.encode(turn.response)) + 1 for turn in episode.turns]
    assert max(lengths) <= tight.TIGHT < len(chat.tokenizer.encode(f"<summary> {three}</summary>"))
