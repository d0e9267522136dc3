"""Question files as people save them, and benchmarks as they are published."""

import base64
import csv
import datetime
import hashlib
import itertools
import json
import tracemalloc

import numpy
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from helpers import ROOT, write

from itersynth.episode import Hop, Question
from itersynth.files.errors import UserError
from itersynth.files.records import MAX_RECORD
from itersynth.matching import exact_match
from itersynth.questions import hold_out, load_questions, without
from itersynth.run.episodes import read_episodes
from itersynth.run.question_files import read_questions
from itersynth.settings import Settings

DATA = ROOT.parent / "shared" / "data"
CLEAN = [Question("1", "Who, exactly?", ("Zoë",)), Question("2", "When?", ("1969",))]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'question,answer\n"Who, exactly?",Zoë\nWhen?,1969\n'),
        ("a.CSV", '\ufeff Question , ANSWER \r\n\r\n"Who, exactly?", Zoë\r\n,\r\nWhen?,1969'),
        ("a.csv", "My quiz, 2027\n\nquestion;answer;\nWho, exactly?;Zoë;\nWhen?;1969;\n"),
        (
            "a.csv",
            'Question\nid,question,answer\n,"Who, '
            'exactly?",Zoë\nid,question,answer\n,When?,"[""1969""]"\n',
        ),
        ("a.tsv", "question\tanswer\nWho, exactly?\tZoë\nWhen?\t1969\n"),
        (
            "a.jsonl",
            '\ufeff{"Question": "Who, exactly?", "answer": ["Zoë"]}\r\n\r\n{"question": '
            '"When?", "answer": 1969}',
        ),
        (
            "a.json",
            '[{"id": 1, "question": "Who, exactly?", "answer": "Zoë"}, '
            '{"question": "When?", "answer": 1969}]',
        ),
    ],
)
def test_text_files_read_like_a_clean_one(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


def test_xlsx_and_parquet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    rows = [["Quiz"], [], ["Question", "Answer"], ["Who, exactly?", "Zoë"], [], ["When?", 1969.0]]
    for row in [*rows, ["Day?", datetime.date(1969, 7, 20)], ["Share?", 0.125]]:
        sheet.append(row)
    sheet["B8"].number_format = "0.0%"
    book.save(tmp_path / "a.xlsx")
    *first, day, share = read_questions(tmp_path / "a.xlsx")
    assert (first, day.answers, share.answers) == (CLEAN, ("1969-07-20",), ("12.5%",))
    table = pyarrow.table(
        {"question": [q.text for q in CLEAN], "golden_answers": [q.answers for q in CLEAN]}
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_questions(tmp_path / "a.parquet") == CLEAN


def test_one_formatted_cell_far_away_does_not_stretch_the_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in [["question", "answer"], ["Who, exactly?", "Zoë"], ["When?", 1969]]:
        book.active.append(row)
    book.active["Z1048576"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    questions = read_questions(tmp_path / "a.xlsx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert questions == CLEAN and peak < 2**24  # as a rectangle, it has 27 million cells


@pytest.mark.parametrize(
    "answers",
    [
        ["Black Sea", "the Euxine"],
        ["O'Neill", 'the "Bard"', "a\\b"],
        ["it's 'a' 'b'"],
        ["a" * 70, "b" * 70],
    ],
)
@pytest.mark.parametrize(
    "write_list", [json.dumps, repr, lambda answers: str(numpy.array(answers))]
)
def test_a_list_in_a_cell_as_json_python_and_numpy_write_it(tmp_path, answers, write_list):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], ["Which?", write_list(answers)]])
    assert read_questions(tmp_path / "a.csv")[0].answers == tuple(answers)


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ('"Tides" is whose song?\tAda', '"Tides" is whose song?', "Ada"),
        ('How tall?\t6 ft 2"', "How tall?", '6 ft 2"'),
        ('"""Tides"" is whose song?"\tAda', '"Tides" is whose song?', "Ada"),
        ('Which lines?\t"one\ntwo"', "Which lines?", "one\ntwo"),
    ],
)
def test_a_tsv_reads_the_same_with_and_without_quoting(tmp_path, row, question, answer):
    first, last = read(tmp_path, "a.tsv", f"question\tanswer\n{row}\nWhen?\t1969\n")
    assert (first.text, first.answers, last.text) == (question, (answer,), "When?")


