"""The one place that turns settings into objects: policies, tools, a judge, prompts and limits.

Every setting that can hold a user's own piece is told from a stock name here.
"""

import inspect
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from itersynth.advantages import ALGORITHMS, Algorithm
from itersynth.agents import AGENTS, Limits
from itersynth.chat import Chat
from itersynth.distributed import Ranks, compute_dtype, local_device
from itersynth.files.card import checkpoint_behind, is_checkpoint, is_server, locate, model_digest
from itersynth.files.config import read_config
from itersynth.files.errors import UserError
from itersynth.files.storage import digest, file_digest
from itersynth.judge import Judge, RuleJudge
from itersynth.llm_judge import RUBRICS, LLMJudge
from itersynth.policy import HELPER_TOKENS, LocalPolicy, PolicyOrTeacher, Sampling
from itersynth.prompts import INTRODUCTIONS, WORDINGS, Prompts, Wording
from itersynth.rewards import Group, Rewards
from itersynth.run import pieces
from itersynth.run.fingerprint import fingerprint
from itersynth.services.cache import Cache
from itersynth.services.chat_server import RemotePolicy
from itersynth.services.corpus import has_own_passages
from itersynth.services.http import Services, api_key
from itersynth.services.loop import Loop
from itersynth.services.sandbox import check_sandbox
from itersynth.services.search import Corpus, Index, build_index
from itersynth.services.web import Web
from itersynth.settings import ModelFlags, Settings, resolve
from itersynth.tools import Stock, Tools
from itersynth.world import world_file

HELPER_SAMPLING = Sampling(0.3, 0, 0.95)  # for a judge or extractor: steady, but a retry can differ

Loaded = dict[str, Any]  # the models that are in memory, which several runs may share


