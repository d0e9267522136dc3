"""The settings that several scripts share. Each script adds its own at its top.

A flag beats the checkpoint's card, which beats the default here. These defaults are the papers' settings
and suit a real model; the tiny model's are in its card, and apply to nothing else.
"""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from itersynth.advantages import ALGORITHMS
from itersynth.card import CARD, SAMPLING, card_of, checkpoint_behind, is_server, locate
from itersynth.errors import UserError
from itersynth.flags import check_values, dashed, flag
from itersynth.policy import Sampling
from itersynth.storage import read_json

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "itersynth")
EVAL_RESAMPLES = 2  # times that evaluation draws a malformed action again
# Where the benchmarks' answers are published.
BLOCKED = ("huggingface.co/datasets", "huggingface.co/spaces", "hf.co/datasets", "browsecomp", "xbench", "gaia-bench")


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: str = flag("tiny", "a folder, a hub name, tiny or, except in training, teacher or a chat server's base URL")
    out: str = flag("", "folder for the results [runs/ and the script's name]", may_change=True)
    seed: int = flag(0, "decides the order of the data and every sampled token", low=None)
    dtype: str = flag(
        "auto", "precision; auto is bfloat16 on a GPU, else float32", choices=("auto", "float32", "bfloat16")
    )
    agent: str = flag("itersynth", "the loop to run", choices=("itersynth", "iterresearch", "react"))
    prompts: str = flag("full", "brief leaves out the instructions, for a tuned model", choices=("full", "brief"))
    thinking: bool = flag(True, "let a model that can think do so")
    max_context: int = flag(32768, "tokens in a prompt and its reply, up to the model's own limit", low=16)
    cache_dir: str = flag(str(CACHE), "for search indexes, tool replies and verdicts", may_change=True)


@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    data: str = flag("", "a file of questions [for the tiny model and the teacher, the generated world's]")
    limit: int = flag(0, "use only the first questions; 0 is all")
    shuffle: bool = flag(False, "put the questions in a fixed random order, so that --limit draws from the whole file")
    max_rounds: int = flag(30, "tool calls before the model is told to answer")
    max_new_tokens: int = flag(0, "tokens in one reply; 0 is 8,192 where a summary is written, else 4,096")
    temperature: float = flag(0.6, "sampling temperature; 0 is greedy")
    top_k: int = flag(20, "sample from this many likeliest tokens; 0 is off")
    top_p: float = flag(0.95, "sample from the likeliest tokens that sum to this; 1 is off", low=1e-6, high=1)
    resample_malformed: int = flag(0, "times to draw a malformed action again")
    resample_unanswered: int = flag(0, "times to rerun an episode that gave no answer")
    repair: bool = flag(False, "mend a tool call that is nearly right and go on; for a teacher")
    api_model: str = flag("", "the model's name on the --model server")
    planner_model: str = flag("", "role swap: another model as the Planner, given as for --model")
    planner_api_model: str = flag("", "the planner's name on its server")
    synthesizer_model: str = flag("", "role swap: another model as the Synthesizer")
    synthesizer_api_model: str = flag("", "the synthesizer's name on its server")
    in_flight: int = flag(256, "episodes that each rank runs at once", low=1, may_change=True)
    kv_cache_gb: float = flag(40.0, "cap on the KV cache, within free memory; 2 at most on a CPU", may_change=True)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)

    def reply_limit(self, role: str) -> int:
        return self.max_new_tokens or (8192 if role in ("synthesizer", "researcher") else 4096)


@dataclass(frozen=True, kw_only=True)
class ToolFlags:
    corpus: str = flag("", "a file of passages, for local search [without --data, the generated world's]")
    search: str = flag("local", "the search engine", choices=("local", "serper", "searxng", "retriever"))
    search_url: str = flag("", "the search engine's base URL; Serper has a default")
    tools: tuple[str, ...] = flag((), "any of search, visit, scholar and python [search, and visit where possible]")
    results: int = flag(5, "hits for each query", low=1)
    snippet_chars: int = flag(1000, "characters kept of each hit", low=1)
    page_chars: int = flag(20000, "characters kept of a visited page, after extraction", low=1)
    reader_url: str = flag("https://r.jina.ai", "the Jina Reader that fetches web pages")
    extractor_model: str = flag("", "a model that keeps what serves the goal of a visit [keep the best paragraphs]")
    extractor_api_model: str = flag("", "the extractor's name on its server")
    block: tuple[str, ...] = flag(BLOCKED, "URLs that contain any of these are neither shown nor read")