@pytest.mark.parametrize(
    ("columns", "answers"),
    [
        ({"answer": "Ada King", "aliases": ["Ada"]}, ("Ada King", "Ada")),
        ({"answer": "what a system said", "ground_truth": "Ada"}, ("Ada",)),
        ({"answer": "what a system said", "Expected Answer": "Ada"}, ("Ada",)),
        ({"answer": "what a system said", "contexts": [], "reference": "Ada"}, ("Ada",)),
        ({"answer": "Ada", "reference": "page 7"}, ("Ada",)),
        ({"answer": "Ada", "golden_answers": ["Lovelace"]}, ("Ada", "Lovelace")),
        ({"answer": "what a system said", "ground_truth": ""}, ()),
    ],
)
def test_which_columns_are_the_gold_answer(tmp_path, columns, answers):
    path = write(tmp_path / "a.jsonl", [{"question": "Who?"} | columns])
    assert read_questions(path, need_answers=False)[0].answers == answers


def test_a_quoted_cell_of_two_lines_between_tabs(tmp_path):
    (question,) = read(tmp_path, "a.tsv", 'id\tquestion\tanswer\n1\t"Read.\nWho?"\tAda\n')
    assert question == Question("1", "Read.\nWho?", ("Ada",))


def test_questions_that_come_with_a_file_are_skipped_and_counted(tmp_path, capsys):
    attached = [
        {"image_path": "", "images": [], "attachment": False},
        {"image_path": "7.jpg"},
        {"file_name": "fares.xlsx"},
    ]
    path = write(
        tmp_path / "a.jsonl",
        [{"question": f"q{i}", "answer": "a"} | a for i, a in enumerate(attached)],
    )
    assert [q.text for q in read_questions(path)] == [
        "q0"
    ] and "skipped 2 questions" in capsys.readouterr().err


def test_a_shuffled_limit_draws_from_the_whole_file_and_can_be_raised(tmp_path, capsys):
    path = write(
        tmp_path / "a.jsonl",
        [{"question": f"{'one' if i < 500 else 'two'} hop {i}"} for i in range(1000)],
    )

    def load(**flags):
        return load_questions(
            Settings(data=str(path), corpus="c", **flags), "train", need_answers=False
        )

    assert 35 < sum("two" in q.text for q in load(limit=100, shuffle=True)) < 65
    assert load(limit=100, shuffle=True) == load(limit=200, shuffle=True, seed=1)[:100]
    assert (
        load(limit=1)[0].text == "one hop 0" and "the first 1 of 1,000" in capsys.readouterr().err
    )


def test_odd_but_valid_rows(tmp_path):
    rows = (
        f"id,question,answer\n7,Same?,0\n7,Same?,\"[1, 2]\"\n,{'long ' * 100_000},\"['a', 'b']\"\n"
    )
    first, second, third = read(tmp_path, "a.csv", rows)
    assert len({first.id, second.id, third.id}) == 3 and len(third.text) == 499_999
    assert (first.answers, second.answers, third.answers) == (("0",), ("[1, 2]",), ("a", "b"))
    assert without([first, second, third], [first]) == [third]


