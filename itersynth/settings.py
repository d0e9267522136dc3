"""The settings that several scripts share. Each script adds its own at its top.

A flag beats the model's card, which beats the default. These defaults are the papers' and suit a
real model. The tiny model's are in its card, and apply to nothing else.
"""

import dataclasses
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from itersynth.advantages import ALGORITHMS
from itersynth.agents import AGENTS
from itersynth.files.card import (
    SAMPLING,
    adapter_rank,
    card_of,
    checkpoint_behind,
    is_checkpoint,
    is_server,
    knows_world,
)
from itersynth.files.errors import UserError
from itersynth.files.flags import checked, dashed, flag
from itersynth.files.storage import check_format, read_json
from itersynth.policy import Sampling
from itersynth.prompts import FULL, WORDINGS
from itersynth.run.first_release import RETIRED, check_rubric_share, has_constant_rate

Piece = Any  # a stock one's name or, from Python, one of your own: see docs/library.md

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "itersynth")
LORA_RATE = 10  # times the learning rate of full tuning, which is what others find best
EVAL_RESAMPLES = 2  # times that evaluation draws a malformed action again
# Where the benchmarks' answers are published.
BLOCKED = (
    "huggingface.co/datasets huggingface.co/spaces hf.co/datasets browsecomp xbench gaia-bench"
)

# What --help shows, of the flags that a script has.
FIRST_FLAGS = {
    "the model": "model api_model agent max_rounds max_new_tokens max_context",
    "questions and search": "question data eval_data limit corpus search search_url",
    "the judge": "judge judge_api_model",
    "the run": "out seed algorithm steps epochs batch_size group_size lr lora_rank dry_run",
}


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: str = flag("tiny", "a folder or a hub name; outside training, a server's URL or teacher")
    out: str = flag("", "folder for the results [runs/ and the script's name]", may_change=True)
    seed: int = flag(0, "decides the order of the data and every sampled token", low=-math.inf)
    dtype: str = flag(
        "auto", "auto is bfloat16 only on a GPU", choices=("auto", "float32", "bfloat16")
    )
    agent: Piece = flag("itersynth", "the loop to run", choices=AGENTS, own=Callable)
    prompts: Piece = flag("full", "brief suits a tuned model", choices=WORDINGS, own=dict)
    thinking: bool = flag(True, "let a model that can think do so")
    max_context: int = flag(32768, "tokens in a prompt and its reply", low=16)
    fast_path: bool = flag(True, "on a GPU, use our kernel, graphs and fusing", may_change=True)
    cache_dir: str = flag(str(CACHE), "for indexes, tool replies and verdicts", may_change=True)


@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    data: str = flag("", "a file of questions [for tiny and teacher, the generated world's]")
    limit: int = flag(0, "use only the first questions; 0 is all")
    shuffle: bool = flag(False, "put the questions in a fixed random order before --limit applies")
    max_rounds: int = flag(30, "tool calls before the model is told to answer")
    max_new_tokens: int = flag(0, "tokens in a reply; 0 is 8,192 with a summary, else 4,096")
    temperature: float = flag(0.6, "sampling temperature; 0 is greedy")
    top_k: int = flag(20, "sample from this many likeliest tokens; 0 is off")
    top_p: float = flag(0.95, "or from the likeliest that sum to this; 1 is off", low=1e-6, high=1)
    planner_model: str = flag("", "role swap: another model as the Planner, given as for --model")
    planner_api_model: str = flag("", "the planner's name on its server")
    planner_api_body: str = flag("", "more fields for its requests, as a JSON object")
    synthesizer_model: str = flag("", "role swap: another model as the Synthesizer")
    synthesizer_api_model: str = flag("", "the synthesizer's name on its server")
    synthesizer_api_body: str = flag("", "more fields for its requests, as a JSON object")
    in_flight: int = flag(256, "episodes that each rank runs at once", low=1, may_change=True)
    kv_cache_gb: float = flag(40.0, "cap on the KV cache; 2 at most on a CPU", may_change=True)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)


@dataclass(frozen=True, kw_only=True)
class ToolFlags:
    corpus: str = flag("", "a file of passages, or a folder of notes [the questions' own passages]")
    search: Piece = flag(
        "local", "the engine", choices="local serper searxng retriever".split(), own=Callable
    )
    search_url: str = flag("", "the search engine's base URL; Serper has a default")
    tools: Piece = flag((), "of search, visit, scholar and python [the first two]", own=Callable)
    results: int = flag(5, "hits for each query", low=1)
    snippet_chars: int = flag(1000, "characters kept of each hit", low=1)
    page_chars: int = flag(20000, "characters kept of a visited page, after extraction", low=1)
    reader_url: str = flag("https://r.jina.ai", "the Jina Reader that fetches web pages")
    extractor_model: str = flag("", "a model that keeps what serves the goal of a visit")
    extractor_api_model: str = flag("", "the extractor's name on its server")
    extractor_api_body: str = flag("", "more fields for its requests, as a JSON object")
    block: tuple[str, ...] = flag(tuple(BLOCKED.split()), "URLs with any of these are never shown")


