"""The rule judge's rubric: examples for a pencil, then what must hold for any question."""

import asyncio
import random
from dataclasses import replace
from itertools import islice, pairwise

import pytest
from helpers import call, play, write

from itersynth import judge
from itersynth.distributed import Ranks
from itersynth.episode import Action, Episode, Hop, Message, Question, Turn
from itersynth.judge import RuleJudge
from itersynth.run.question_files import read_questions
from itersynth.runner import Job, Runner
from itersynth.settings import Settings
from itersynth.world import TOWNS, World, names

CHAIN = Question("q", "?", ("Cy",), (Hop("boss of Al", "Bo", "Al"), Hop("boss of Bo", "Cy", "Bo")))


def searched(query, results):
    return Turn(
        "planner",
        [Message("user", "?")],
        action=Action("search", {"query": [query]}),
        observation=results,
    )


def ran(code):
    return Turn("planner", [], action=Action("python", {"code": code}), observation="5")


def summarised(summary, prompt):
    return Turn("synthesizer", [Message("user", prompt)], summary=summary)


def scores(question, turns):
    async def each():
        return [await rule.rubric(episode, index) for index in range(len(turns))]

    rule, episode = RuleJudge(), Episode(question, turns=turns)
    return asyncio.run(each())


FIRST, SECOND = (
    searched("boss of Al", "- Al: the boss is Bo"),
    searched("boss of Bo", "- Bo: the boss is Cy"),
)
ANSWERED = Turn("planner", [], action=Action("answer", {"text": "Cy"}))


@pytest.mark.parametrize(
    ("turns", "score"),
    [
        ([FIRST], 1),
        # New, but no one result shows the fact.
        ([searched("weather", "- Al: sunny\n- Bo: rain")], -0.5),
        ([searched("Boss of Al?", "- Al: sunny")], 1),  # the right search, which fails
        ([searched("boss of Bo", "- Bo: rain")], -0.5),  # and one that is not yet due
        ([FIRST, FIRST], -1),  # repeated, and finds nothing new
        ([replace(FIRST, response=f"I will look.{call(query='x')}{call(query='y')}\n")], 1),
        # The right call, but it runs on.
        ([replace(FIRST, response=f"{call(query='x')} of Al</tool_call>")], -1),
        ([FIRST, ANSWERED], -0.5),  # right by luck: the chain is open
        ([FIRST, SECOND, ANSWERED], 1),
        # Going on is no better than stopping early.
        ([FIRST, SECOND, searched("more", "- Cy: the boss is Di")], -0.5),
        # The echo of a guess is no result.
        ([searched("Al Bo", "For 'Al Bo':\nNo results.")], -0.5),
        ([FIRST, SECOND, summarised("we have Bo and Cy", "Bo Cy")], 1),
        ([FIRST, SECOND, summarised("we have Cy", "Bo Cy")], 1 / 2 - 1),  # drops one fact of two
        ([FIRST, SECOND, summarised("see above", "Bo Cy")], -1),
        ([FIRST, SECOND, summarised("we have Bo", "Bo […]")], 1),  # Cy was trimmed from its results
        ([FIRST, summarised("we have Bo, confidence 90%", "Bo")], 1),
        # Half of its names are made up.
        ([FIRST, summarised("we have Bo and Zed", "Bo")], 1 - 0.5 / 4),
        (
            [
                replace(FIRST, response="<think>Or Zed</think>"),
                summarised("we have Bo and Zed", "Or Zed. Bo"),
            ],
            0.875,
        ),
        ([FIRST, summarised(FIRST.observation, FIRST.observation)], 1 - 1 / 2),  # pasted
    ],
)
def test_with_gold_hops(turns, score):
    assert scores(CHAIN, turns)[-1] == score


@pytest.mark.parametrize(
    ("turns", "score"),
    [
        ([FIRST], 0),  # it may be a step on the way
        ([FIRST, summarised("see Al", "Al Bo")], 0),
        ([FIRST, summarised("we have Bo", "Al Bo")], 0),
        ([FIRST, ANSWERED], 0),
        ([FIRST, SECOND], 1),
        ([FIRST, SECOND, summarised("see Al", "Al Bo Cy")], -1),
        ([searched("Cy", "- (Cy): Not read: this is not a URL.")], 0),  # its own guess, echoed
        ([FIRST, SECOND, ANSWERED], 1),
        ([FIRST, SECOND, searched("more", "- Cy: tall")], 0),
        ([FIRST, FIRST], -1),
        ([FIRST, searched("more", "")], -1),  # past the round limit, so never run
        ([ran("print(2+3)"), ran("print(2*3)")], 0),
        ([ran("print(2+3)"), ran("print(2+3)")], -1),
    ],
)
def test_with_only_a_gold_answer(turns, score):
    assert scores(CHAIN._replace(hops=()), turns)[-1] == score


@pytest.mark.parametrize(
    ("text", "gold"), [("Is Bo tall?", "no"), ("Who is older, Bo or Cy?", "Cy")]
)
def test_an_answer_that_any_page_might_hold_is_no_evidence(text, gold):
    turns = [searched("Cy", "- Cy: no news"), summarised("nothing yet", "Cy: no news"), ANSWERED]
    assert scores(Question("q", text, (gold,)), turns) == [0, 0, 0]


