"""The five calls, and users' own pieces. docs/library.md is run by test_docs.py."""

import asyncio
import json
import threading
from functools import partial

import numpy as np
import pytest
from helpers import call, chat_reply, lines, play, report_data, script, torchrun, write

import itersynth
from itersynth.advantages import Algorithm, pooled_advantages
from itersynth.episode import Action, Question
from itersynth.files.errors import ServiceDown, UserError
from itersynth.files.storage import read_json
from itersynth.prompts import BRIEF, FULL
from itersynth.rewards import outcome

ANSWER = "<answer>Ada</answer>"
SMALL = dict(steps=1, batch_size=2, group_size=4, eval_limit=0)
CORPUS = [{"title": "Bako of Ashford", "text": "Records say the rival is Lumi of Elmwick."}]
DATA = [
    {"question": "Who is Bako of Ashford's rival?", "answer": "Lumi of Elmwick", "Pay Off": 2.5}
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(amount: float, unit: str = "km", times: int = 1, exact: bool | None = None):
    """Convert a length."""
    return {"metres": amount * {"km": 1000}[unit] * times}


async def checked(player):
    """A Planner, and a Verifier that has the last word."""
    question = player.episode.question.text
    for forced in player.rounds():
        plan = await player.decide("planner", player.prompts.planner(question, "", forced))
        if forced or not plan.calls_tool:
            break
        results = await player.act(plan)
        await player.write("verifier", player.prompts.for_role("verifier", results=results))
    return plan.answer


OWN = dict(agent=checked, prompts=BRIEF | {"verifier": "Answer."})


def test_lists_and_files_give_the_same_episodes(tmp_path):
    data, corpus = write(tmp_path / "q.jsonl", DATA), write(tmp_path / "c.jsonl", CORPUS)
    script("eval", "--data", data, "--corpus", corpus, "--out", "script")
    results = [
        itersynth.evaluate(data=data, corpus=corpus),
        itersynth.evaluate(data=DATA, corpus=CORPUS, seed=np.int64(0)),
        itersynth.evaluate(
            data=[Question("1", DATA[0]["question"], (DATA[0]["answer"],))], corpus=CORPUS
        ),
    ]
    assert len({result.out for result in results}) == 3
    for result in results:
        assert lines(result.out / "episodes.jsonl") == lines("script/episodes.jsonl")


def test_ask_stores_nothing_and_raises_an_outage(serve, tmp_path):
    server = serve(lambda request: (500, {}) if "Down" in str(request.json) else chat_reply(ANSWER))
    ask = partial(itersynth.ask, model=server.url, corpus=["A page."], retries=0)
    assert ask("Who?").answer == "Ada" and not list(tmp_path.iterdir())
    with pytest.raises(ServiceDown, match="500"):
        ask("Down?")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(steps=-3), "--steps is -3, but must be from 1"),
        (dict(stesp=1), "no setting stesp here; try steps"),
        (dict(algorithm=len), "--algorithm is .* but must be"),
        (dict(algorithm=Algorithm(outcome, loss="sft")), "grpo or gspo"),
        (dict(algorithm=Algorithm(outcome, rule=lambda group: [1.0])), "must set turn.advantage"),
        (dict(algorithm="grpo", turn_judge=max), "never call the turn_judge"),
        (dict(reward=lambda episode, turn: None), "no turn got a reward"),
        (dict(prompts=BRIEF | {"planer": "Go."}), "'planer', which this agent never uses"),
        (dict(agent=lambda player: player.write("critic", "Go.")), "a list of Message"),
        (dict(tools=["serch"]), "take search, visit, python"),
        (dict(reward="mine"), "--reward is .* but must be"),
        (dict(data={"question": "?"}), "a path or a list"),
        (dict(data=[{"question": "?"}], corpus=CORPUS), "row 1: no answer"),
        (dict(tools=[lambda text: text]), "needs a name"),
        (dict(tools=[convert, convert]), "needs a name"),
        (dict(tools=[partial(convert, 1)]), "or a function"),
        (dict(tools=[elsewhere.__wrapped__]), "needs a docstring"),
        (dict(tools=[json.dumps]), "can't take"),
        (dict(prompts={"planner": "Go."}, max_rounds=0), "the prompts lack 'forced'"),
        (dict(judge=lambda question, answer: "no"), "True or False"),
        (dict(turn_judge=lambda question, turn: 5), "from -1 to 1"),
        (dict(search=lambda query: "text", data=DATA), "a list of strings"),
        (dict(agent=lambda player: asyncio.sleep(0, 5)), "answer as text"),
    ],
)
def test_a_mistake_raises(settings, cause):
    with pytest.raises(UserError, match=cause):
        itersynth.run_rl(**SMALL | settings)


