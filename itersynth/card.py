"""Finding a checkpoint, and its card: the file itersynth.json, which says how the model likes to be run."""

import functools
from pathlib import Path
from typing import Any

from itersynth.errors import UserError
from itersynth.storage import check_format, digest, file_digest, read_json

TINY = Path(__file__).parent / "tiny"
CARD = "itersynth.json"


def is_server(model: str) -> bool:
    return model.startswith(("http://", "https://"))


@functools.cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "*.jinja"]))


def locate(model: str) -> Path:
    """The folder of `tiny`, of a path, or of a hub name, which is downloaded once."""
    if model == "tiny":
        return TINY
    if Path(model, "final").is_dir() and not Path(model, "config.json").exists():
        raise UserError(f"{model} is a run's folder; its model is {Path(model, 'final')}")
    if Path(model).is_dir():
        return Path(model)
    if model.count("/") != 1 or model.startswith((".", "/")) or Path(model).parent.is_dir():
        raise UserError(f"{model}: no such checkpoint folder")
    try:
        return _download(model)
    except Exception as error:  # the hub's client raises many kinds, and they mean the same to us
        raise UserError(f"{model}: no such folder, and the hub gave: {str(error).splitlines()[0]}") from None


def read_card(folder: Path) -> dict[str, Any]:
    """Sections of default settings: `all`, and one for each script. Other people's checkpoints have none."""
    card = read_json(folder / CARD) if (folder / CARD).exists() else {}
    check_format(card, folder / CARD)
    return card


def card_of(model: str) -> dict[str, Any]:
    return {} if is_server(model) or model == "teacher" else read_card(locate(model))


def model_digest(model: str) -> str:
    """Of a checkpoint's config and of the end of each weight file, which any training changes."""
    if is_server(model) or model == "teacher":
        return model
    folder = locate(model)
    parts = [file_digest(folder / "config.json")]
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**20))
            parts.append(file.read().hex())
    return digest(parts)