class Parts:
    """What outlasts a batch: everything but the policy itself, which `open` gives."""

    def __init__(self, settings: Settings, ranks: Ranks, loaded: Loaded | None = None) -> None:
        self.settings = s = settings
        self.loaded = {} if loaded is None else loaded
        self.ranks = ranks
        if s.concurrency < ranks.size:
            raise UserError(f"--concurrency is for the whole job, which has {ranks.size} ranks")

        requests = len(ranks.my_slice(range(s.concurrency)))
        self.loop = Loop(s.in_flight)
        self.requests = requests
        self.services = Services(requests, s.timeout, s.retries)
        self.folder = Path(s.cache_dir).expanduser()
        self.cache = Cache(self.folder / "replies", s.cache, self.services.counts)

        # By flag, so that a resumed run notices changed files.
        self.fingerprints = {
            use: model_digest(m) for use, (m, _) in s.models.items() if m and use != "model"
        }
        self.tools = self._tools()
        self.judge = self._judge()

        self.agent: Any = s.agent if callable(s.agent) else AGENTS[s.agent]
        self.names = pieces.stored(s.agent), pieces.stored(s.prompts)  # as episodes record them
        self.limits = Limits(*(getattr(s, name) for name in Limits._fields))

        self.swapped = {}
        wordings = {}
        for role in ("planner", "synthesizer"):
            if s.models[use := f"{role}_model"][0]:
                self.swapped[role] = self._policy(use, s.sampling)
                if isinstance(s.prompts, str):  # a wording of the user's own is for every role
                    wordings[role] = _wording(self._own_settings(use))

        introduction = INTRODUCTIONS.get(self.names[0], INTRODUCTIONS["itersynth"])
        self.prompts = Prompts(_wording(s), wordings, introduction, self.tools.describe())

    def open(self, use: str) -> PolicyOrTeacher:
        """The policy that this flag names, once every service has proved to work."""
        self.check()
        policy = self._policy(use, self.settings.sampling)
        self._check(policy)
        return policy

    def check(self) -> None:
        """Try each service that an episode uses, so that a bad key stops the run at its start."""
        if "python" in self.settings.tools:
            check_sandbox()
        for policy in self.swapped.values():
            self._check(policy)

        if self.cache.mode != "replay":
            if isinstance(self.stock.source, Web):
                self.loop.run_until_complete(
                    self.stock.source.check("visit" in self.tools.functions)
                )
            self._check(self.stock.extractor)

    def take_cost(self) -> Counter[str]:
        """Requests, cache hits and tokens of all ranks since the last call."""
        cost = +self.ranks.total(self.services.counts)
        self.services.counts.clear()
        return cost

    def _check(self, policy: object) -> None:
        if isinstance(policy, RemotePolicy):
            acts = policy.service not in ("judge", "extractor")
            limit = self.limits.reply("synthesizer") if acts else HELPER_TOKENS
            limit = min(limit, self.settings.max_context)
            self.loop.run_until_complete(policy.check(limit, calls=acts))

    def _tools(self) -> Tools:
        s = self.settings
        tools = () if s.agent == "direct" else s.tools or None
        searches = tools is None or any(isinstance(t, str) and t != "python" for t in tools)
        source: Any = self._source() if searches else None
        self.stock = Stock(
            source,
            self.cache,
            s.results,
            s.snippet_chars,
            s.page_chars,
            s.block,
            self._helper("extractor_model"),
            (
                self.fingerprints.get("extractor_model"),
                s.extractor_api_model + s.extractor_api_body,
            ),
            s.max_context,
        )

        offered = [*(source.offers if source else ()), "python"]
        functions = []
        for tool in source.offers[:2] if tools is None else tools:
            if inspect.isroutine(tool):
                functions.append(pieces.as_tool(self._own(tool), self.services.counts))
            elif tool in offered:
                functions.append(getattr(self.stock, tool))
            else:
                raise UserError(f"--tools {tool}: take {', '.join(offered)} or a function")
        return Tools(functions)

    def _source(self) -> Corpus | Web | pieces.OwnSearch:
        s = self.settings
        if callable(s.search):
            return pieces.OwnSearch(self._own(s.search))
        if s.search != "local":
            return Web(s.search, s.search_url, s.reader_url, s.results, self.services, self.cache)

        lacking = "something to search: --corpus, or --search and a web engine"
        if s.corpus:
            corpus = [Path(s.corpus)]
        elif s.data:
            corpus = [Path(name) for name in (s.data, getattr(s, "eval_data", "")) if name]
            if not all(map(has_own_passages, corpus)):
                raise UserError(f"--data needs {lacking}")
        else:
            s.require_world(lacking)
            corpus = [world_file(self.folder, "corpus")]

        index = build_index(corpus[0], self.folder / "indexes", *corpus[1:])
        self.fingerprints["corpus"] = index.name.split("-")[0]

        # Without a local model, torch is never imported.
        local = any(model and is_checkpoint(model) for model, _ in s.models.values())
        return Corpus(Index(index), s.results, overlap=local and local_device().type == "cuda")

    def _judge(self) -> Judge:
        s = self.settings
        judge: Judge = RuleJudge()
        self.judge_name = "rule"  # under which its verdicts are kept

        if policy := self._helper("judge"):
            rubrics = Path(s.rubrics or RUBRICS)
            files = sorted(rubrics.glob("*.toml"))
            self.fingerprints["rubrics"] = digest([file_digest(path) for path in files])
            # A server is known by its URL and the model's name there, a checkpoint by its content.
            self.judge_name = f"{self.fingerprints['judge']} {s.judge_api_model}{s.judge_api_body}"
            judge = LLMJudge(policy, self.judge_name, self.cache, rubrics)
            if self.cache.mode != "replay":
                self._check(policy)
        elif callable(s.judge):
            # Rank 0's, since a judge may hold something that differs by rank, such as a device.
            version = self.ranks.gather(fingerprint(s.judge))[0]
            self.judge_name = f"{pieces.stored(s.judge)} {version}"
        return pieces.OwnJudge(judge, self._own(s.judge), self._own(s.turn_judge))

    def _own(self, piece: Any) -> Any:
        if not callable(piece):
            return None
        return pieces.as_async(piece, ThreadPoolExecutor(self.requests))

    def _helper(self, use: str) -> Any:
        model, _ = self.settings.models[use]
        if model == "teacher":
            raise UserError(f"the scripted teacher can't be the {use}")
        return self._policy(use, HELPER_SAMPLING) if model else None

    def _own_settings(self, use: str) -> ModelFlags:
        """For prompts and thinking, the flags speak for --model. Any other goes by its own card."""
        model, name = self.settings.models[use]
        if model in (self.settings.model, "teacher"):
            return self.settings
        return resolve(ModelFlags, {"model": checkpoint_behind(model, name)}, use)

    def _policy(self, use: str, sampling: Sampling) -> PolicyOrTeacher:
        s = self.settings
        model, name = s.models[use]
        thinking = self._own_settings(use).thinking
        if model == "teacher":
            return "teacher"
        if is_server(model):
            service = use.removesuffix("_model")
            key = _key(service, model)
            extra = s.api_fields(service)
            return RemotePolicy(self.services, service, model, name, key, sampling, thinking, extra)

        from itersynth.weights import load_model

        folder = locate(model)
        config = read_config(folder)  # first, as an unknown architecture is the best complaint
        chat = Chat(folder, thinking)
        dtype = compute_dtype(s.dtype)
        if (key := f"{folder} {dtype}") not in self.loaded:
            self.loaded[key] = load_model(folder, chat.vocabulary, dtype, local_device())
        weights = self.loaded[key]

        # A judge reads a whole turn and its own instructions, and then replies.
        window = min(s.max_context + 8192 * (use == "judge"), config.max_position_embeddings)
        policy = LocalPolicy(chat, window, self.loop.in_foreground)
        policy.use(self.sampler(weights, policy, sampling, use))
        return policy

    def sampler(self, model: Any, policy: LocalPolicy, sampling: Sampling, use: str) -> Any:
        from itersynth.run.estimate import HELPER_CACHE
        from itersynth.run.fast_path import check_fast_path
        from itersynth.sampler import Sampler

        weight = model.embedding
        check_fast_path(model.config, weight.dtype, weight.device, self.settings.fast_path)

        cache_gb = self.settings.kv_cache_gb * (1 if use == "model" else HELPER_CACHE)
        return Sampler(model, sampling, policy.chat.stops, policy.window, cache_gb)