@dataclass(frozen=True, kw_only=True)
class ServiceFlags:
    judge: Piece = flag("rule", "rule, or an LLM judge, given as for --model", own=Callable)
    judge_api_model: str = flag("", "the judge's name on its server")
    judge_api_body: str = flag("", "more fields for its requests, as a JSON object")
    rubrics: str = flag("", "a folder with a ROLE.toml of your own for any role, for an LLM judge")
    cache: str = flag(
        "off", "store tool replies and verdicts", choices=("on", "off", "replay"), may_change=True
    )
    concurrency: int = flag(
        64, "requests in flight to each service, in all", low=1, may_change=True
    )
    timeout: float = flag(
        600.0,
        "seconds for a reply; a search gets 60 at most, a page 120",
        low=0.01,
        may_change=True,
    )
    retries: int = flag(6, "further tries of a failed request", may_change=True)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelFlags, AgentFlags, ToolFlags, ServiceFlags):
    """All that it takes to run and judge episodes."""

    # Only some scripts can set these.
    api_model = ""
    api_body = ""
    resample_malformed = 0
    resample_unanswered = 0
    repair = False
    turn_judge = None

    def __post_init__(self) -> None:
        swaps = self.planner_model or self.synthesizer_model
        if swaps and self.agent in AGENTS.keys() - {"itersynth"}:
            raise UserError("role swap needs --agent itersynth: the other agents have one role")
        if self.corpus and self.search != "local":
            raise UserError("--corpus is for local search, and --search names another")
        if self.search_url and (self.search == "local" or callable(self.search)):
            raise UserError("--search-url needs --search serper, searxng or retriever")
        stock_agent = isinstance(self.agent, str)
        for part in self.prompts if stock_agent and isinstance(self.prompts, dict) else []:
            if part not in FULL:
                raise UserError(f"the prompts have a part {part!r}, which this agent never uses")
        if self.rubrics and not self.models["judge"][0]:
            raise UserError("--rubrics is for an LLM judge; give --judge too")

        for name, (model, api_model) in self.models.items():
            served = self.api_fields(name.removesuffix("_model")) or api_model
            if served and not is_server(model):
                raise UserError(f"{served} is for a server, so {dashed(name)} must be its URL")

    def api_fields(self, service: str) -> dict[str, Any]:
        """What the user adds to each request to this model's server."""
        name = f"{service}_api_body".removeprefix("model_")
        with suppress(ValueError):
            if isinstance(fields := json.loads(getattr(self, name) or "{}"), dict):
                return fields
        raise UserError(
            f"""{dashed(name)} is a JSON object, such as '{{"enable_thinking": false}}'"""
        )

    @property
    def models(self) -> dict[str, tuple[str, str]]:
        """Each model by its flag, or "" if there is none, and its name on a server."""
        judge = "" if self.judge == "rule" or callable(self.judge) else self.judge
        return {
            "model": (self.model, self.api_model),
            "planner_model": (self.planner_model, self.planner_api_model),
            "synthesizer_model": (self.synthesizer_model, self.synthesizer_api_model),
            "extractor_model": (self.extractor_model, self.extractor_api_model),
            "judge": (judge, self.judge_api_model),
        }

    def require_world(self, lacking: str) -> None:
        """Only a model made for the generated world gets it unasked. Any other would score 0%."""
        if not knows_world(self.model, self.api_model):
            raise UserError(
                f"--model {self.model} needs {lacking}. For the generated world, "
                "`python -m itersynth.world` writes its questions and its corpus"
            )


@dataclass(frozen=True, kw_only=True)
class CollectFlags(Settings):
    api_model: str = flag("", "the model's name on the --model server")
    api_body: str = flag("", "more fields for its requests, as a JSON object")
    group_size: int = flag(1, "episodes for each question", low=1)
    resample_malformed: int = flag(0, "times to draw a malformed action again")
    resample_unanswered: int = flag(0, "times to rerun an episode that gave no answer")
    repair: bool = flag(False, "mend a tool call that is nearly right and go on; for a teacher")
    keep_tokens: bool = flag(False, "store each turn's token ids and log-probabilities too")