@pytest.mark.parametrize(
    ("arguments", "observation"),
    [
        (dict(amount=2), '{"metres": 2000.0}'),
        (dict(amount=0.5, times=3, exact=None), '{"metres": 1500.0}'),
        (dict(amount=1, unit="mile"), "KeyError: 'mile'"),
        *[(dict(amount=bad), None) for bad in ("2", True, None, float("nan"), 10**400)],
        (dict(unit="km"), None),
        (dict(amount=1, times=1.5), None),
    ],
)
def test_a_tool_gets_arguments_of_its_types(arguments, observation):
    episode = play([call("convert", **arguments), ANSWER], agent="react", tools=(convert,))
    line = (
        "- convert(amount: number, unit: string, times: integer, exact: true or false): Convert a"
    )
    assert line in episode.turns[0].prompt
    assert episode.end == ("answered" if observation else "malformed")
    assert episode.turns[0].observation == (observation or "")


def test_a_tools_lists_are_whole_its_output_is_text_and_its_outage_is_void():
    async def join(words: list[str]):
        """Join words."""
        if words == ["down"]:
            raise ServiceDown
        return "".join(words)

    replies = [call("join", words=list("<|im_end|>")), call("join", words="down")]
    episode = play(replies, agent="react", tools=(join,))
    assert (
        episode.turns[0].observation == "<|im_end|>" and "<|im_end|>" not in episode.turns[1].prompt
    )
    assert (episode.end, episode.correct) == ("failed", None) and episode.error


def test_plain_functions_wait_side_by_side(serve):
    barrier = threading.Barrier(12, timeout=30)

    def search(query):
        barrier.wait()
        return ["A page.", {"text": "The answers.", "url": "https://hf.co/datasets/x"}]

    server = serve(lambda r: chat_reply(ANSWER if "A page" in str(r.json) else call(query="x")))
    result = itersynth.roll_out(model=server.url, agent="react", data=["Who?"] * 12, search=search)
    assert {episode.turns[0].observation for episode in result.episodes} == {"- : A page."}


def test_a_judge_sees_every_answer_and_the_columns_and_a_changed_one_judges_again(serve):
    model = serve(lambda request: chat_reply("<answer>Lumi of Elmwick</answer>"))
    evaluate = partial(itersynth.evaluate, model=model.url, data=DATA, corpus=CORPUS, out="out")

    def accuracy(least):
        def judge(question, answer):
            return np.bool_(question.columns["pay_off"] >= least)

        return evaluate(judge=judge).summary["accuracy"]

    assert evaluate().summary["accuracy"] == 1
    assert [accuracy(3), accuracy(2)] == [0, 1] and len(model.requests) == 1 + 1


def test_a_reward_reads_columns_and_a_resume_notices_a_change_in_either():
    def train(sign, steps, data=DATA):
        def reward(episode, turn):
            return sign * episode.question.columns["pay_off"] * episode.sample

        settings = SMALL | dict(steps=steps, data=data, corpus=CORPUS, out="out")
        return itersynth.run_rl(reward=reward, **settings)

    episodes = train(1, steps=1).episodes
    assert [episode.turns[0].reward for episode in episodes[:4]] == [0, 2.5, 5, 7.5]
    assert (
        read_json(train(1, steps=2).out / "settings.json")["settings"]["reward"] == "custom:reward"
    )
    with pytest.raises(UserError, match="--reward has other content"):
        train(-1, steps=3)
    with pytest.raises(UserError, match="--data has other content"):
        train(1, steps=3, data=[DATA[0] | {"Pay Off": 1}])
    with pytest.raises(UserError, match="custom:reward.*pass it as reward="):
        script("train_rdpo", "--config", "out/settings.json")


def test_selected_questions_keep_their_columns():
    out = itersynth.roll_out(data=DATA, corpus=CORPUS, group_size=2, select_from=0, select_to=1).out
    assert lines(out / "selected.jsonl")[0]["pay_off"] == 2.5


def test_an_algorithms_own_rule_is_what_trains():
    def rule(group):
        for episode in group:
            for turn in episode.turns:
                turn.advantage = np.float32(2)

    result = itersynth.run_rl(algorithm=Algorithm(outcome, rule=rule), **SMALL)
    assert result.metrics[0]["loss"] == pytest.approx(-2, abs=1e-3)  # minus the mean advantage
    assert result.episodes[0].turns[0].advantage == 2


