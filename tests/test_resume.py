"""A run survives: it resumes exactly, refuses to be mistaken for another, and never learns from an outage."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref

import pytest
import torch
from filelock import FileLock
from helpers import ROOT, SMALL_RUN, chat_reply, launcher, lines, outcome, script, torchrun, write
from safetensors.torch import load_file

from itersynth.card import TINY
from itersynth.checkpoint import saved_steps
from itersynth.errors import UserError
from itersynth.kv_cache import KVCache
from itersynth.settings import CACHE
from itersynth.world import world_file

# Six questions, two a step: step 3 ends an epoch.
RUN = [*SMALL_RUN, "--limit", 6, "--eval-every", 3, "--save-every", 1, "--dtype", "float32"]
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU promises equal runs")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    script("train_rdpo", *RUN, "--steps", 6, "--out", out)
    return out


@on_cpu
def test_six_steps_equal_three_and_three(unbroken, tmp_path):
    script("train_rdpo", *RUN, "--steps", 3, "--out", tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "accuracy": 0}\n{"step": 5, "acc')  # logged after the checkpoint, then torn
    script("train_rdpo", *RUN, "--steps", 6, "--out", tmp_path)
    assert outcome(tmp_path) == outcome(unbroken) and saved_steps(tmp_path) == [5, 6]


@on_cpu
def test_sft_resumes_after_a_full_disk(tmp_path, monkeypatch):
    flags = ["--limit", 8, "--batch-size", 4, "--steps", 4, "--save-every", 2, "--optimizer", "muon"]
    script("train_sft", *flags, "--out", tmp_path / "a")

    def fsync(descriptor):
        if saved_steps(tmp_path / "b"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="could not save step 4.*No space"):
        patch.setattr(os, "fsync", fsync)
        script("train_sft", *flags, "--out", tmp_path / "b")
    script("train_sft", *flags, "--out", tmp_path / "b")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


@on_cpu
def test_a_run_saved_on_two_ranks_resumes_on_one_and_on_three(unbroken, tmp_path):
    torchrun(2, "train_rdpo.py", *RUN, "--steps", 3, "--out", tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "three")
    script("train_rdpo", *RUN, "--steps", 6, "--out", tmp_path / "one")
    assert "Resuming after step 3" in torchrun(3, "train_rdpo.py", *RUN, "--steps", 6, "--out", tmp_path / "three")
    expected = load_file(unbroken / "final/model.safetensors")
    for name in ("one", "three"):  # equal but for the order of additions, which Adam magnifies in a few weights
        weights = load_file(tmp_path / name / "final/model.safetensors")
        assert max((weights[key] - expected[key]).abs().mean() for key in expected) < 1e-6


def wait_for(condition, job):
    deadline = time.monotonic() + 200
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_torchrun_carries_on_after_a_rank_dies(tmp_path):
    command = [*launcher(2), "--max-restarts", 3, "train_rdpo.py", *RUN, "--steps", 8, "--out", tmp_path]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as job:
        try:
            wait_for(lambda: saved_steps(tmp_path), job)
            with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
                os.kill(int(children.read().split()[-1]), signal.SIGKILL)
            assert "Resuming after step" in job.communicate(timeout=200)[0] and job.returncode == 0
        finally:
            job.terminate()
    assert [row["step"] for row in lines(tmp_path / "metrics.jsonl")] == list(range(9))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_an_evaluation_which_then_carries_on(serve, tmp_path, stop):
    def handler(request):
        time.sleep(600 * (4 < len(server.requests) <= 5))  # the fourth episode hangs, the first time
        return chat_reply("<answer>x</answer>")

    server = serve(handler)
    flags = ["--model", server.url, "--limit", "6", "--in-flight", "1", "--out", str(tmp_path)]
    with subprocess.Popen([sys.executable, "eval.py", *flags], cwd=ROOT) as job:
        wait_for(lambda: len(server.requests) == 5, job)
        job.send_signal(stop)
        assert job.wait(timeout=30) == -stop
    with (tmp_path / "episodes.jsonl").open("ab") as file:
        file.write('{"question_id": "北'.encode()[:-1])
    script("eval", *flags)
    assert [e["question_id"] for e in lines(tmp_path / "episodes.jsonl")] == [f"test-{i}" for i in range(6)]
    assert len(server.requests) == 5 + 1 + 3


def test_failed_episodes_are_run_again(serve, tmp_path):
    server = serve(lambda request: (500, {}) if len(server.requests) == 3 else chat_reply("<answer>x</answer>"))
    flags = ["--model", server.url, "--limit", 3, "--retries", 0, "--in-flight", 1, "--out", tmp_path]
    script("eval", *flags)
    assert [(e["end"], e["correct"]) for e in lines(tmp_path / "episodes.jsonl")][1] == ("failed", None)
    script("eval", *flags)
    assert [e["end"] for e in lines(tmp_path / "episodes.jsonl")] == ["answered"] * 3 and len(server.requests) == 6


def test_questions_that_are_always_refused_do_not_hold_up_the_rest(serve, tmp_path):
    server = serve(lambda request: (400, {}) if "Barred" in str(request.json) else chat_reply("<answer>x</answer>"))
    questions = [{"question": f"{'Barred' if i < 40 else 'Fine'} {i}?", "answer": "x"} for i in range(42)]
    flags = [
        "--model",
        server.url,
        "--in-flight",
        1,
        "--corpus",
        world_file(CACHE, "corpus"),
        "--out",
        tmp_path / "out",
    ]
    flags += ["--data", write(tmp_path / "q.jsonl", questions)]
    with pytest.raises(UserError, match="run the same command"):
        script("eval", *flags)
    script("eval", *flags)
    assert [e["end"] for e in lines(tmp_path / "out/episodes.jsonl")] == ["failed"] * 40 + ["answered"] * 2


def test_a_run_that_stopped_before_its_first_step_takes_other_flags(tmp_path):
    flags = ["--limit", 2, "--batch-size", 2, "--steps", 1, "--out", tmp_path]
    with pytest.raises(UserError, match="raise --max-context"):
        script("train_sft", *flags, "--max-context", 16)
    script("train_sft", *flags)
    assert saved_steps(tmp_path) == [1]


def test_a_second_model_may_move_but_not_change(checkpoint, tmp_path):
    flags = ["--limit", 1, "--max-rounds", 1, "--out", tmp_path / "out", "--planner-model"]
    script("eval", *flags, "tiny")
    script("eval", *flags, moved := shutil.copytree(TINY, tmp_path / "moved"))
    shutil.copytree(checkpoint, moved, dirs_exist_ok=True)
    with pytest.raises(UserError, match="--planner-model has other content"):
        script("eval", *flags, moved)


def test_an_outage_stops_training_with_a_checkpoint(serve, tmp_path):
    out, down = tmp_path / "out", [True]
    scores = "".join(f"{name}: 3\n" for name in "direction constraints correction candidates support".split())
    scores += "".join(f"{name}: 3\n" for name in "anchors retention grounding status conflicts".split())

    def judge(request):
        return (503, {}) if down and (out / "episodes/step-2.jsonl").exists() else chat_reply(f"{scores}Correct: yes")

    flags = [
        *SMALL_RUN,
        "--steps",
        3,
        "--judge",
        serve(judge).url,
        "--retries",
        0,
        "--cache-dir",
        tmp_path,
        "--out",
        out,
    ]
    with pytest.raises(UserError, match="503.*resume at step 3"):
        script("train_rdpo", *flags)
    assert saved_steps(out) == [2] and lines(out / "metrics.jsonl")[-1]["step"] == 2
    down.clear()
    script("train_rdpo", *flags)
    assert lines(out / "metrics.jsonl")[-1]["end_failed"] == 0 and saved_steps(out) == [2, 3]


def test_an_evaluation_lost_to_an_outage_is_made_up(serve, tmp_path):
    out, down = tmp_path / "out", [True]
    judge = serve(
        lambda r: (503, {}) if down and (out / "episodes/step-1.jsonl").exists() else chat_reply("Correct: yes")
    )
    flags = [*SMALL_RUN, "--steps", 1, "--algorithm", "grpo", "--judge", judge.url, "--retries", 0, "--cache", "off"]
    with pytest.raises(UserError, match="503"):
        script("train_rdpo", *flags, "--out", out)
    down.clear()
    script("train_rdpo", *flags, "--out", out)
    assert [(row["step"], row["eval_questions"]) for row in lines(out / "metrics.jsonl")] == [(0, 4), (1, 4)]


def test_every_request_is_counted_where_it_was_made(serve, tmp_path):
    judge = serve(lambda request: chat_reply("Correct: yes"))
    flags = ["--steps", 1, "--algorithm", "grpo", "--judge", judge.url, "--cache", "off", "--out", tmp_path]
    script("train_rdpo", *SMALL_RUN, *flags)
    before, after = lines(tmp_path / "metrics.jsonl")
    assert before["eval_judge_requests"] + after["judge_requests"] + after["eval_judge_requests"] == len(judge.requests)


def test_a_void_episode_does_not_keep_the_sampler_alive_through_the_update(serve, tmp_path, monkeypatch):
    judge = serve(lambda request: (500, {}) if len(judge.requests) == 2 else chat_reply("Correct: yes"))
    caches, build = [], KVCache.__init__
    monkeypatch.setattr(KVCache, "__init__", lambda self, *a: caches.append(weakref.ref(self)) or build(self, *a))
    flags = ["--eval-limit", 0, "--batch-size", 8, "--algorithm", "grpo", "--judge", judge.url, "--retries", 0]
    gc.disable()
    try:
        script("train_rdpo", *SMALL_RUN, *flags, "--cache", "off", "--steps", 1, "--out", tmp_path)
        assert lines(tmp_path / "metrics.jsonl")[0]["end_failed"] > 0 and [cache() for cache in caches] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--algorithm", "grpo"], "--algorithm was rdpo, now grpo"),
        (["--limit", 5], "--data has other content"),
        (["--steps", 2], "already reached step 6"),
    ],
)
def test_another_run_is_refused_with_the_difference(unbroken, flags, cause):
    before = outcome(unbroken)
    with pytest.raises(UserError, match=cause):
        script("train_rdpo", *RUN, "--steps", 6, *flags, "--out", unbroken)
    assert outcome(unbroken) == before


def test_edited_data_is_refused_and_moved_data_is_not(tmp_path):
    questions = lines(world_file(CACHE, "test"))[:2]
    flags = ["--model", "teacher", "--corpus", world_file(CACHE, "corpus"), "--out", tmp_path / "out"]
    script("eval", *flags, "--data", write(tmp_path / "a.jsonl", questions))
    script("eval", *flags, "--data", write(tmp_path / "b.jsonl", questions))
    with pytest.raises(UserError, match="--data has other content"):
        script("eval", *flags, "--data", write(tmp_path / "b.jsonl", [questions[0], questions[1] | {"answer": "x"}]))


def test_a_folder_is_neither_shared_nor_overwritten(tmp_path):
    flags = ["--model", "teacher", "--limit", 1, "--out", tmp_path]
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="another job"):
        script("eval", *flags)
    (tmp_path / "episodes.jsonl").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        script("eval", *flags)
    assert (tmp_path / "episodes.jsonl").read_text() == "mine"


def test_a_corrupt_checkpoint_is_named(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    next(out.glob("checkpoints/step-6/*.distcp")).write_bytes(b"")
    with pytest.raises(UserError, match="step-6 is corrupt"):
        script("train_rdpo", *RUN, "--steps", 7, "--out", out)