def build_algorithm(settings: Any) -> Algorithm:
    """From the settings of train_rdpo.py."""
    row = settings.algorithm
    row = ALGORITHMS[row] if isinstance(row, str) else row
    reward = settings.reward
    if row.loss not in ("grpo", "gspo"):
        raise UserError(f"an algorithm's loss is grpo or gspo, not {row.loss}")
    if settings.turn_judge and not row.rubric:
        raise UserError("this algorithm reads no rubric, so it would never call the turn_judge")
    if inspect.iscoroutinefunction(reward):
        raise UserError("a reward is a plain function. A turn_judge may be async")

    def rewards(group: Group, alpha: float, gamma: float) -> Rewards:
        # A turn that the judge failed on has no reward, whoever computes it.
        return [
            [None if row.rubric and t.rubric is None else reward(e, t) for t in e.turns]
            for e in group
        ]

    return row._replace(reward=rewards) if reward else row


def _wording(settings: ModelFlags) -> Wording:
    return WORDINGS[settings.prompts] if isinstance(settings.prompts, str) else settings.prompts


def _key(service: str, url: str) -> str:
    """JUDGE_API_KEY and the like. OPENAI_API_KEY stands in only on the host that it is for."""
    owner = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com"
    same_host = urlsplit(url)[:2] == urlsplit(owner.strip())[:2]  # the scheme too
    return api_key(f"{service.upper()}_API_KEY") or (api_key("OPENAI_API_KEY") if same_host else "")
