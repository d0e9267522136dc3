"""Finding a checkpoint, and its card: itersynth.json, which says how the model likes to be run."""

import functools
import os
from pathlib import Path
from typing import Any

from itersynth.files.errors import UserError
from itersynth.files.flags import is_own
from itersynth.files.storage import check_format, digest, file_digest, read_json

TINY = Path(__file__).parent.parent / "tiny"
CARD = "itersynth.json"
ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SAMPLING = ("temperature", "top_k", "top_p")
# A card comes with a download. It may describe its model, but name no server, file, tool or judge.
ALLOWED = """
    agent prompts thinking dtype max_context max_new_tokens max_rounds temperature top_k top_p
    results snippet_chars page_chars kv_cache_gb micro_batch_tokens
    optimizer lr weight_decay max_grad_norm warmup warmup_steps decay_steps steps epochs
    batch_size group_size turns_per_update eval_every save_every algorithm alpha gamma kl
""".split()
# Of these, it remembers the names of any that were the user's own in training.
PIECES = "agent prompts tools search judge".split()
SECTIONS = "all train_sft train_rdpo rollout eval pieces".split()


def is_server(model: str) -> bool:
    return model.startswith(("http://", "https://"))


def is_checkpoint(model: str) -> bool:
    """Whether it has weights to load, unlike a server or the scripted teacher."""
    return not is_server(model) and model != "teacher"


@functools.cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", *["model*.safetensors", ADAPTER_WEIGHTS] * weights]
    return Path(snapshot_download(name, allow_patterns=patterns))


def locate(model: str, weights: bool = True) -> Path:
    """The folder of `tiny`, a path, a run's checkpoint, or a hub name, which is downloaded once."""
    folder = _find(model, weights)
    if (folder / "progress.json").exists() and not (folder / "config.json").exists():
        from itersynth.run.export import export_step  # this needs torch

        return export_step(folder)
    return folder


def base_of(folder: Path, weights: bool = False) -> Path:
    """The model that an adapter is for. Any other checkpoint is its own base."""
    if not (folder / ADAPTER).exists() or any(folder.glob("model*.safetensors")):
        return folder

    try:
        base = _find(str(read_json(folder / ADAPTER).get("base_model_name_or_path")), weights)
    except UserError as error:
        raise UserError(f"{folder / ADAPTER}: base_model_name_or_path is {error}") from None
    if (base / ADAPTER).exists():
        raise UserError(f"{folder} is an adapter for another adapter; merge {base} first")
    return base


def public_name(folder: Path) -> str:
    """A download's name on the hub, which holds on any machine. Any other model's path."""
    if folder.match("models--*/snapshots/*"):
        return folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    return str(folder.resolve())


def model_file(folder: Path, name: str) -> Path:
    """An adapter may bring a tokenizer or a card of its own. What it lacks is its base's."""
    own = (folder / name).exists() and name != "config.json"
    return (folder if own else base_of(folder)) / name


def _find(model: str, weights: bool) -> Path:
    if model == "tiny":
        return TINY
    if Path(model, "final").is_dir() and not Path(model, "config.json").exists():
        raise UserError(f"{model} is a run's folder; its model is {Path(model, 'final')}")
    if Path(model).is_dir():
        return Path(model)
    if model.count("/") != 1 or model.startswith((".", "/")) or Path(model).parent.is_dir():
        raise UserError(f"{model}: no such checkpoint folder")

    if weights:  # they may be 60 GB, so first refuse what we can't run
        from itersynth.files.config import read_config

        read_config(_find(model, weights=False))

    try:
        return _download(model, weights)
    except Exception as error:  # the hub's client raises many kinds, and they mean the same to us
        raise UserError(
            f"{model}: no such folder, and the hub gave: {str(error).splitlines()[0]}"
        ) from None


def read_card(folder: Path) -> dict[str, Any]:
    """Sections of default settings: `all`, and one for each script.

    Other people's checkpoints have none.
    """
    path = model_file(folder, CARD)
    card = read_json(path) if path.exists() else {}
    check_format(card, path)
    for section in sorted(card.keys() - {"format"}):
        if section not in SECTIONS or not isinstance(card[section], dict):
            raise UserError(f"{path}: {section!r} is none of the sections {', '.join(SECTIONS)}")
        for name, value in card[section].items():
            is_piece = name in PIECES and is_own(value)
            if not (is_piece if section == "pieces" else name in ALLOWED):
                raise UserError(f"{path}: a card may not set {name!r}; remove it, and give a flag")
    return card


def checkpoint_behind(model: str, api_model: str) -> str:
    """Servers name a model by its folder.

    If that folder is here too, its card applies to the served model.
    """
    if is_server(model) and api_model and os.path.exists(Path(api_model, CARD)):
        return api_model
    return model


def card_of(model: str) -> dict[str, Any]:
    return read_card(locate(model, weights=False)) if is_checkpoint(model) else {}


def adapter_rank(model: str) -> Any:
    """0 unless the model is a LoRA adapter."""
    path = locate(model, weights=False) / ADAPTER
    return read_json(path).get("r", 8) if path.exists() else 0


def knows_world(model: str, api_model: str) -> bool:
    """The teacher, and any model whose tokens are the generated world's words, as tiny's are."""
    model = checkpoint_behind(model, api_model)
    if not is_checkpoint(model):
        return model == "teacher"
    folder = locate(model, weights=False)
    return read_json(model_file(folder, "tokenizer.json")) == read_json(TINY / "tokenizer.json")


def model_digest(model: str) -> str:
    """Of a checkpoint's config and of the end of each weight file, which any training changes."""
    if not is_checkpoint(model):
        return model
    folder = locate(model)
    base = base_of(folder, weights=True)
    parts = [file_digest(base / "config.json")]
    parts += [file_digest(path) for path in folder.glob(ADAPTER_WEIGHTS)]

    for path in sorted(base.glob("model*.safetensors")):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**20))
            parts.append(file.read().hex())
    return digest(parts)
