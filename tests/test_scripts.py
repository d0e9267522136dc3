"""The four scripts, as users run them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL_RUN, lines, script, torchrun, world, write
from transformers import AutoModelForCausalLM

from itersynth.advantages import ALGORITHMS, pooled_advantages
from itersynth.chat import Chat
from itersynth.episode import Episode, Message, Question, Turn
from itersynth.files.card import TINY
from itersynth.files.errors import UserError
from itersynth.files.storage import read_json
from itersynth.run.episodes import to_record
from itersynth.settings import CACHE, Settings, resolve
from itersynth.world import world_file
from train_rdpo import RDPOFlags


def test_the_default_job_learns(tmp_path):
    script("train_rdpo", "--steps", 25, "--eval-limit", 300, "--eval-every", 0, "--out", tmp_path)
    first, *_, last = lines(tmp_path / "metrics.jsonl")
    assert (first["step"], first["eval_questions"], last["step"]) == (0, 300, 25)
    assert last["eval_accuracy"] > first["eval_accuracy"] + 0.05
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "final").config.model_type == "qwen3"


def test_every_algorithm_trains_on_two_ranks_with_complete_pools(tmp_path):
    torchrun(2, "tests/algorithms_worker.py", tmp_path)
    for out in tmp_path.iterdir():
        rows = lines(out / "metrics.jsonl")
        assert (
            rows[-1]["updates"] >= 1
            and rows[-1]["gradient_norm"] > 0
            and rows[-1]["sampler_gap"] < 1e-4
        ), out.name
        assert (out / "final/model.safetensors").read_bytes() != (
            TINY / "model.safetensors"
        ).read_bytes()
    assert len(list(tmp_path.iterdir())) == 6

    # Three questions on two ranks: the middle one's group is split between them.
    episodes = lines(tmp_path / "rdpo/episodes/step-1.jsonl")
    turns = [(e, turn) for e in episodes for turn in e["turns"]]
    assert all(turn["reward"] == e["correct"] + 0.5 * turn["rubric"] for e, turn in turns)
    expected = pooled_advantages(
        [t["reward"] for _, t in turns], [(e["question_id"], t["role"]) for e, t in turns]
    )
    assert [turn["advantage"] for _, turn in turns] == expected


def test_a_groups_episodes_differ_across_ranks_and_do_not_depend_on_them(checkpoint, tmp_path):
    flags = [
        "--model",
        checkpoint,
        "--prompts",
        "brief",
        "--limit",
        1,
        "--group-size",
        4,
        "--max-new-tokens",
        8,
    ]
    torchrun(2, "rollout.py", *flags, "--keep-tokens", "--out", tmp_path / "two")
    script("rollout", *flags, "--keep-tokens", "--dtype", "float32", "--out", tmp_path / "one")
    one, two = (
        [e["turns"][0]["response_ids"] for e in lines(tmp_path / n / "episodes.jsonl")]
        for n in ("one", "two")
    )
    assert one == two and len(set(map(tuple, two))) == 4


def test_stored_tokens_are_what_transformers_would_score(tmp_path):
    script("rollout", "--limit", 2, "--keep-tokens", "--dtype", "float32", "--out", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(TINY)
    for turn in lines(tmp_path / "episodes.jsonl")[0]["turns"]:
        logits = model(torch.tensor([turn["prompt_ids"] + turn["response_ids"]])).logits[
            0, len(turn["prompt_ids"]) - 1 :
        ]
        expected = (logits / 0.6).log_softmax(-1)[
            range(len(turn["response_ids"])), turn["response_ids"]
        ]
        assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
        assert turn["response_ids"][-1] == Chat(TINY).end


def test_sft_learns_and_the_checkpoint_remembers_how(checkpoint, tmp_path, capsys):
    script(
        "rollout",
        "--model",
        "teacher",
        "--agent",
        "react",
        "--prompts",
        "brief",
        "--limit",
        4,
        "--out",
        tmp_path / "t",
    )
    flags = [
        "--model",
        checkpoint,
        "--data",
        tmp_path / "t",
        "--batch-size",
        4,
        "--steps",
        12,
        "--lr",
        0.01,
    ]
    script("train_sft", *flags, "--max-context", 200, "--out", tmp_path / "sft")
    rows = lines(tmp_path / "sft/metrics.jsonl")
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"] and rows[0]["overlong_turns"] > 0
    assert "longer than 200 tokens" in capsys.readouterr().out
    settings = resolve(RDPOFlags, {"model": str(tmp_path / "sft/final")}, "train_rdpo")
    assert (settings.agent, settings.prompts, settings.thinking) == ("react", "brief", False)
    # Not the tiny model's.
    assert (settings.lr, settings.decay_steps, settings.max_context) == (1e-6, 0, 32768)


def test_sft_with_no_data_asks_the_teacher(tmp_path):
    script("train_sft", "--limit", 8, "--steps", 2, "--out", tmp_path)
    # Its prompts are those that the tiny model knows.
    assert lines(tmp_path / "metrics.jsonl")[0]["loss"] < 0.2


def test_several_agents_give_one_table(tmp_path):
    script(
        "eval",
        "--agent",
        "itersynth",
        "iterresearch",
        "react",
        "--limit",
        20,
        "--group-size",
        2,
        "--out",
        tmp_path,
    )
    for agent in ("itersynth", "iterresearch", "react"):
        summary, episodes = (
            read_json(tmp_path / f"world-{agent}/summary.json"),
            lines(tmp_path / f"world-{agent}/episodes.jsonl"),
        )
        assert (
            summary["accuracy"] == pytest.approx(sum(e["correct"] for e in episodes) / 40)
            and summary["questions"] == 20
        )
        assert summary["pass_at"]["2"] >= summary["accuracy"] > 0
        assert (
            f"| {agent} | 20 | {summary['accuracy']:.1%}"
            in (tmp_path / "comparison.md").read_text()
        )


def test_choosing_questions_by_success_rate(tmp_path):
    script("rollout", "--limit", 30, "--group-size", 5, "--temperature", 1, "--out", tmp_path)
    episodes = lines(tmp_path / "episodes.jsonl")
    expected = [
        episodes[i]["question_id"]
        for i in range(0, 150, 5)
        if 1 <= sum(e["correct"] for e in episodes[i : i + 5]) <= 3
    ]
    assert [question["id"] for question in lines(tmp_path / "selected.jsonl")] == expected != []


def test_one_question_is_shown_live(tmp_path, capsys):
    script(
        "rollout", "--question", lines(world_file(CACHE, "test"))[0]["question"], "--out", tmp_path
    )
    assert re.search(
        r"\[planner\] <tool_call>.*\n- .*\[synthesizer\] <summary>",
        capsys.readouterr().out,
        re.DOTALL,
    )


@pytest.mark.parametrize("own_rules", [False, True])
def test_git_ignores_our_output_and_nothing_else(tmp_path, own_rules):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "notes.txt").touch()
    if own_rules:
        (tmp_path / ".gitignore").write_text("*.tmp")
        (tmp_path / "mine.tmp").touch()
    script("train_rdpo", *SMALL_RUN, "--steps", 1, "--out", tmp_path)
    script("eval", "--model", "teacher", "--limit", 1, "--out", tmp_path / "results")
    status = subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)
    assert status == b"?? .gitignore\n" * own_rules + b"?? notes.txt\n"


def test_a_run_says_what_it_learns_from_and_when_that_is_nothing(tmp_path, capsys):
    data = write(
        tmp_path / "q.jsonl", [{"question": f"Wer hat {i}?", "answer": "Odile"} for i in range(4)]
    )
    flags = [*SMALL_RUN, *world(), "--data", data, "--max-new-tokens", 1, "--steps", 4]
    script("train_rdpo", *flags, "--out", tmp_path / "out")
    said = capsys.readouterr().out
    assert "3 questions have only a gold answer" in said and "no episode was right" in said
    assert re.findall(r"nothing was learned in (\d+) steps", said) == ["2", "4"]


def test_sft_says_that_it_teaches_no_thinking_and_a_resume_reads_only_its_batches(
    tmp_path, capsys, monkeypatch
):
    script(
        "rollout",
        "--model",
        "teacher",
        "--prompts",
        "brief",
        "--limit",
        4,
        "--out",
        tmp_path / "teacher",
    )
    flags = ["--data", tmp_path / "teacher", "--batch-size", 2, "--out", tmp_path / "sft"]
    script("train_sft", *flags, "--steps", 1)
    assert "learns to reply without it" in capsys.readouterr().out
    monkeypatch.delattr("itersynth.run.sft_data.scan_episodes")
    script("train_sft", *flags, "--steps", 2)
    assert len(lines(tmp_path / "sft/metrics.jsonl")) == 2


def test_sft_trains_on_the_filtered_text(tmp_path):
    def loss(thought):
        reply = f"<think>\nSo it is Ada.{thought}\n</think>\n\n<answer>A</answer>"
        episode = Episode(
            Question("q", "?"),
            turns=[Turn("planner", [Message("user", "Ada?")], reply)],
            correct=True,
        )
        data, out = write(tmp_path / "e.jsonl", [to_record(episode)]), tmp_path / str(len(thought))
        script("train_sft", "--data", data, "--steps", 1, "--batch-size", 1, "--out", out)
        (row,) = lines(out / "metrics.jsonl")
        return row["loss"], row["unsupported_sentences"]

    assert loss(" She met Lord King.") == (loss("")[0], 1)


def test_tensorboard_gets_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    script("train_rdpo", *SMALL_RUN, "--steps", 1, "--out", tmp_path)
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("rounds")
    assert (event.step, event.value) == (1, lines(tmp_path / "metrics.jsonl")[1]["rounds"])


def test_held_out_questions_are_never_trained_on(tmp_path):
    data = write(tmp_path / "q.jsonl", lines(world_file(CACHE, "train"))[:3] * 2)
    held_out = write(tmp_path / "h.jsonl", lines(data)[:2])
    flags = ["--data", data, "--eval-data", held_out, "--corpus", world_file(CACHE, "corpus")]
    script("train_rdpo", *SMALL_RUN, *flags, "--steps", 1, "--out", tmp_path / "out")
    assert {e["question"] for e in lines(tmp_path / "out/episodes/step-1.jsonl")} == {
        lines(data)[2]["question"]
    }


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train_rdpo.py --algorithm ppo", "--algorithm: invalid choice: 'ppo'"),
        ("train_rdpo.py --steps 0", "--steps is 0"),
        ("train_rdpo.py --lr nan", "--lr is nan"),
        ("train_rdpo.py --nonsense", "--nonsense"),
        ("train_rdpo.py --model ./nowhere", "./nowhere: no such checkpoint folder"),
        ("train_sft.py --data missing.jsonl", "missing.jsonl: No such file"),
        ("eval.py --data missing.csv --corpus c.csv", "missing.csv: no such file"),
        ("rollout.py --question Who? --corpus missing.csv", "missing.csv: No such file"),
        ("rollout.py --data q.jsonl", "needs something to search"),
        ("rollout.py --search serper", "this --search needs --data"),
        ("eval.py --model run", "its model is run/final"),
        ("eval.py --model broken", "model.safetensors is missing or corrupt"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, command, cause):
    shutil.copytree(TINY, tmp_path / "broken")
    (tmp_path / "broken/model.safetensors").write_bytes(b"not weights")
    (tmp_path / "run/final").mkdir(parents=True)
    write(tmp_path / "q.jsonl", [{"question": "Who?"}])
    name, *flags = command.split()
    done = subprocess.run(
        [sys.executable, ROOT / name, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and cause in done.stderr
    assert not Path(tmp_path, "runs").exists()


SERVER = "--model http://127.0.0.1:1/v1"  # refused before any request


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval --corpus c.jsonl", "--corpus c.jsonl needs --data"),
        ("eval --search retriever --search-url http://127.0.0.1:1", "this --search needs --data"),
        ("train_rdpo --eval-data q.jsonl", "--eval-data needs --data"),
        (f"eval {SERVER}", "needs --data"),
        (f"rollout {SERVER} --question Who?", "needs something to search"),
        ("train_sft --model other", "needs --data"),
        ("eval --judge-api-model big", "--judge must be its URL"),
        ("eval --api-model big", "--model must be its URL"),
        ("eval --extractor-api-model big", "--extractor-model must be"),
        ("eval --rubrics mine", "give --judge too"),
    ],
)
def test_a_flag_is_never_ignored_and_the_world_never_fills_a_gap(
    tmp_path, monkeypatch, command, cause
):
    monkeypatch.chdir(tmp_path)
    write(shutil.copytree(TINY, tmp_path / "other") / "tokenizer.json", [{"of": "a real model"}])
    with pytest.raises(UserError, match=cause):
        script(*command.split())


def test_the_tiny_models_limits_do_not_bind_a_model_in_another_role(checkpoint):
    def limits(**given):
        settings = resolve(Settings, given, "eval")
        return settings.max_new_tokens, settings.max_context

    assert limits() == limits(planner_model="tiny") == (96, 1024)
    assert limits(planner_model=str(checkpoint)) == (0, 32768)
    assert limits(planner_model=str(checkpoint), max_new_tokens=50) == (50, 32768)


def test_sft_on_two_agents_remembers_the_one_that_is_named(tmp_path):
    for agent in ("itersynth", "react"):
        script(
            "rollout",
            "--model",
            "teacher",
            "--agent",
            agent,
            "--limit",
            1,
            "--out",
            tmp_path / agent,
        )
    flags = [
        "--data",
        tmp_path / "itersynth",
        tmp_path / "react",
        "--steps",
        1,
        "--batch-size",
        2,
        "--max-context",
        2048,
    ]
    with pytest.raises(
        UserError,
        match="--agent iterresearch does not fit the episodes, which have itersynth, react",
    ):
        script("train_sft", *flags, "--agent", "iterresearch", "--out", tmp_path / "out")
    script("train_sft", *flags, "--agent", "react", "--out", tmp_path / "out")
    assert resolve(Settings, {"model": str(tmp_path / "out/final")}, "eval").agent == "react"


def test_a_reward_that_reads_a_rubric_nobody_scored_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "rdpo", ALGORITHMS["rdpo"]._replace(rubric=False))
    with pytest.raises(UserError, match="set rubric=True"):
        script("train_rdpo", "--steps", 1, "--batch-size", 2, "--eval-limit", 0, "--out", tmp_path)


def test_help_needs_no_torch():
    check = "import sys, eval, rollout, train_sft, train_rdpo; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT) == b"False\n"
    assert b"--group-size" in subprocess.check_output(
        [sys.executable, "train_rdpo.py", "--help"], cwd=ROOT
    )


def test_a_server_cannot_be_trained():
    with pytest.raises(UserError, match="can't be trained"):
        script("train_rdpo", "--model", "http://127.0.0.1:1/v1")
