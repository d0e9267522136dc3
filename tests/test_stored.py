"""What users stored still opens. format-1/ was written by release 0.1.0, and is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, lines, script

from itersynth.episode import read_episodes


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1", tmp_path / "stored"))


@pytest.mark.parametrize("name", ["teacher/episodes.jsonl", "rdpo/episodes/step-1.jsonl"])
def test_episodes_open_whole(name):
    assert json.loads(json.dumps([e.to_record() for e in read_episodes(Path(name))])) == lines(name)


def test_a_checkpoint_gives_back_its_weights():
    script("train_sft", *"--model model --data teacher --steps 2 --batch-size 2 --dtype float32 --out sft".split())
    assert Path("sft/final/model.safetensors").read_bytes() == Path("sft-weights.safetensors").read_bytes()


def test_an_rl_run_carries_on():
    before = lines("rdpo/metrics.jsonl")
    flags = "--model model --data questions.jsonl --corpus corpus.jsonl --eval-limit 0 --batch-size 1 --group-size 2"
    script("train_rdpo", *f"{flags} --max-new-tokens 4 --dtype float32 --out rdpo --steps 2".split())
    after = lines("rdpo/metrics.jsonl")
    assert after[:1] == before and [row["step"] for row in after] == [1, 2]


def test_a_rollout_resumes_and_its_cache_replays(monkeypatch):
    monkeypatch.delattr("itersynth.services.Services.call")  # any request would fail
    before, url = (
        lines("teacher/episodes.jsonl"),
        json.loads(Path("teacher/settings.json").read_text())["settings"]["judge"],
    )
    flags = (
        f"--model teacher --prompts brief --data questions.jsonl --search retriever --search-url {url} --judge {url}"
    )
    for out in ("teacher", "again"):
        script("rollout", *f"{flags} --cache replay --cache-dir cache --out {out}".split())
        assert lines(f"{out}/episodes.jsonl") == before
