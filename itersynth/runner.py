"""The one rollout path, for all four scripts: many episodes at once, each judged as it goes."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from itersynth.agents import AGENTS, Player
from itersynth.cache import Cache
from itersynth.distributed import Ranks
from itersynth.episode import ROLES, Episode, Message, Question, Turn
from itersynth.errors import ContextFull, ServiceDown, UserError
from itersynth.judge import Judge, RuleJudge
from itersynth.llm_judge import RUBRICS, LLMJudge
from itersynth.open_policy import has_gpu, open_policy, other_model_digests, prompt_settings
from itersynth.policy import Policy, PolicyOrTeacher, Sampling
from itersynth.prompts import Prompts
from itersynth.questions import require_world
from itersynth.remote_policy import RemotePolicy
from itersynth.search import Index, build_index
from itersynth.services import Services
from itersynth.settings import Settings
from itersynth.storage import digest, file_digest, seed_from
from itersynth.teacher import Teacher
from itersynth.tools import Tools
from itersynth.verdicts import judge_name
from itersynth.web import Web
from itersynth.world import world_file

T = TypeVar("T")
HELPER_SAMPLING = Sampling(0.3, 0, 0.95)  # for a judge or extractor: steady, but a second try can differ


class Job(NamedTuple):
    question: Question
    sample: int
    seed: int


def question_jobs(questions: Iterable[Question], tries: int, seed: int) -> list[Job]:
    """Outside training a question's seeds depend on its id alone, so every evaluation draws the same numbers."""
    return [Job(question, i, seed_from(seed, question.id, i)) for question in questions for i in range(tries)]