@dataclass(frozen=True, kw_only=True)
class ServiceFlags:
    judge: str = flag("rule", "rule, or an LLM judge, given as for --model")
    judge_api_model: str = flag("", "the judge's name on its server")
    rubrics: str = flag("", "a folder with your own planner.toml and synthesizer.toml, for the LLM judge")
    cache: str = flag(
        "off", "store tool replies and verdicts; replay sends nothing", choices=("on", "off", "replay"), may_change=True
    )
    concurrency: int = flag(64, "requests in flight, over the whole job", low=1, may_change=True)
    timeout: float = flag(
        600.0, "seconds for a model's reply; a search gets 60 at most, a page 120", low=0.01, may_change=True
    )
    retries: int = flag(6, "further tries of a failed request, after waits that double from 0.5 s", may_change=True)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelFlags, AgentFlags, ToolFlags, ServiceFlags):
    """All that it takes to run and judge episodes."""

    def __post_init__(self) -> None:
        if (self.planner_model or self.synthesizer_model) and self.agent != "itersynth":
            raise UserError("role swap needs --agent itersynth: the other agents have one role")
        if self.search != "local" and self.corpus:
            raise UserError(f"--corpus is for local search, not --search {self.search}")
        if self.search == "local" and self.search_url:
            raise UserError("--search-url needs --search serper, searxng or retriever")
        for use in ("model", "planner_model", "synthesizer_model", "extractor_model", "judge"):
            name = f"{use.removesuffix('model').rstrip('_')}_api_model".lstrip("_")
            if getattr(self, name) and not is_server(getattr(self, use)):
                raise UserError(f"{dashed(name)} names a model on a server, so {dashed(use)} must be that server's URL")
        if self.rubrics and self.judge == "rule":
            raise UserError("--rubrics is for an LLM judge; give --judge too")
        if self.search == "local" and self.data and not self.corpus:
            raise UserError("--data needs something to search: --corpus FILE, or --search and a web engine")


@dataclass(frozen=True, kw_only=True)
class CollectFlags(Settings):
    group_size: int = flag(1, "episodes for each question", low=1)
    keep_tokens: bool = flag(False, "store each turn's token ids and log-probabilities too")


@dataclass(frozen=True, kw_only=True)
class TrainFlags(ModelFlags):
    optimizer: str = flag("adamw", "muon is for training from random weights", choices=("adamw", "muon"))
    weight_decay: float = flag(0.1, "weight decay of the matrices; norms have none")
    max_grad_norm: float = flag(1.0, "gradients are clipped to this norm", low=1e-9)
    micro_batch_tokens: int = flag(
        0, "tokens in a pass; a longer sample goes alone, recomputed. 0 is 4,096 on a GPU, else 1,024", may_change=True
    )
    save_every: int = flag(10, "steps between checkpoints; 0 saves at the end only", may_change=True)
    keep_checkpoints: int = flag(2, "how many to keep; older ones are deleted", low=1, may_change=True)


S = TypeVar("S", bound=ModelFlags)


def resolve(kind: type[S], given: dict[str, Any], script: str) -> S:
    """The settings of `script`, from the flags that were given and the model's card."""
    for name, value in given.items():
        if isinstance(value, str) and is_server(value) and ("@" in urlsplit(value).netloc or "?" in value):
            raise UserError(f"{dashed(name)} is saved with the run, so it can't hold a key; use the environment")
    model = given.get("model", "tiny")
    if issubclass(kind, TrainFlags) and (is_server(model) or model == "teacher"):
        raise UserError(f"--model {model} can't be trained: give a checkpoint folder or a hub name")
    check_values(kind, given)
    values: dict[str, Any] = {"out": f"runs/{script}"} | _card_settings(kind, given, script) | given
    if algorithm := values.get("algorithm"):
        values.setdefault("alpha", ALGORITHMS[algorithm].alpha)
    # A run keeps the decay that it began with, whatever the card has come to say.
    stored = Path(values["out"], "settings.json")
    if "decay_steps" in values.keys() - given.keys() and stored.exists() and stored.with_name("metrics.jsonl").exists():
        values["decay_steps"] = read_json(stored).get("settings", {}).get("decay_steps", 0)
    return kind(**values)


def _card_settings(kind: type[S], given: dict[str, Any], script: str) -> dict[str, Any]:
    def checkpoint(role: str) -> str:
        return checkpoint_behind(given.get(f"{role}model", "tiny"), given.get(f"{role}api_model", ""))

    if not (card := card_of(checkpoint(""))):
        return {}
    path, names = locate(checkpoint("")) / CARD, {field.name for field in dataclasses.fields(kind)}
    if unknown := card.get(script, {}).keys() - names:
        raise UserError(f"{path}: {script} has no setting {min(unknown)}")
    shared = {name: value for name, value in card.get("all", {}).items() if name in names}
    # A card's limits on length suit its own model. With another in a role, they hold only if both cards agree.
    for role in ("planner_", "synthesizer_"):
        if given.get(f"{role}model", "") not in ("", "teacher"):
            other = card_of(checkpoint(role)).get("all", {})
            for name in ("max_context", "max_new_tokens", "kv_cache_gb"):
                if shared.get(name) != other.get(name):
                    shared.pop(name, None)
    values = shared | card.get(script, {})
    check_values(kind, values, f"{path}: ")
    if issubclass(kind, TrainFlags):  # a card's sampling is for using the model; training draws from the policy itself
        return {name: value for name, value in values.items() if name not in SAMPLING}
    return values