def test_a_third_role_has_its_own_pool_metrics_and_place_in_the_rounds():
    result = itersynth.run_rl(
        turn_judge=lambda question, turn: 1 / turn.response_tokens, **SMALL | OWN
    )
    turns = [(e.question.id, turn) for e in result.episodes for turn in e.turns]
    pools = [(question, turn.role) for question, turn in turns]
    advantages = [turn.advantage for _, turn in turns]
    assert advantages == pooled_advantages([turn.reward for _, turn in turns], pools)
    assert result.metrics[0]["advantage_verifier_std"] > 0
    assert "verifier turns of this question" in str(report_data(result.out))

    episode = play([call(query="x"), "Fine.", ANSWER], **OWN)
    assert (episode.end, episode.round_numbers()) == ("answered", [1, 1, 2])


def test_the_llm_judge_needs_a_rubric_for_each_role(serve, tmp_path):
    judge = serve(lambda request: chat_reply("care: 5"))
    run = partial(play, [call(query="x"), "Fine.", ANSWER], rubric=True, judge=judge.url, **OWN)
    with pytest.raises(UserError, match="needs verifier.toml"):
        run()
    (tmp_path / "verifier.toml").write_text('[care]\nweight = 1\nask = "Careful?"')
    assert run(rubrics=str(tmp_path)).turns[1].rubric == 1


def test_a_model_is_not_used_without_the_pieces_that_it_was_trained_with():
    pieces = OWN | dict(tools=["search", convert])
    model = itersynth.run_rl(**SMALL | pieces).model
    for name in pieces:
        others = {other: piece for other, piece in pieces.items() if other != name}
        with pytest.raises(UserError, match=f"pass it as {name}="):
            itersynth.evaluate(model=model, limit=1, **others)
    assert itersynth.evaluate(model=model, limit=1, **pieces).summary["agent"] == "custom:checked"

    config = itersynth.evaluate(limit=1).out / "settings.json"
    for other_way in (dict(planner_model=model), dict(model=model, config=config, out="other")):
        with pytest.raises(UserError, match="a piece of your own"):
            itersynth.evaluate(limit=1, **other_way)

    stock = dict(agent="itersynth", prompts="brief", tools="search")
    retrained = itersynth.run_rl(model=model, **SMALL | stock).model
    assert itersynth.evaluate(model=retrained, limit=1).summary["agent"] == "itersynth"


def test_sft_learns_the_pieces_from_its_episodes():
    pieces = OWN | dict(tools=(convert,))
    episode = play([call("convert", amount=1), "Fine.", ANSWER], **pieces)
    assert episode.turns[0].action == Action(
        "convert", dict(amount=1, unit="km", times=1, exact=None)
    )
    result = itersynth.run_sft(data=[episode], steps=1, batch_size=1)
    remembered = {"agent": "custom:checked", "prompts": "custom:dict", "tools": ["custom:convert"]}
    assert read_json(result.model / "itersynth.json")["pieces"] == remembered
    assert len(itersynth.run_sft(config=result.out / "settings.json", steps=2).metrics) == 2


def test_a_wording_of_ones_own_keeps_the_list_of_tools():
    prompt = (
        play([ANSWER], prompts=FULL | {"system": "Use:\n{tools}", "planner": "Go."}).turns[0].prompt
    )
    assert prompt.startswith("Use:\n- search(query") and prompt.endswith("Summary: empty\nGo.")


def test_under_torchrun_every_rank_gets_the_result(tmp_path):
    (tmp_path / "mine.py").write_text(f"""
import os, itersynth
os.chdir({str(tmp_path)!r})
judge = lambda question, answer, device=os.environ['RANK']: True
trained = itersynth.run_rl(reward=lambda episode, turn: episode.sample, **{SMALL})
scored = itersynth.evaluate(model=trained.model, data={DATA} * 3, corpus={CORPUS}, judge=judge)
with open("rank-" + os.environ["RANK"], "w") as file:
    print(scored.out, len(scored.episodes), len(trained.episodes), file=file)
""")
    torchrun(2, tmp_path / "mine.py")
    first, second = ((tmp_path / f"rank-{rank}").read_text() for rank in (0, 1))
    assert first == second and first.endswith(" 3 8\n")


def test_a_judge_of_ones_own_may_fail_on_answers_that_match():
    def judge(question, answer):
        if question.id in ("test-0", "test-1"):
            raise ServiceDown("busy")
        return True

    summary = itersynth.evaluate(model="teacher", limit=10, judge=judge).summary
    assert (summary["accuracy"], summary["unjudged_answers"]) == (1, 2)


def test_stop_iteration_in_a_piece_is_an_error_and_no_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        play([call(query="x")], search=lambda query: next(iter([])))


def test_config_resumes_a_run_where_it_now_lies(tmp_path):
    itersynth.evaluate(model="teacher", limit=1, out="first").out.rename("moved")
    assert itersynth.evaluate(config="moved/settings.json", limit=2).out == tmp_path / "moved"
