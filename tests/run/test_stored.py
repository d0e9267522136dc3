"""What users stored still opens. format-1/ was written by release 0.1.0, and stays as it is."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, lines, play, script, write

import itersynth
from itersynth.episode import Episode, Message, Question, Turn
from itersynth.files.card import locate
from itersynth.files.errors import UserError
from itersynth.run.episodes import read_episodes, to_record

LATER = ("exact_match", "f1", "sources", "judge_reply", "reasons")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1", tmp_path / "stored"))


def as_first_released(episodes):
    def older(record):
        return {name: value for name, value in record.items() if name not in LATER}

    return [older(e) | {"turns": [older(turn) for turn in e["turns"]]} for e in episodes]


@pytest.mark.parametrize("name", ["teacher/episodes.jsonl", "rdpo/episodes/step-1.jsonl"])
def test_episodes_open_whole(name):
    assert as_first_released(
        json.loads(json.dumps([to_record(e) for e in read_episodes(Path(name))]))
    ) == lines(name)


def test_a_checkpoint_gives_back_its_weights():
    script(
        "train_sft",
        *"--model model --data teacher --steps 2 --batch-size 2 --dtype float32 --out sft".split(),
    )
    assert (
        Path("sft/final/model.safetensors").read_bytes()
        == Path("sft-weights.safetensors").read_bytes()
    )


def test_an_rl_run_carries_on():
    before = lines("rdpo/metrics.jsonl")
    flags = (
        "--model model --data questions.jsonl --corpus corpus.jsonl "
        "--eval-limit 0 --batch-size 1 --group-size 2"
    )
    script(
        "train_rdpo", *f"{flags} --max-new-tokens 4 --dtype float32 --out rdpo --steps 2".split()
    )
    after = lines("rdpo/metrics.jsonl")
    assert after[:1] == before and [row["step"] for row in after] == [1, 2]


def test_a_run_with_a_thinned_rubric_is_not_changed_in_silence():
    path = Path("rdpo/settings.json")
    path.write_text(path.read_text().replace('rubric_share": 1.0', 'rubric_share": 0.25'))
    with pytest.raises(UserError, match="--planner-rubric-share"):
        test_an_rl_run_carries_on()
    with pytest.raises(UserError, match="--planner-rubric-share"):
        script("train_rdpo", "--config", str(path), "--out", "again")

    # The upgrade step, as it is written.
    step = re.search(r"```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)
    exec(step[1], names := {})
    planned = [Turn("planner", [Message("user", str(n))], rubric=1.0) for n in range(400)]
    rewards = [names["sparse"](Episode(Question("q", "?"), correct=True), t) for t in planned]
    assert set(rewards) == {1.0, 1.5} and rewards.count(1.5) == pytest.approx(100, abs=25)
    small = dict(data="questions.jsonl", corpus="corpus.jsonl", batch_size=1, max_new_tokens=4)
    model = "rdpo/checkpoints/step-1"
    result = itersynth.run_rl(model=model, reward=names["sparse"], steps=1, eval_limit=0, **small)
    assert [row["step"] for row in result.metrics] == [1]


def test_a_rollout_resumes_and_its_cache_replays(monkeypatch):
    monkeypatch.delattr("itersynth.services.http.Services.call")  # any request would fail
    before, url = (
        lines("teacher/episodes.jsonl"),
        json.loads(Path("teacher/settings.json").read_text())["settings"]["judge"],
    )
    flags = (
        f"--model teacher --prompts brief --data questions.jsonl --search "
        f"retriever --search-url {url} --judge {url}"
    )
    for out in ("teacher", "again"):
        script("rollout", *f"{flags} --cache replay --cache-dir cache --out {out}".split())
        assert as_first_released(lines(f"{out}/episodes.jsonl")) == before
    assert (
        lines("teacher/episodes.jsonl") == before and lines("teacher/verdicts.jsonl")[0]["correct"]
    )


def test_a_file_that_the_first_release_misread_still_resumes():
    # As if the column had always been there, and been ignored.
    write(Path("questions.jsonl"), [q | {"aliases": ["Lu"]} for q in lines("questions.jsonl")])
    url = json.loads(Path("teacher/settings.json").read_text())["settings"]["judge"]
    flags = (
        f"--model teacher --prompts brief --data questions.jsonl "
        f"--search retriever --search-url {url}"
    ).split()
    with pytest.raises(UserError, match="--data has other content"):  # it is newer than the run
        script("rollout", *flags, "--out", "teacher")
    os.utime("questions.jsonl", (0, 0))
    script("rollout", *flags, "--out", "teacher")
    assert [(e["gold"][1], e["correct"]) for e in lines("teacher/episodes.jsonl")] == [
        ("Lu", True)
    ] * 2
    test_an_rl_run_carries_on()


def test_a_verdict_cached_under_the_former_prompt_replays(monkeypatch):
    # So that the judge is asked.
    monkeypatch.setattr("itersynth.llm_judge.exact_match", lambda answer, gold: False)
    url = json.loads(Path("teacher/settings.json").read_text())["settings"]["judge"]
    question = Question("1", "Who is Bako's mentor?", ("Lumi",))
    assert play(
        ["<answer>Lumi</answer>"], question, judge=url, cache="replay", cache_dir="cache"
    ).correct


def test_an_old_checkpoint_is_a_model():
    exported = locate("sft/checkpoints/step-2") / "model.safetensors"
    assert exported.read_bytes() == Path("sft-weights.safetensors").read_bytes()


def test_an_old_settings_file_works_as_config():
    script("train_rdpo", "--config", "rdpo/settings.json", "--steps", 2)
    assert [row["step"] for row in lines("rdpo/metrics.jsonl")] == [1, 2]