@dataclass(frozen=True, kw_only=True)
class TrainFlags(ModelFlags):
    lora_rank: int = flag(
        0, "train only LoRA adapters, at 10 times the default --lr; 0 is all weights"
    )
    optimizer: str = flag("adamw", "muon is for random weights", choices=("adamw", "muon"))
    weight_decay: float = flag(0.1, "weight decay of the matrices; norms have none")
    max_grad_norm: float = flag(1.0, "gradients are clipped to this norm", low=1e-9)
    micro_batch_tokens: int = flag(
        0, "tokens in a pass before it recomputes; 0 goes by memory", may_change=True
    )
    save_every: int = flag(
        10, "steps, or 20 minutes, between saves; 0 is at the end", may_change=True
    )
    keep_checkpoints: int = flag(2, "older ones are deleted", low=1, may_change=True)
    dry_run: bool = flag(False, "only print what the run needs, from the model's config")
    cards: int = flag(0, "for --dry-run, the number of GPUs; 0 is this job's ranks")
    card_gb: float = flag(0.0, "for --dry-run, a GPU's memory in GiB; 0 is this machine's")


S = TypeVar("S", bound=ModelFlags)


def resolve(kind: type[S], given: dict[str, Any], script: str) -> S:
    """The settings of `script`: the defaults, under the model's card, under what was given."""
    given = checked(kind, with_config(kind, given))
    for name, value in given.items():
        if is_server(str(value)) and ("@" in urlsplit(value).netloc or "?" in value):
            raise UserError(
                f"{dashed(name)} is saved, so it can't hold a key or a query; use the environment. "
                "Azure's base that ends in /openai/v1 needs no api-version"
            )

    model = given.get("model", "tiny")
    if issubclass(kind, TrainFlags) and not is_checkpoint(model):
        raise UserError(f"--model {model} can't be trained: give a checkpoint folder or a hub name")

    if (given.get("cards") or given.get("card_gb")) and not given.get("dry_run"):
        raise UserError("--cards and --card-gb are for --dry-run; a run measures its own")

    defaults: dict[str, Any] = {"out": f"runs/{script}"}
    card = _card_settings(kind, given, script)
    if has_constant_rate(Path((defaults | given)["out"])):
        card.pop("decay_steps", None)

    values = defaults | card | given
    if issubclass(kind, TrainFlags):
        own_rank = adapter_rank(model)
        rank = values.setdefault("lora_rank", own_rank)
        if own_rank and rank != own_rank:
            raise UserError(f"{model} is an adapter of rank {own_rank}; give no other --lora-rank")
        # The default rate is for full tuning, and so is a card's.
        full_rate = values.get("lr", getattr(kind, "lr", 0))
        if rank and full_rate and "lr" not in given:
            values["lr"] = round(LORA_RATE * full_rate, 12)

    if algorithm := values.get("algorithm"):  # α's default is in the algorithm's row
        row = ALGORITHMS[algorithm] if isinstance(algorithm, str) else algorithm
        values.setdefault("alpha", row.alpha)
    return kind(**values)


def with_config(kind: type[S], given: dict[str, Any]) -> dict[str, Any]:
    """--config stands for all the flags of a stored run, under any that are given beside it."""
    given = dict(given)
    if "config" not in given:
        return given
    path = Path(given.pop("config"))

    stored = read_json(path)
    check_format(stored, path)
    if stored.get("kind") != kind.__name__:
        raise UserError(f"{path} is not the settings.json of a run of this script")
    check_rubric_share(stored, path)

    # A setting that is newer than the run had, in effect, its default.
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    kept = {k: v for k, v in stored["settings"].items() if k in defaults or k not in RETIRED}
    if path.name == "settings.json":  # the run may have moved
        kept["out"] = path.parent
    # Another model's own pieces are not waived by the stock ones that this run had.
    own = card_of(str(given["model"])).get("pieces", {}) if "model" in given else {}
    return defaults | kept | {name: own[name] for name in own.keys() & defaults} | given


def _card_settings(kind: type[S], given: dict[str, Any], script: str) -> dict[str, Any]:
    def card_for(role: str) -> dict[str, Any]:
        model = given.get(f"{role}model", "tiny")
        return card_of(checkpoint_behind(model, given.get(f"{role}api_model", "")))

    card = card_for("")
    shared = card.get("all", {})
    pieces = card.get("pieces", {})
    # A card's limits suit its own model. With another in a role, they hold only if both agree.
    for role in ("planner_", "synthesizer_"):
        if given.get(f"{role}model", "") not in ("", "teacher"):
            other = card_for(role)
            pieces |= other.get("pieces", {})
            for name in ("max_context", "max_new_tokens", "kv_cache_gb"):
                if shared.get(name) != other.get("all", {}).get(name):
                    shared.pop(name, None)

    names = {field.name for field in dataclasses.fields(kind)}
    values = {name: shared[name] for name in shared.keys() & names} | card.get(script, {})
    # What a model was trained with is only named here. That stops the run, unless it is given.
    if issubclass(kind, Settings):
        values |= pieces

    # A card's sampling is for using the model. Training draws from the policy itself.
    unused = [*given, *SAMPLING] if issubclass(kind, TrainFlags) else given
    values = {name: value for name, value in values.items() if name not in unused}
    return checked(kind, values, f"{given.get('model')}/itersynth.json: ")