def random_case(rng, folder):
    """A chain of facts, in passages with any amount of noise.

    The replies up to its last summary, and the notes.
    """

    def noise():
        return " ".join(f"w{rng.randrange(999)}x" for _ in range(rng.choice([0, 5, 40, 120])))

    people = [
        f"{name} {rng.choice(TOWNS)}"
        for name in rng.sample(list(islice(names(), 100)), rng.randint(2, 5))
    ]
    hops = [Hop(f"heir of {a}", b, a) for a, b in pairwise(people)]
    corpus = [
        {"title": hop.title, "text": f"{noise()} The heir is {hop.answer}. {noise()}"}
        for hop in hops
    ]
    corpus += [
        {"title": f"Notes {i}", "text": f"No heir here. {noise()}"}
        for i in range(rng.randint(0, 6))
    ]
    notes = [
        f"{hop.query}: {hop.answer}{rng.choice(['', ', confidence 90%', ', says Wiki 2019'])}."
        for hop in hops
    ]
    replies = []
    for i, hop in enumerate(hops):
        replies += [
            call(query=f"heir of {hop.title.split()[0]}"),
            f"<summary>{' '.join(notes[: i + 1])}</summary>",
        ]
    question = Question(
        "q", f"Who inherits, in the end, from {people[0]}?", (people[-1],), tuple(hops)
    )
    settings = {"corpus": str(write(folder / "corpus.jsonl", corpus)), "cache_dir": str(folder)}
    return question, replies[:-1], " ".join(notes), settings | {"results": rng.randint(4, 6)}


@pytest.mark.parametrize("with_hops", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_keeping_a_fact_and_then_answering_always_pay(tmp_path, seed, with_hops):
    rng = random.Random(seed)
    question, start, notes, settings = random_case(rng, tmp_path)
    fact = rng.choice(question.hops).answer if with_hops else question.answers[0]
    question = question if with_hops else question._replace(hops=())

    def turns(summary, *more):
        replies = [*start, f"<summary>{summary}</summary>", *more, "<answer>x</answer>"]
        return play(replies, question, rubric=True, **settings).turns[len(start) - 1 :]

    search, keeps, answers = turns(notes)
    pasted = search.observation
    for worse in (
        notes.replace(fact, "someone"),
        "see above",
        "see Wiki",
        "",
        pasted,
        f"{notes}\n{pasted}",
    ):
        assert -1 <= turns(worse)[1].rubric < keeps.rubric <= 1, worse
    for query in ("heir", question.answers[0], question.text):
        assert turns(notes, call(query=query), "<summary>s</summary>")[2].rubric < answers.rubric


def test_short_results_pasted_without_their_titles_are_pasted_all_the_same():
    texts = [
        "Cy built the old lighthouse on the point.",
        "A ferry sailed from here in 1911.",
        "It has a plum market.",
    ]
    search = searched("lighthouse", "\n".join(f"- Harnow: {text}" for text in texts))
    quotes, pastes = (
        [search, summarised(summary, search.observation)] for summary in (texts[0], " ".join(texts))
    )
    assert (
        scores(CHAIN._replace(hops=()), quotes)[1] == 1 > scores(CHAIN._replace(hops=()), pastes)[1]
    )


def test_each_result_is_read_a_fixed_number_of_times(monkeypatch):
    reads = []
    monkeypatch.setattr(judge, "shows", lambda results, hop: reads.append(1))
    scores(CHAIN, [searched(f"q{i}", "- Al: nothing") for i in range(300)])
    assert len(reads) <= 300 * (len(CHAIN.hops) + 1)


def test_a_hop_of_reasoning_needs_no_search(tmp_path):
    steps = [
        {"question": "Who built Harnow?", "answer": "Ada", "paragraph_support_title": "Harnow"},
        {"question": "How many letters are in Ada?", "answer": "3", "paragraph_support_title": ""},
    ]
    data = write(
        tmp_path / "q.jsonl",
        [{"question": "How long?", "answer": "3", "question_decomposition": steps}],
    )
    corpus = write(tmp_path / "c.jsonl", [{"title": "Harnow", "text": "Built by Ada."}])
    runner = Runner(Settings(model="teacher", corpus=str(corpus)), Ranks())
    (episode,) = runner.run("teacher", [Job(read_questions(data)[0], 0, 0)], rubric=True)
    assert episode.correct and [turn.rubric for turn in episode.turns] == [1, 1, 1]


def test_the_teacher_is_not_marked_down_for_a_search_that_fails(tmp_path):
    options = dict(padding=1, synonyms=0.3, replaced=0.2, joins=0.3)
    world = World(people=200, min_hops=1, max_hops=4, train=40, test=0, **options).write(tmp_path)
    corpus = str(world / "corpus.jsonl")
    runner = Runner(Settings(model="teacher", corpus=corpus, tools=("search",)), Ranks())
    jobs = [Job(question, 0, 0) for question in read_questions(world / "train.jsonl")]
    episodes = runner.run(runner.open("model"), jobs, rubric=True)

    plans = [turn for episode in episodes for turn in episode.turns if turn.role == "planner"]
    assert sum("asks the next gold query" in turn.reasons[0] for turn in plans) > 10
    # Not all: now and then a page shows a later fact by chance, and the teacher still asks for it.
    assert sum(turn.rubric == 1 for turn in plans) > 0.95 * len(plans)
