import itertools
import json
import random
import re
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, call, play, wait_for, write

from itersynth.distributed import Ranks
from itersynth.files.errors import UserError
from itersynth.matching import shows
from itersynth.run.question_files import read_questions
from itersynth.runner import Job, Runner
from itersynth.services.search import SCHEMA, Index, build_index
from itersynth.settings import Settings
from itersynth.tools import excerpt
from itersynth.world import RELATIONS, SYNONYMS, World

DATA = ROOT.parent / "shared" / "data"
PASSAGES = [
    {"title": "Danube", "text": "The river flows through Vienna AND Budapest."},
    {"title": "北京", "text": "北京市是中国的首都。", "url": "https://example.org/bj"},
    {"contents": '"Danube"\nIt ends in the Black Sea.'},
]


@pytest.fixture
def corpus(tmp_path):
    return write(tmp_path / "corpus.jsonl", PASSAGES)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("flowing rivers", "Danube"),
        ("中国首都在哪里", "北京"),
        ("京", "北京"),
        ("AND", "Danube"),
        ('"vienna', "Danube"),
    ]
    + [
        (q, "Danube")
        for q in ("-vienna*", "title:vienna", "NEAR(vienna", "'; DROP TABLE passages; -- vienna\0")
    ]
    + [("", None), ('"" * ^', None), ("zebra", None)],
)
def test_queries_are_plain_text(corpus, tmp_path, query, found):
    hits = Index(build_index(corpus, tmp_path / "a?b#c")).search(query, 1)
    assert [hit.title for hit in hits] == [found] * bool(found)


@pytest.mark.parametrize(
    ("query", "text"), [("İstanbul", "Istanbul"), ("Nguyen", "Nguyễn"), ("Łódź", "Lodz")]
)
def test_accents_make_no_difference(tmp_path, query, text):
    for asked, stored in [(query, text), (text, query)]:
        corpus = write(tmp_path / "c.jsonl", [{"text": "other"}, {"text": stored}])
        assert [hit.text for hit in Index(build_index(corpus, tmp_path)).search(asked, 5)] == [
            stored
        ]


def test_the_hits_are_those_of_sqlites_own_bm25(tmp_path, monkeypatch):
    monkeypatch.setattr("itersynth.services.search.MAX_REMEMBERED", 5000)
    rng, words = (
        random.Random(0),
        [f"wa{i}{ending}" for i in range(1500) for ending in ("ed", "ing")],
    )
    zipf = list(itertools.accumulate(1 / (i + 1) for i in range(len(words))))

    def text(length):
        return " ".join(rng.choices(words, cum_weights=zipf, k=length))

    passages = [
        {"title": text(2), "text": text(rng.choice([3, 20, 60])), "url": str(i)}
        for i in range(2000)
    ]
    index = Index(build_index(write(tmp_path / "c.jsonl", passages), tmp_path))
    oracle = sqlite3.connect(":memory:")
    oracle.execute("CREATE VIRTUAL TABLE t USING fts5(title, text, tokenize='porter')")
    oracle.executemany("INSERT INTO t VALUES (:title, :text)", passages)
    for query in [text(rng.choice([1, 3, 25, 150])) for _ in range(200)]:
        asked = (
            "SELECT rowid - 1 FROM t WHERE t MATCH ? ORDER BY "
            "round(bm25(t, 2, 1), 11), rowid LIMIT 5"
        )
        expected = [
            row for (row,) in oracle.execute(asked, (" OR ".join(sorted(set(query.split()))),))
        ]
        assert [int(hit.url) for hit in index.search(query, 5)] == expected, query


