"""From a flag such as --judge or --planner-model to the policy that it names."""

import os
from urllib.parse import urlsplit

from itersynth.card import checkpoint_behind, is_server, locate, model_digest
from itersynth.distributed import compute_dtype, local_device
from itersynth.policy import PolicyOrTeacher, Sampling
from itersynth.remote_policy import RemotePolicy
from itersynth.services import Services, api_key
from itersynth.settings import ModelFlags, Settings, resolve


def _models(s: Settings) -> dict[str, tuple[str, str]]:
    """For each use, the model and its name on a server."""
    return {
        "model": (s.model, s.api_model),
        "planner": (s.planner_model, s.planner_api_model),
        "synthesizer": (s.synthesizer_model, s.synthesizer_api_model),
        "judge": ("" if s.judge == "rule" else s.judge, s.judge_api_model),
        "extractor": (s.extractor_model, s.extractor_api_model),
    }


def other_model_digests(settings: Settings) -> dict[str, str]:
    flags = "planner_model", "synthesizer_model", "extractor_model", "judge"
    return {name: model_digest(model) for name in flags if (model := getattr(settings, name)) not in ("", "rule")}


def has_gpu(settings: Settings) -> bool:
    local = [model not in ("", "teacher") and not is_server(model) for model, _ in _models(settings).values()]
    return any(local) and local_device().type == "cuda"  # without a local model, torch is never imported


def _key(use: str, url: str) -> str:
    """JUDGE_API_KEY and the like. OPENAI_API_KEY stands in only on the one host that it was issued for."""
    owner = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com"
    same_host = urlsplit(url)[:2] == urlsplit(owner.strip())[:2]  # the scheme too: never in clear text by a slip
    return api_key(f"{use.upper()}_API_KEY") or (api_key("OPENAI_API_KEY") if same_host else "")


def prompt_settings(settings: Settings, use: str) -> ModelFlags:
    """The prompts and thinking mode for this use. The flags speak for --model; any other goes by its own card."""
    model, name = _models(settings)[use]
    if model in (settings.model, "teacher"):
        return settings
    return resolve(ModelFlags, {"model": checkpoint_behind(model, name)}, use)


def open_policy(settings: Settings, use: str, sampling: Sampling, services: Services) -> PolicyOrTeacher:
    model, name = _models(settings)[use]
    thinking = prompt_settings(settings, use).thinking
    if model == "teacher":
        return "teacher"
    if is_server(model):
        return RemotePolicy(services, use, model, name, _key(use, model), sampling, thinking)

    from itersynth.chat import Chat
    from itersynth.local_policy import LocalPolicy
    from itersynth.weights import load_model, read_config

    folder = locate(model)
    read_config(folder)  # an unknown architecture is the more useful complaint, so it comes first
    chat = Chat(folder, thinking)
    weights = load_model(folder, chat.vocabulary, compute_dtype(settings.dtype), local_device())
    # A judge reads a whole turn and its own instructions, and then replies.
    window = settings.max_context + 8192 * (use == "judge")
    # Any model beside the policy keeps its cache through the update, so it gets a small one.
    return LocalPolicy(weights, chat, sampling, window, settings.kv_cache_gb / (1 if use == "model" else 8))