def test_a_number_matches_as_written_and_as_pandas_meant_it(tmp_path):
    version, year = read(
        tmp_path,
        "a.jsonl",
        '{"question": "v?", "answer": 3.10}\n{"question": "y?", "answer": 1969.0}',
    )
    assert version.answers == ("3.10",) and exact_match("1969", year.answers)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer\nWho, exactly?,Zoë\n", "row 2: more cells"),
        ("a.csv", 'question,answer\n"Who?,Zoë\nWhen?,1969\n', "row 3: .*quotes"),
        ("a.tsv", 'question\tanswer\nQ1\t"Tides\nQ2\t6 ft 2"\n', "row 3: a quotation mark joins"),
        ("a.csv", "question,answer,Answer\nWho?,a,b\n", "two columns are named answer"),
        ("a.csv", "q,a\nWho?,Zoë\n", "no header"),
        ("a.csv", "question,answer\nWho?,\n", "row 2: no answer"),
        ("a.csv", "question,answer\nWho?,Zoë\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "question,answer\nWho?,Zoë\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n{"question": ', "row 2: not valid JSON"),
        ("a.jsonl", '{"q": "a"}', "row 1: no question text.*this row has q"),
        ("a.jsonl", '{"question": "a", "answer": {"say": "b"}}', "row 1: an answer must be"),
        (
            "a.jsonl",
            '{"question": "a", "answer": "b", "hops": ["c"]}',
            "row 1: its prompt or gold evidence",
        ),
        ("a.jsonl", "x" * (MAX_RECORD + 1), "row 1: longer than the limit"),
        ("a.json", '{"question": "a"} {"question": "b"}', "not valid JSON"),
        ("a.jsonl", "", "no questions"),
        ("a.xlsx", "question", "not an xlsx"),
        ("a.parquet", "question", "not a readable parquet"),
        ("a.doc", "question", "expected a .jsonl"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_what_is_ambiguous_gets_file_row_and_cause(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


def test_questions_without_answers_can_be_rolled_out(tmp_path):
    assert read(tmp_path, "a.csv", "question\nWho?\n", need_answers=False) == [
        Question("1", "Who?")
    ]


def locked(text, key):
    return base64.b64encode(
        bytes(a ^ b for a, b in zip(text.encode(), itertools.cycle(key)))
    ).decode()


SHA = hashlib.sha256(b"bird").digest()
BENCHMARKS = {
    "BrowseComp": {
        "problem": locked("谁 is it?", SHA),
        "answer": locked("Ada", SHA),
        "problem_topic": "x",
        "canary": "bird",
    },
    "BrowseComp-ZH": {
        "Topic": locked("x", SHA),
        "Question": locked("谁 is it?", SHA),
        "Answer": locked("Ada", SHA),
        "canary": "bird",
    },
    "xbench": {
        "id": 1,
        "prompt": locked("谁 is it?", b"bird"),
        "answer": locked("Ada", b"bird"),
        "canary": "bird",
    },
    "GAIA": {
        "task_id": "1",
        "Question": "谁 is it?",
        "Level": 1,
        "Final answer": "Ada",
        "file_name": "",
    },
    "GAIA text": {"task_id": "1", "Question": "谁 is it?", "answer": "Ada", "Level": 1},
    "HLE": {"id": "1", "question": "谁 is it?", "answer": "Ada", "image": "", "canary": "bird"},
    "SEAL-0": {"question": "谁 is it?", "answer": "Ada", "topic": "x", "canary": "bird"},
    "FlashRAG": {"question": "谁 is it?", "golden_answers": ["Ada"]},
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmarks_are_recognised_by_their_columns(tmp_path, name):
    with_image = [BENCHMARKS[name] | {"image": "data:image/png"}] if name == "HLE" else []
    path = write(tmp_path / "a.jsonl", [BENCHMARKS[name], *with_image])
    assert [question[:4] for question in read_questions(path)] == [("1", "谁 is it?", ("Ada",), ())]


def test_musique_hops(tmp_path):
    steps = [
        {"question": "Vienna >> country", "answer": "Austria", "paragraph_support_idx": 4},
        {"question": "Who leads #1 ?", "answer": "Ada", "paragraph_support_idx": None},
    ]
    record = {
        "question": "?",
        "answer": "Ada",
        "answer_aliases": ["A. L."],
        "question_decomposition": steps,
    }
    (question,) = read_questions(
        write(tmp_path / "a.jsonl", [record | {"paragraphs": [{"idx": 4, "title": "Vienna"}]}])
    )
    assert question.answers == ("Ada", "A. L.")
    assert question.hops == (
        Hop("Vienna country", "Austria", "Vienna"),
        Hop("Who leads Austria ?", "Ada"),
    )


@pytest.mark.skipif(not DATA.exists(), reason="needs the public data files")
@pytest.mark.parametrize(
    ("name", "count"), [("browsecomp-zh-encrypted.xlsx", 289), ("DeepSearch-2505.csv", 100)]
)
def test_published_encrypted_files(name, count):
    questions = read_questions(DATA / name)
    chinese = sum(any("一" <= c <= "鿿" for c in question.text) for question in questions)
    assert (len(questions), chinese > 0.95 * count) == (count, True)


def test_the_held_out_set_is_fixed():
    questions = [Question(str(i), f"q{i}") for i in range(100)]
    held_out = hold_out(questions, 0.1, 500)
    assert held_out == hold_out(questions, 0.1, 500) and len(without(questions, held_out)) == 90


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 1: format 99 is from a newer"):
        list(read_episodes(write(tmp_path / "e.jsonl", [{"format": 99}])))
