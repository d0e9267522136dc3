"""The agents, each as straight-line code that plays one episode and returns its answer.

Many episodes run at once as coroutines. Batching their turns is the sampler's business.

Symbols: q is the question, M_t the summary in round t, a_t the action, TR_t the tool's results,
d_t a role's whole reply, and ρ_P and ρ_S the two roles' prompts.

An agent of your own is a function like these, with any roles: see docs/library.md.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from itersynth.episode import Action, Episode, Message, Source, Turn
from itersynth.files.errors import ContextFull, UserError
from itersynth.files.storage import seed_from
from itersynth.parsing import parse_step, parse_text, render_action, repair
from itersynth.policy import Policy
from itersynth.prompts import TRIMMED, Prompts
from itersynth.tools import FOUND, Tools


async def itersynth(player: "Player") -> str | None:
    q = player.episode.question.text
    summary = ""  # M_0

    for forced in player.rounds():
        # Planner:  d^P_t = [Think, a_t] ~ π_θ(· | s_t, ρ_P), with s_t = (q, M_t)
        prompt = player.prompts.planner(q, summary, forced)
        plan = await player.decide("planner", prompt)
        if forced or not plan.calls_tool:
            break

        # Environment:  TR_t = tool(a_t)
        results = await player.act(plan)

        # Synthesizer:  d^S_t = [Think, M_{t+1}] ~ π_θ(· | s_t, d^P_t, TR_t, ρ_S)
        frame = partial(player.prompts.synthesizer, q, summary, plan.response)
        prompt = player.fit("synthesizer", frame, results)
        new_summary = await player.write("synthesizer", prompt, tag="summary")

        # Transition:  s_{t+1} = (q, M_{t+1})
        # After a malformed summary, the old one stays.
        summary = new_summary or summary

    return plan.answer


async def iterresearch(player: "Player") -> str | None:
    q = player.episode.question.text
    report = ""  # M_0
    action = ""
    results = ""

    for forced in player.rounds():
        # Researcher:  [Think, M_{t+1}, a_t] ~ π_θ(· | q, M_t, a_{t−1}, TR_{t−1})
        frame = partial(player.prompts.researcher, q, report, action, forced)
        prompt = player.fit("researcher", frame, results)
        turn = await player.decide("researcher", prompt, with_report=True)
        if forced or not turn.calls_tool:
            break

        # Workspace reconstruction:  s_{t+1} = (q, M_{t+1}, a_t, TR_t)
        assert turn.action
        report = turn.summary or report
        action = render_action(turn.action)
        results = await player.act(turn)

    return turn.answer


async def react(player: "Player") -> str | None:
    q = player.episode.question.text
    history: list[Message] = []
    results = ""

    for forced in player.rounds():
        # ReAct:  [Think, a_t] ~ π_θ(· | q, a_0, TR_0, …, a_{t−1}, TR_{t−1})
        frame = partial(player.prompts.actor, q, history, forced)
        prompt = player.fit("actor", frame, results)
        turn = await player.decide("actor", prompt)
        if forced or not turn.calls_tool:
            break

        # Nothing is ever dropped, so the context grows until the window is full.
        history = [*prompt, Message("assistant", turn.response)]
        results = await player.act(turn)

    return turn.answer


async def direct(player: "Player") -> str | None:
    """A baseline: what the model knows by heart."""
    turn = await player.decide("reader", player.prompts.reader(player.episode.question.text))
    return turn.answer


async def rag(player: "Player") -> str | None:
    """A baseline: one search for the question as it stands, and then the answer."""
    q = player.episode.question.text
    if "search" not in player.tools.functions:
        raise UserError("--agent rag needs search among the --tools")
    results = await player.tools.call(Action("search", {"query": [q]}))
    prompt = player.fit("reader", partial(player.prompts.reader, q), results)
    turn = await player.decide("reader", prompt)
    turn.observation = results
    return turn.answer


AGENTS = {agent.__name__: agent for agent in (itersynth, iterresearch, react, direct, rag)}


class Limits(NamedTuple):
    """Each is the setting of the same name."""

    max_rounds: int
    max_context: int
    max_new_tokens: int
    resample_malformed: int
    resample_unanswered: int
    repair: bool

    def reply(self, role: str) -> int:
        writes_summary = role in ("synthesizer", "researcher")
        return self.max_new_tokens or (8192 if writes_summary else 4096)


@dataclass
class Player:
    """Plays one episode: these are the moves that every agent is made of."""

    episode: Episode
    policies: Mapping[str, Policy]  # by role
    tools: Tools
    prompts: Prompts
    limits: Limits
    seed: int
    on_turn: Callable[[int], None]  # hands a finished turn, by its index, to the judge
    forced: bool = False  # whether the model has been told to answer
    begun: int = 0  # turns so far, each of which has a seed of its own
    handed_over: int = 0  # turns that `on_turn` has had
    found: dict[str, Source] = field(default_factory=dict)  # not yet shown; by how each begins

    async def play(self, agent: Callable[["Player"], Awaitable[object]]) -> None:
        """Run the agent, and record its answer and how it ended."""
        episode = self.episode
        episode.sources = []
        FOUND.set(self.found)
        try:
            answer = await agent(self)
        except ContextFull:
            episode.end = "context_full"
            return self._hand_over()

        if isinstance(answer, str):
            episode.answer = answer
            episode.end = "forced" if self.forced else "answered"
        elif answer is not None:
            raise UserError(f"an agent returns its answer as text, or None; not {answer!r:.80}")
        elif self.forced and episode.turns[-1].calls_tool:
            episode.end = "forced"
        else:
            episode.end = "malformed"
        self._hand_over()

    def rounds(self) -> Iterator[bool]:
        """For each round, whether it is the extra one at the limit, which has to answer."""
        for calls in range(self.limits.max_rounds + 1):
            self.forced = calls == self.limits.max_rounds
            yield self.forced

    async def decide(self, role: str, prompt: list[Message], with_report: bool = False) -> Turn:
        """A turn that should end in an action: a tool call or an answer."""
        tools = self.tools.signatures
        move = self._next_move()

        # Evaluation draws a malformed action again. Training never does.
        for attempt in range(1 + self.limits.resample_malformed):
            turn, text = await self._sample(role, prompt, move, attempt)
            turn.summary, turn.action = parse_step(text, tools, with_report)
            if not turn.action and self.limits.repair and (mended := repair(text, tools)):
                turn.summary, turn.action = parse_step(mended, tools, with_report)
                turn.response = mended
                turn.repaired = True
                turn.response_ids = []  # they are no longer this text
                turn.logprobs = []

            if turn.action:
                break

        lacks_report = with_report and turn.calls_tool and turn.summary is None
        turn.malformed = turn.action is None or lacks_report
        self.episode.turns.append(turn)
        return turn

    async def act(self, turn: Turn) -> str:
        """Run the turn's tool call, and return the results."""
        if not turn.action or not turn.calls_tool:
            raise UserError("act() needs a turn that calls a tool; check turn.calls_tool first")
        turn.observation = await self.tools.call(turn.action)
        return turn.observation

    async def write(self, role: str, prompt: list[Message], tag: str = "") -> str | None:
        """A turn that takes no action. Return its text, or what <tag> holds; None if malformed."""
        turn, text = await self._sample(role, prompt, self._next_move())
        written = parse_text(text, tag)
        turn.malformed = written is None
        if tag == "summary":
            turn.summary = written
        self.episode.turns.append(turn)
        return written

    def fit(self, role: str, frame: Callable[[str], list[Message]], results: str) -> list[Message]:
        """frame(results), with the results trimmed until a reply has room. Nothing else is cut."""
        count = self.policies[role].count
        budget = self._prompt_budget(role)
        keep = min(len(results), 8 * budget)  # characters; a megabyte need not be tokenized

        while True:
            prompt = frame(results if keep == len(results) else results[:keep] + TRIMMED)
            if keep == 0 or (length := count(prompt)) <= budget:
                return prompt
            # Shorten the results in proportion, and a little more.
            empty = count(frame(""))
            keep = max(0, int(0.98 * keep * (budget - empty) / max(1, length - empty)))

    def _window(self, role: str) -> int:
        return min(self.limits.max_context, self.policies[role].window)

    def _prompt_budget(self, role: str) -> int:
        window = self._window(role)
        return window - min(self.limits.reply(role), window // 4)

    def _hand_over(self) -> None:
        """A turn is finished, with its results, once the next begins or the episode ends."""
        while self.handed_over < len(self.episode.turns):
            self.on_turn(self.handed_over)
            self.handed_over += 1

    def _note_sources(self, prompt: str) -> None:
        """A result counts once it is in a prompt. One that was trimmed away was never seen."""
        sources = self.episode.sources
        for beginning in [beginning for beginning in self.found if beginning in prompt]:
            if sources is not None and (source := self.found.pop(beginning)) not in sources:
                sources.append(source)

    def _next_move(self) -> int:
        self._hand_over()
        self.begun += 1
        return self.begun - 1

    async def _sample(
        self, role: str, prompt: list[Message], move: int, attempt: int = 0
    ) -> tuple[Turn, str]:
        """A new turn, and the text to parse. A cut-off reply gives "", which is malformed."""
        if not all(isinstance(message, Message) for message in prompt):
            raise UserError("a prompt is a list of Message; player.prompts.for_role makes one")
        policy = self.policies[role]
        length = policy.count(prompt)
        if length > self._prompt_budget(role):
            raise ContextFull

        self._note_sources(prompt[-1].content)
        turn = Turn(role, prompt, retries=attempt)
        room = min(self.limits.reply(role), self._window(role) - length)
        whole = await policy.respond(turn, room, seed_from(self.seed, move, attempt))
        return turn, turn.response if whole else ""