def test_a_full_disk_while_indexing_gets_one_line_and_leaves_nothing(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("itersynth.services.search.SCHEMA", f"PRAGMA max_page_count = 2; {SCHEMA}")
    with pytest.raises(UserError, match="could not index.*full"):
        build_index(corpus, tmp_path / "i")
    assert not list(tmp_path.glob("i/.*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_litter(corpus, tmp_path, stop):
    big = write(tmp_path / "big.jsonl", [{"text": "many words " * 50}] * 100_000)
    command = [
        sys.executable,
        "rollout.py",
        "--question",
        "?",
        "--corpus",
        big,
        "--cache-dir",
        tmp_path,
    ]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "out"], cwd=ROOT, stderr=subprocess.PIPE
    ) as job:
        wait_for(lambda: list(tmp_path.glob("indexes/.*.partial")), job)
        job.send_signal(stop)
        assert b"Traceback" not in job.communicate()[1] and job.returncode == -stop
    # Nothing can tidy up then, so the next run does, whatever its corpus.
    if stop == signal.SIGKILL:
        build_index(corpus, tmp_path / "indexes")
    assert not list(tmp_path.glob("indexes/.*"))


def test_visit_reads_a_whole_document_by_title_or_url(corpus):
    episode = play(
        [call("visit", url=["danube", "https://example.org/bj", "Nile"]), ""],
        corpus=str(corpus),
        agent="react",
    )
    danube, beijing, nile = episode.turns[0].observation.split("\n")
    assert (
        "Vienna" in danube
        and "Black Sea" in danube
        and "首都" in beijing
        and nile.startswith("Not read")
    )


def test_an_index_is_built_once_and_again_when_the_corpus_changes(corpus, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        built = set(pool.map(lambda _: build_index(corpus, tmp_path / "i").stat().st_ino, range(4)))
    assert len(built) == 1
    assert Index(build_index(write(corpus, PASSAGES[:1]), tmp_path / "i")).size == 1


def test_a_failed_build_leaves_no_index(corpus, tmp_path):
    with pytest.raises(UserError, match="row 4: no passage"):
        build_index(write(corpus, [*PASSAGES, {"title": "x"}]), tmp_path / "i")
    assert all(path.suffix == ".lock" for path in (tmp_path / "i").iterdir())


def test_an_excerpt_keeps_what_serves_the_goal():
    kept = excerpt(
        "Filler sentence here. " * 900 + "The mayor is Ada. " + "More filler. " * 900, "mayor", 600
    )
    assert "The mayor is Ada." in kept and len(kept) < 620


@pytest.mark.skipif(not DATA.exists(), reason="needs the public data files")
def test_recall_on_real_data(tmp_path):
    cmrc = json.loads((DATA / "cmrc2018_trial.json").read_text())
    corpus = write(
        tmp_path / "zh.jsonl", [{"title": c["title"], "text": c["context_text"]} for c in cmrc]
    )
    index = Index(build_index(corpus, tmp_path))
    chinese = sum(
        c["title"] in [h.title for h in index.search(q["query_text"], 3)]
        for c in cmrc
        for q in c["qas"]
    )
    index = Index(build_index(DATA / "musique-100-corpus.json", tmp_path))
    hops = [hop for question in read_questions(DATA / "musique-100.json") for hop in question.hops]
    english = sum(hop.title in [hit.title for hit in index.search(hop.query, 3)] for hop in hops)
    print(f"recall@3: {chinese}/1002 Chinese, {english}/{len(hops)} English")
    assert chinese >= 985 and english >= 200


def test_a_world_is_seeded_and_its_splits_share_no_fact():
    corpus, train, test = World(people=200, train=300, test=50).generate()
    assert (corpus, train, test) == World(people=200, train=300, test=50).generate()
    assert corpus != World(seed=1, people=200, train=300, test=50).generate()[0]
    seen, held_out = ({hop["query"] for q in split for hop in q["hops"]} for split in (train, test))
    assert not seen & held_out and len({q["question"] for q in train}) == 300
    people = {passage["title"] for passage in corpus}
    assert len({person.split()[0] for person in people}) < len(people) == 200  # namesakes
    assert 0.25 < sum("Gossip" in passage["text"] for passage in corpus) / 1600 < 0.35


@pytest.mark.parametrize("agent", ["itersynth", "iterresearch", "react"])
def test_the_teacher_solves_long_chains_from_what_search_returns(tmp_path, agent):
    World(people=3000, min_hops=12, max_hops=12, train=5, test=0).write(tmp_path)
    runner = Runner(
        Settings(model="teacher", agent=agent, corpus=str(tmp_path / "corpus.jsonl")), Ranks()
    )
    for episode in runner.run(
        "teacher", [Job(q, 0, 0) for q in read_questions(tmp_path / "train.jsonl")]
    ):
        results = [turn.observation for turn in episode.turns if turn.observation]
        assert episode.correct and all(
            shows(*pair) for pair in zip(results, episode.question.hops, strict=True)
        )


def test_the_teacher_does_not_know_what_search_does_not_find(corpus, tmp_path):
    hops = [{"query": "source of the Danube", "answer": "Black Forest", "title": "Danube"}]
    (question,) = read_questions(
        write(tmp_path / "q.jsonl", [{"question": "?", "answer": "Black Forest", "hops": hops}])
    )
    (episode,) = Runner(Settings(model="teacher", corpus=str(corpus)), Ranks()).run(
        "teacher", [Job(question, 0, 0)]
    )
    assert [turn.action.name for turn in episode.turns if turn.action] == [
        "search",
        "visit",
        "search",
        "answer",
    ]
    assert not episode.correct and not any("Forest" in turn.response for turn in episode.turns)


def test_the_harder_worlds_questions_can_be_answered_from_its_pages_alone():
    world = World(people=200, train=300, padding=2, synonyms=0.2, replaced=0.1, joins=0.3, test=0)
    corpus, questions, _ = world.generate()
    said = {}
    for page in corpus:
        assert page["text"].count("Seen with") == 2
        if found := re.match(r"Records say the (\w+) is (.*?)\.", page["text"]):
            word = dict(zip(SYNONYMS, RELATIONS, strict=True)).get(found[1], found[1])
            said[page["title"], word] = found[2]
        elif found := re.match("Replaced by (.*?),", page["text"]):
            said[page["title"]] = found[1]

    def follow(phrase):
        person, *relations = phrase.split("'s ")
        for relation in relations:
            person = said[said.get(person, person), relation]
        return said.get(person, person)

    for question in questions:
        asked = question["question"].removeprefix("Who is ").removesuffix("?")
        ends = " and ".join(map(follow, asked.removeprefix("the link of ").split(" and ")))
        assert question["answer"] == (said[ends, "link"] if " and " in ends else ends)
    assert all(kind in str(questions) for kind in ("link of", "Replaced by", "foe of"))
