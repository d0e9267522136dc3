"""The one rollout path, for all four scripts: many episodes at once, each judged as it goes."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from itersynth.agents import AGENTS, Stage
from itersynth.cache import Cache
from itersynth.card import model_digest
from itersynth.casting import habits, has_gpu, open_policy
from itersynth.distributed import Ranks
from itersynth.episode import ROLES, Episode, Message, Question, Turn
from itersynth.errors import ContextFull, ServiceDown, UserError
from itersynth.judge import Judge, RuleJudge
from itersynth.llm_judge import RUBRICS, LLMJudge
from itersynth.policy import Policy, Sampling
from itersynth.prompts import Prompts
from itersynth.remote_policy import RemotePolicy
from itersynth.search import Index, build_index
from itersynth.services import Services
from itersynth.settings import Settings
from itersynth.storage import digest, file_digest, seed_from
from itersynth.teacher import Teacher
from itersynth.tools import Tools
from itersynth.web import Web
from itersynth.world import world_file

HELPER_SAMPLING = Sampling(0.3, 0, 0.95)  # for a judge or extractor: steady, but a second try can differ


class Job(NamedTuple):
    question: Question
    sample: int
    seed: int


class Runner:
    """Holds what outlasts a batch: the tools, the judge, and any model other than the policy itself."""

    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self.settings = s = settings
        self.ranks = ranks
        if s.concurrency < ranks.size:
            raise UserError(f"--concurrency is for the whole job, and must be at least its {ranks.size} ranks")
        self.services = Services(len(ranks.share(range(s.concurrency))), s.timeout, s.retries)
        cache_dir = Path(s.cache_dir).expanduser()
        cache = Cache(cache_dir / "replies", s.cache, self.services.counts)
        self.contents: dict[str, str] = {}  # fingerprints, so that a resumed run notices changed files
        for name in ("planner_model", "synthesizer_model", "extractor_model", "judge"):
            if getattr(s, name) not in ("", "rule"):
                self.contents[name] = model_digest(getattr(s, name))

        source: Index | Web
        if s.search == "local":
            index = build_index(Path(s.corpus) if s.corpus else world_file(cache_dir, "corpus"), cache_dir / "indexes")
            source, self.contents["corpus"] = Index(index), index.name.split("-")[0]
        else:
            source = Web(s, self.services, cache)
        extractor = self.open("extractor", HELPER_SAMPLING) if s.extractor_model else None
        self.tools = Tools(s, source, cache, extractor, overlap=has_gpu(s))

        self.judge: Judge = RuleJudge()
        judge = self.open("judge", HELPER_SAMPLING) if s.judge != "rule" else None
        if judge:
            rubrics, name = Path(s.rubrics or RUBRICS), f"{model_digest(s.judge)} {s.judge_api_model}"
            self.judge = LLMJudge(judge, name, cache, rubrics)
            self.contents["rubrics"] = digest([file_digest(path) for path in sorted(rubrics.glob("*.toml"))])
        self.swapped = {role: self.open(role) for role in ("planner", "synthesizer") if getattr(s, f"{role}_model")}
        styles = dict.fromkeys(ROLES, s.prompts) | {role: habits(s, role).prompts for role in self.swapped}
        self.prompts = Prompts(s.agent, styles, self.tools.describe())

        self.loop = asyncio.new_event_loop()
        self.loop.run_until_complete(self.tools.check())
        self.check(*self.swapped.values(), *([extractor, judge] if s.cache != "replay" else []))

    def open(self, use: str, sampling: Sampling | None = None) -> Policy | None:
        """The model that the settings name for this use; None stands for the scripted teacher."""
        s = self.settings
        return open_policy(s, use, sampling or Sampling(s.temperature, s.top_k, s.top_p), self.services)

    def check(self, *policies: Policy | None) -> None:
        """One small request to each server, so that a bad key stops the run at its start."""
        for policy in policies:
            if isinstance(policy, RemotePolicy):
                self.loop.run_until_complete(policy.respond(Turn("helper", [Message("user", "Say OK.")]), 16, 0))

    def take_cost(self) -> Counter[str]:
        """Requests, cache hits and tokens of all ranks since the last call."""
        cost = sum(self.ranks.gather(self.services.counts), Counter[str]())
        self.services.counts.clear()
        return cost

    def run(
        self,
        policy: Policy | None,
        jobs: Sequence[Job],
        settings: Settings | None = None,
        rubric: bool = False,
        on_turn: Callable[[Turn], None] = lambda turn: None,
        on_episode: Callable[[Episode], None] | None = None,
    ) -> list[Episode]:
        """Play every job. Episodes go to `on_episode` as they end or, without it, are returned in order."""
        settings = settings or self.settings
        queue, episodes = enumerate(jobs), {}

        async def worker() -> None:
            for i, job in queue:
                # Not-attempted resampling: rerun an episode that gave no answer. The gold answer plays no part.
                for attempt in range(1 + settings.resample_unanswered):
                    episode = Episode(job.question, job.sample, settings.agent, settings.prompts, attempts=attempt + 1)
                    await self._play(episode, policy, settings, seed_from(job.seed, attempt), rubric, on_turn)
                    if episode.answer is not None or episode.end == "failed":
                        break
                if on_episode:
                    on_episode(episode)
                else:
                    episodes[i] = episode

        try:
            self.loop.run_until_complete(_all(worker() for _ in range(settings.in_flight)))
        finally:
            tasks = asyncio.all_tasks(self.loop)  # none, unless an error stopped the batch
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(_all(tasks, return_exceptions=True))
        return [episodes[i] for i in sorted(episodes)]

    async def _play(
        self,
        episode: Episode,
        policy: Policy | None,
        settings: Settings,
        seed: int,
        rubric: bool,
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

        teacher = Teacher(episode, settings.max_rounds)
        policies = {role: self.swapped.get(role, policy) or teacher for role in ROLES}
        if teacher in policies.values() and not episode.question.hops:
            raise UserError(f"the scripted teacher follows gold hops, and question {episode.question.id} has none")
        stage = Stage(episode, policies, self.tools, self.prompts, settings, seed, turn_done)
        try:
            try:
                await AGENTS[episode.agent](stage)
            except ContextFull:
                episode.end = "context_full"
            if episode.question.answers:
                episode.correct = episode.answer is not None and await self.judge.outcome(episode)
        except ServiceDown as error:
            episode.end, episode.error = "failed", str(error)
        await asyncio.gather(*judging)


async def _all(work: Iterable[Awaitable[None]], return_exceptions: bool = False) -> None:
    await asyncio.gather(*work, return_exceptions=return_exceptions)
