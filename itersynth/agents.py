"""The three agents, each as straight-line code for one episode.

Many episodes run at once as coroutines. Batching their turns is the sampler's business, not theirs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from itersynth.episode import Episode, Message, Turn
from itersynth.errors import ContextFull
from itersynth.parsing import parse_step, parse_summary, render_action, repair
from itersynth.policy import Policy
from itersynth.prompts import Prompts
from itersynth.settings import Settings
from itersynth.storage import seed_from
from itersynth.tools import Tools


async def itersynth(player: "Player") -> None:
    q, prompts = player.episode.question.text, player.prompts
    summary = ""  # M_0
    for forced in player.rounds():
        # Planner:  d^P_t = [Think, a_t] ~ π_θ(· | s_t, ρ_P),  s_t = (q, M_t)
        plan = await player.decide("planner", prompts.planner(q, summary, forced))
        if player.end_if_over(plan, forced):
            return
        # Environment:  TR_t = tool(a_t)
        results = await player.act(plan)
        # Synthesizer:  d^S_t = [Think, M_{t+1}] ~ π_θ(· | s_t, d^P_t, TR_t, ρ_S)
        prompt = player.fit("synthesizer", partial(prompts.synthesizer, q, summary, plan.response), results)
        synthesis = await player.summarise(prompt)
        # Transition:  s_{t+1} = (q, M_{t+1}).  After a malformed summary, the old one stays.
        summary = synthesis.summary or summary


async def iterresearch(player: "Player") -> None:
    q, prompts = player.episode.question.text, player.prompts
    report = action = results = ""
    for forced in player.rounds():
        # Researcher:  [Think, M_{t+1}, a_t] ~ π_θ(· | s_t),  s_t = (q, M_t, a_{t−1}, TR_{t−1})
        prompt = player.fit("researcher", partial(prompts.researcher, q, report, action, forced), results)
        turn = await player.decide("researcher", prompt)
        if player.end_if_over(turn, forced):
            return
        # Workspace reconstruction:  s_{t+1} = (q, M_{t+1}, a_t, TR_t)
        assert turn.action
        report, action, results = turn.summary or report, render_action(turn.action), await player.act(turn)


async def react(player: "Player") -> None:
    q, prompts = player.episode.question.text, player.prompts
    history: list[Message] = []
    results = ""
    for forced in player.rounds():
        # ReAct:  [Think, a_t] ~ π_θ(· | q, a_0, TR_0, …, a_{t−1}, TR_{t−1})
        turn = await player.decide("actor", player.fit("actor", partial(prompts.actor, q, history, forced), results))
        if player.end_if_over(turn, forced):
            return
        history, results = [*turn.messages, Message("assistant", turn.response)], await player.act(turn)


AGENTS = {"itersynth": itersynth, "iterresearch": iterresearch, "react": react}


@dataclass
class Player:
    """Plays one episode: these are the moves that all three agents are made of."""

    episode: Episode
    policies: Mapping[str, Policy]  # by role
    tools: Tools
    prompts: Prompts
    settings: Settings
    seed: int
    on_turn: Callable[[Turn], None]  # called as soon as a turn is complete

    def rounds(self) -> list[bool]:
        """For each round, whether it is the extra one at the limit, in which the model is told to answer."""
        return [False] * self.settings.max_rounds + [True]

    def window(self, role: str) -> int:
        return min(self.settings.max_context, self.policies[role].window)

    def prompt_budget(self, role: str) -> int:
        return self.window(role) - min(self.settings.reply_limit(role), self.window(role) // 4)

    def fit(self, role: str, build: Callable[[str], list[Message]], results: str) -> list[Message]:
        """The prompt, with the results trimmed until a reply has room. Nothing else is ever cut."""
        count, budget = self.policies[role].count, self.prompt_budget(role)
        keep = min(len(results), 8 * budget)  # characters; no need to tokenize a megabyte to see that it is too long
        while True:
            prompt = build(results if keep == len(results) else results[:keep] + " […]")
            if keep == 0 or (length := count(prompt)) <= budget:
                return prompt
            frame = count(build(""))
            keep = max(0, int(0.98 * keep * (budget - frame) / max(1, length - frame)))

    async def _sample(self, role: str, prompt: list[Message], attempt: int = 0) -> tuple[Turn, str]:
        """A new turn, and the text to parse. A reply that was cut off gives "", which parses as malformed."""
        length = self.policies[role].count(prompt)
        if length > self.prompt_budget(role):
            raise ContextFull
        limit = min(self.settings.reply_limit(role), self.window(role) - length)
        turn = Turn(role, prompt, retries=attempt)
        whole = await self.policies[role].respond(turn, limit, seed_from(self.seed, len(self.episode.turns), attempt))
        return turn, turn.response if whole else ""

    async def decide(self, role: str, prompt: list[Message]) -> Turn:
        """A turn that should end in an action. Evaluation draws a malformed one again; training never does."""
        tools, with_report = self.tools.signatures, role == "researcher"
        for attempt in range(1 + self.settings.resample_malformed):
            turn, text = await self._sample(role, prompt, attempt)
            turn.summary, turn.action = parse_step(text, tools, with_report)
            if not turn.action and self.settings.repair and (mended := repair(text, tools)):
                turn.response, turn.repaired, turn.response_ids, turn.logprobs = mended, True, [], []
                turn.summary, turn.action = parse_step(mended, tools, with_report)
            if turn.action:
                break
        lacks_report = with_report and turn.summary is None
        turn.malformed = turn.action is None or (lacks_report and turn.action.name != "answer")
        self.episode.turns.append(turn)
        return turn

    def end_if_over(self, turn: Turn, forced: bool) -> bool:
        """Whether the episode is over after this turn; if so, record how."""
        if turn.action is None:
            self.episode.end = "malformed"
        elif turn.action.name == "answer" or forced:
            self.episode.end = "forced" if forced else "answered"
            self.episode.answer = turn.action.arguments["text"] if turn.action.name == "answer" else None
        else:
            return False
        self.on_turn(turn)
        return True

    async def act(self, turn: Turn) -> str:
        assert turn.action
        turn.observation = await self.tools.call(turn.action)
        self.on_turn(turn)
        return turn.observation

    async def summarise(self, prompt: list[Message]) -> Turn:
        turn, text = await self._sample("synthesizer", prompt)
        turn.summary = parse_summary(text)
        turn.malformed = turn.summary is None
        self.episode.turns.append(turn)
        self.on_turn(turn)
        return turn