class Runner:
    """Holds what outlasts a batch: the tools, the judge, and any model other than the policy itself.

    `run` and `_play` are the rollout. The rest sets up what the flags ask for, and a first reading can skip it.
    """

    def __init__(self, settings: Settings, ranks: Ranks, check: bool = True) -> None:
        self.settings = s = settings
        self.ranks = ranks
        if s.concurrency < ranks.size:
            raise UserError(f"--concurrency is for the whole job, and must be at least its {ranks.size} ranks")
        self.loop = asyncio.new_event_loop()
        self.services = Services(len(ranks.my_slice(range(s.concurrency))), s.timeout, s.retries)
        self.cache = Cache(Path(s.cache_dir).expanduser() / "replies", s.cache, self.services.counts)
        self.fingerprints = other_model_digests(s)  # by flag, so that a resumed run notices changed files
        self.tools, self.judge = self._open_tools(), self._open_judge()
        roles = [role for role in ("planner", "synthesizer") if getattr(s, f"{role}_model")]
        self.swapped = {role: open_policy(s, role, s.sampling, self.services) for role in roles}
        styles = dict.fromkeys(ROLES, s.prompts) | {role: prompt_settings(s, role).prompts for role in self.swapped}
        self.prompts = Prompts(s.agent, styles, self.tools.describe())
        if check:
            self.check()

    def run(
        self,
        policy: PolicyOrTeacher,
        jobs: Sequence[Job],
        settings: Settings | None = None,
        rubric: bool = False,
        on_turn: Callable[[Turn], None] = lambda turn: None,
        on_episode: Callable[[Episode], None] | None = None,
        outcome: bool = True,
    ) -> list[Episode]:
        """Play every job. Episodes go to `on_episode` as they end or, without it, are returned in order.

        `rubric` has each turn judged, and `outcome` the answer.
        """
        settings = settings or self.settings
        episodes = {}

        async def play(i: int) -> None:
            job = jobs[i]
            # Not-attempted resampling: rerun an episode that gave no answer. The gold answer plays no part.
            for attempt in range(1 + settings.resample_unanswered):
                episode = Episode(job.question, job.sample, settings.agent, settings.prompts, attempts=attempt + 1)
                await self._play(episode, policy, settings, seed_from(job.seed, attempt), rubric, outcome, on_turn)
                if episode.answer is not None or episode.end == "failed":
                    break
            if on_episode:
                on_episode(episode)
            else:
                episodes[i] = episode

        self.work_through(range(len(jobs)), play)
        return [episodes[i] for i in sorted(episodes)]

    def work_through(self, items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
        """Up to --in-flight items at a time."""
        queue = iter(items)

        async def worker() -> None:
            for item in queue:
                await work(item)

        try:
            self.loop.run_until_complete(_all(worker() for _ in range(self.settings.in_flight)))
        finally:
            tasks = asyncio.all_tasks(self.loop)  # none, unless an error stopped the batch
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(_all(tasks, return_exceptions=True))

    async def _play(
        self,
        episode: Episode,
        policy: PolicyOrTeacher,
        settings: Settings,
        seed: int,
        rubric: bool,
        outcome: bool,
        on_turn: Callable[[Turn], None],
    ) -> None:
        judging: list[asyncio.Task[None]] = []

        async def score(turn: Turn, index: int) -> None:
            turn.rubric = -1.0 if turn.malformed else await self.judge.rubric(episode, index)

        def turn_done(turn: Turn) -> None:
            on_turn(turn)
            if turn.role in self.swapped:  # another model's tokens are not ours to train on
                turn.prompt_ids, turn.response_ids, turn.logprobs = [], [], []
            if rubric:  # judged while the episode goes on
                judging.append(asyncio.create_task(score(turn, len(episode.turns) - 1)))

        named = dict.fromkeys(ROLES, policy) | self.swapped
        policies = {role: Teacher(episode, settings.max_rounds) if p == "teacher" else p for role, p in named.items()}
        player = Player(episode, policies, self.tools, self.prompts, settings, seed, turn_done)
        try:
            try:
                await AGENTS[episode.agent](player)
            except ContextFull:
                episode.end = "context_full"
            if outcome and episode.question.answers:
                episode.correct = episode.answer is not None and await self.judge.outcome(episode)
        except ServiceDown as error:
            episode.end, episode.error = "failed", str(error)
        await asyncio.gather(*judging)

    def _open_tools(self) -> Tools:
        s, folder = self.settings, Path(self.settings.cache_dir).expanduser()
        source: Index | Web
        if s.search == "local":
            if not s.corpus:
                require_world(s, "something to search: --corpus FILE, or --search and a web engine")
            index = build_index(Path(s.corpus) if s.corpus else world_file(folder, "corpus"), folder / "indexes")
            source, self.fingerprints["corpus"] = Index(index), index.name.split("-")[0]
        else:
            source = Web(s, self.services, self.cache)
        extractor = self._open_helper("extractor") if s.extractor_model else None
        return Tools(s, source, self.cache, extractor, overlap=has_gpu(s))

    def _open_judge(self) -> Judge:
        s, rubrics = self.settings, Path(self.settings.rubrics or RUBRICS)
        if s.judge == "rule":
            return RuleJudge()
        self.fingerprints["rubrics"] = digest([file_digest(path) for path in sorted(rubrics.glob("*.toml"))])
        judge = LLMJudge(self._open_helper("judge"), judge_name(vars(s), self.fingerprints), self.cache, rubrics)
        if self.cache.mode != "replay":
            self._check(judge.policy)
        return judge

    def _open_helper(self, use: str) -> Policy:
        helper = open_policy(self.settings, use, HELPER_SAMPLING, self.services)
        if helper == "teacher":
            raise UserError(f"the scripted teacher can't be the {use}")
        return helper

    def check(self) -> None:
        """Try each service that an episode uses, so that a bad key stops the run before anything is spent."""
        self.loop.run_until_complete(self.tools.check())
        for policy in self.swapped.values():
            self._check(policy)
        if self.tools.extractor and self.cache.mode != "replay":
            self._check(self.tools.extractor)

    def open(self, use: str) -> PolicyOrTeacher:
        """What the flags name as the model, the planner or the synthesizer."""
        self._check(policy := open_policy(self.settings, use, self.settings.sampling, self.services))
        return policy

    def _check(self, policy: PolicyOrTeacher) -> None:
        """One small request to a server, so that a bad key stops the run at its start."""
        if isinstance(policy, RemotePolicy):
            self.loop.run_until_complete(policy.respond(Turn("helper", [Message("user", "Say OK.")]), 16, 0))

    def take_cost(self) -> Counter[str]:
        """Requests, cache hits and tokens of all ranks since the last call."""
        cost = sum(self.ranks.gather(Counter(self.services.counts)), Counter[str]())
        self.services.counts.clear()
        return cost


async def _all(work: Iterable[Awaitable[None]], return_exceptions: bool = False) -> None:
    await asyncio.gather(*work, return_exceptions=return_exceptions)
