"""Data sets as they are published, with invented facts."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
from helpers import call, lines, play, script, write

from itersynth.files.errors import UserError
from itersynth.files.storage import read_json, write_json
from itersynth.run.conversations import as_episodes
from itersynth.run.episodes import read_episodes
from itersynth.run.question_files import read_questions
from itersynth.services.corpus import has_own_passages, read_corpus
from itersynth.services.search import Index, build_index

PAGES = {
    "Salt Lantern (film)": ["Salt Lantern is a 1961 drama.", " It was directed by Mirel Oduya."],
    "Mirel Oduya": ["Mirel Oduya is a director.", " She was born in the port of Kessock in 1920."],
    "Tin Orchard": ["Tin Orchard is a 1948 comedy by Pavo Lind."],
    "Pavo Lind": ["Pavo Lind made comedies, and was born in Ardle."],
}
FILM = "Salt Lantern (film)"
ASKED = [
    (
        "bridge",
        "Where was the director of Salt Lantern born?",
        "Kessock",
        ["Mirel Oduya", 1],
        [FILM, 1],
    ),
    (
        "comparison",
        "Which is older, Salt Lantern or Tin Orchard?",
        "Tin Orchard",
        [FILM, 0],
        ["Tin Orchard", 0],
    ),
    (
        "comparison",
        "Were Mirel Oduya and Pavo Lind born in one town?",
        "no",
        ["Mirel Oduya", 1],
        ["Pavo Lind", 0],
        ["Pavo Lind", 7],
    ),
]


def hotpot(layout="published"):
    for n, (kind, question, answer, *facts) in enumerate(ASKED):
        rest = {"type": kind, "supporting_facts": facts, "context": list(PAGES.items())}
        if layout == "published":
            yield {"_id": f"h{n}", "question": question, "answer": answer, **rest}
            continue
        titles, numbers = zip(*facts, strict=True)
        rest["supporting_facts"] = {"title": titles, "sent_id": numbers}
        rest["context"] = {"title": list(PAGES), "sentences": list(PAGES.values())}
        if layout == "hub":
            yield {"id": f"h{n}", "question": question, "answer": answer, **rest}
        else:
            yield {
                "id": f"h{n}",
                "question": question,
                "golden_answers": [answer],
                "metadata": rest,
            }


@pytest.mark.parametrize("layout", ["published", "hub", "flashrag"])
def test_the_teacher_solves_hotpotqa_from_its_own_passages(tmp_path, layout):
    data = write(tmp_path / "q.jsonl", hotpot(layout))
    if layout == "hub":
        data = tmp_path / "q.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(hotpot(layout))), data)
    assert len(list(read_corpus(data))) == len(PAGES)

    script("eval", "--model", "teacher", "--data", data, "--results", 1, "--out", tmp_path / "out")
    summary = read_json(tmp_path / "out/summary.json")
    assert summary["accuracy"] == summary["evidence_recall"] == 1
    assert {kind: s["questions"] for kind, s in summary["by_type"].items()} == {
        "bridge": 1,
        "comparison": 2,
    }

    # It asks only for what it has been shown, and its notes hold the evidence.
    bridge = lines(tmp_path / "out/episodes.jsonl")[0]
    queries = [turn["action"][1].get("query") for turn in bridge["turns"] if turn["action"]]
    assert bridge["question_id"] == "h0" and queries == [["Salt Lantern"], ["Mirel Oduya"], None]
    assert "born in the port of Kessock" in bridge["turns"][-1]["prompt"]
    assert bridge["sources"] == [[FILM, ""], ["Mirel Oduya", ""]]


@pytest.mark.parametrize(
    ("agent", "results", "solved"), [("direct", 4, 0), ("rag", 1, 0), ("rag", 4, 1)]
)
def test_as_a_baseline_the_teacher_knows_only_what_its_prompt_shows(
    tmp_path, agent, results, solved
):
    flags = "--data", write(tmp_path / "q.jsonl", hotpot()), "--agent", agent, "--results", results
    script("eval", "--model", "teacher", *flags, "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/summary.json")["accuracy"] == solved


def test_a_question_whose_evidence_is_never_found_is_not_solved(tmp_path):
    passages = [{"title": title, "text": "".join(text)} for title, text in PAGES.items()]
    passages[0]["text"] = "Salt Lantern is a film, as Tin Orchard is."
    corpus = write(tmp_path / "c.jsonl", passages[:3])
    data = write(tmp_path / "q.jsonl", hotpot())
    script(
        "eval", "--model", "teacher", "--data", data, "--corpus", corpus, "--out", tmp_path / "o"
    )
    assert read_json(tmp_path / "o/summary.json")["accuracy"] == 0


def test_the_rule_judge_credits_supporting_facts_in_other_words(tmp_path):
    data = write(tmp_path / "q.jsonl", hotpot())
    question = read_questions(data)[2]

    def scores(summary):
        replies = [
            call(query="Mirel Oduya"),
            f"<summary>{summary}</summary>",
            "<answer>no</answer>",
        ]
        episode = play(replies, question, rubric=True, data=str(data), results=1)
        return [turn.rubric for turn in episode.turns]

    # The answer comes with one of the two facts still missing.
    assert scores("Oduya was born in Kessock in 1920.") == [1, 1, -0.5]
    assert scores("Oduya is a director.")[1] == -1


MESSAGES = [{"role": "user", "content": "Reason in <think> tags. Question: Who?"}]


@pytest.mark.parametrize(
    "record",
    [
        {
            "prompt": MESSAGES,
            "reward_model": {"style": "rule", "ground_truth": {"target": ["Ada"]}},
        },
        {
            "prompt": [{"role": "user", "content": "Go."}],
            "extra_info": {"question": "Who?"},
            "reward_model": {"ground_truth": "Ada"},
        },
        {"Query": "Who?", "Ground Truth": "Ada"},
        {"questionText": "Who?", "gold-answer": "Ada"},
        {"input": "Who?", "target": "Ada"},
        {"user_input": "Who?", "response": "Bo", "reference": "Ada"},
        {"question": "Who?", "answers": {"text": ["Ada"], "answer_start": [4]}},
        {"question": "Who?", "query": "who ada", "answer": "Ada", "target": "a page"},
    ],
)
def test_other_names_for_the_question_and_the_answer(tmp_path, record):
    (question,) = read_questions(write(tmp_path / "q.jsonl", [record]))
    assert question[1:3] == ("Who?", ("Ada",))


def test_the_error_for_unknown_columns_is_short_and_says_which_we_take(tmp_path):
    record = {f"column {n} {'x' * 500}": "text" for n in range(2000)}
    with pytest.raises(UserError, match="named question, problem.*has column_0") as error:
        read_questions(write(tmp_path / "q.jsonl", [record]))
    assert len(str(error.value)) < 800


ROWS = b'{"contents": "\\"Ardle\\"\\nA town."}\n{"contents": "\\"Kessock\\"\\nA port."}\n'


def tarred(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in members:
            info = tarfile.TarInfo(name)
            info.size = len(ROWS)
            tar.addfile(info, io.BytesIO(ROWS))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl.gz", gzip.compress(ROWS)),
        ("c.jsonl.bz2", bz2.compress(ROWS)),
        ("C.JSONL.XZ", lzma.compress(ROWS)),
        ("c.csv.gz", gzip.compress(b"title,text\nArdle,A town.\nKessock,A port.\n")),
        ("c.jsonl.gz", gzip.compress(tarred("data/._c.jsonl", "data/c.jsonl"))),
        ("c.jsonl", tarred("c.jsonl")),
    ],
    ids=range(6),
)
def test_a_compressed_corpus(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_corpus(tmp_path / name)) == [
        ("Ardle", "", "A town."),
        ("Kessock", "", "A port."),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(ROWS * 99)[:-12], "cut off"),
        (ROWS, "damaged"),
        (gzip.compress(tarred("a.jsonl", "b.jsonl")), "several files"),
    ],
    ids=range(3),
)
def test_an_archive_that_would_lose_rows_is_refused(tmp_path, content, cause):
    (tmp_path / "c.jsonl.gz").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(read_corpus(tmp_path / "c.jsonl.gz"))


def test_a_folder_of_notes(tmp_path, capsys):
    notes = tmp_path / "notes"
    (notes / "trips").mkdir(parents=True)
    (notes / ".git").mkdir()
    long = (
        "\n\n".join(f"Day {n} was spent walking by the sea. " * 8 for n in range(30)) + "灯" * 1500
    )
    (notes / "trips/Coast.md").write_text(long)
    (notes / "bees.txt").write_bytes(b"\xef\xbb\xbfThe hive is blue.\r\n")
    (notes / ".git/HEAD.txt").write_text("hidden")
    (notes / "scan.pdf").write_bytes(b"%PDF")
    (notes / "old.txt").write_bytes("café".encode("latin-1"))

    first = build_index(notes, tmp_path / "indexes")
    assert "skipped 2 files: 1 not in UTF-8, 1 .pdf" in capsys.readouterr().err
    assert Index(first).search("hive hidden", 5) == [("bees", "bees.txt", "The hive is blue.")]
    pieces = [passage.text for passage in Index(first).document("trips/Coast.md")]
    assert max(map(len, pieces)) <= 1000 and "".join("".join(pieces).split()) == "".join(
        long.split()
    )

    assert build_index(notes, tmp_path / "indexes") == first
    (notes / "bees.txt").write_text("The hive is pink.")
    assert "pink" in Index(build_index(notes, tmp_path / "indexes")).search("hive", 1)[0].text


CALL = '{"name": "search", "arguments": {"query": ["Ardle"]}}'
OPENAI = [
    {"role": "system", "content": "Search."},
    {"role": "user", "content": [{"type": "text", "text": "Where?"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"function": json.loads(CALL)}]},
    {"role": "tool", "content": "A town."},
    {"role": "assistant", "content": "<answer>Ardle</answer>"},
]
SHAREGPT = [
    {"from": "human", "value": "Where?"},
    {"from": "function_call", "value": CALL},
    {"from": "observation", "value": "A town."},
    {"from": "gpt", "value": "<answer>Ardle</answer>"},
]


@pytest.mark.parametrize(
    "record", [{"messages": OPENAI}, {"system": "Search.", "conversations": SHAREGPT}]
)
def test_a_conversation_trains_on_the_assistants_turns(tmp_path, record):
    write_json(tmp_path / "chats.json", [record])
    (episode,) = read_episodes(as_episodes(tmp_path / "chats.json", tmp_path, "react", "full"))
    first, last = episode.turns
    assert first.messages == [("system", "Search."), ("user", "Where?")]
    assert first.response.replace("\n", "") == f"<tool_call>{CALL}</tool_call>"
    assert last.messages[2:] == [
        ("assistant", first.response),
        ("user", "<tool_response>\nA town.\n</tool_response>"),
    ]

    script("train_sft", "--data", tmp_path / "chats.json", "--steps", 1, "--out", tmp_path / "out")
    assert lines(tmp_path / "out/metrics.jsonl")[0]["updates"] == 1


def test_a_speaker_that_we_do_not_know_is_refused(tmp_path):
    path = write(tmp_path / "c.jsonl", [{"messages": [{"role": "narrator", "content": "Once."}]}])
    with pytest.raises(UserError, match="row 1.*narrator"):
        as_episodes(path, tmp_path, "react", "full")


def test_only_what_the_assistant_should_learn_is_a_sample(tmp_path):
    old_style = {"name": "search", "arguments": {"query": ["a"], "url": None}}
    messages = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "A bad try.", "weight": 0},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": None, "function_call": old_style},
    ]
    path = write(tmp_path / "c.jsonl", [{"question_id": 1, "messages": messages}])
    (episode,) = read_episodes(as_episodes(path, tmp_path, "react", "full"))
    assert [turn.response for turn in episode.turns] == [call(query=["a"])]


@pytest.mark.parametrize(
    ("name", "text", "answers"),
    [
        (
            "q.csv",
            "question,answers\nQ,\"{'text': array(['a b', 'c'],\n dtype=object)}\"",
            ("a b", "c"),
        ),
        ("q.csv", "question,answers\nQ,\"['array(x)' 'y, dtype=z']\"", ("array(x)", "y, dtype=z")),
        ("q.csv", "question,answers\nQ,[1969 1970]", ("1969", "1970")),
        ("q.csv", 'question,answer\nQ,"[0, 1]"', ("[0, 1]",)),
        ("q.json", '{"question": "Q", "answer": "a"}\n{"question": "R", "answer": "b"}', ("a",)),
        ("q.json", '{"question": {"0": "Q", "1": "R"}, "answer": {"0": "a", "1": "b"}}', ("a",)),
        ("q.jsonl", '{"Question": "Q", "Answer": {"Value": "a", "Aliases": ["b"]}}', ("a", "b")),
        ("q.jsonl", '{"instruction": "Q", "input": "", "answer": "a"}', ("a",)),
    ],
)
def test_what_pandas_and_the_hub_write(tmp_path, name, text, answers):
    (tmp_path / name).write_text(text)
    assert read_questions(tmp_path / name)[0][1:3] == ("Q", answers)


@pytest.mark.parametrize(
    "own",
    [
        {"context": "One. Two."},
        {"context": ["One. Two."]},
        {"context": [["T", "One. Two."]]},
        {"context": [{"title": "T", "text": "One. Two."}]},
        {"paragraphs": ["One. Two."]},
        {"paragraphs": [{"title": "T", "sentences": ["One.", " Two."]}]},
        {"context": "{'title': array(['T']), 'sentences': array([array(['One.', ' Two.'])])}"},
    ],
)
def test_a_questions_own_passages_in_any_shape(tmp_path, own):
    path = write(tmp_path / "q.jsonl", [{"question": "None?"}, {"question": "Some?"} | own] * 2)
    assert has_own_passages(path) and [p.text for p in read_corpus(path)] == ["One. Two."]


def test_the_teacher_finds_a_page_that_goes_by_another_name(tmp_path):
    pages = [
        ["Low Tide (song)", ["Low Tide is a song by Orin Maddock.", ' "']],
        ["!?", ["Orin Maddock, known as !?, raps.", " He was born in Kessock."]],
        *([f"Singer {n}", ["Where a singer was born, the singer lives."]] for n in range(8)),
    ]
    facts = [["Low Tide (song)", 0], ["Low Tide (song)", 1], ["!?", 1]]
    record = {"question": "Where was the singer of Low Tide born?", "answer": "Kessock"}
    data = write(tmp_path / "q.jsonl", [record | {"context": pages, "supporting_facts": facts}])
    script("eval", "--model", "teacher", "--data", data, "--results", 2, "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/summary.json")["accuracy"] == 1
