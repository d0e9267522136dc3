"""A trained model as a folder that --model, transformers and servers load."""

import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from filelock import FileLock
from torch import Tensor

from itersynth.chat import CHATML, Chat
from itersynth.files.card import (
    ALLOWED,
    CARD,
    PIECES,
    base_of,
    locate,
    model_file,
    public_name,
    read_card,
)
from itersynth.files.config import Config, read_config, rope_settings
from itersynth.files.errors import UserError
from itersynth.files.flags import is_own
from itersynth.files.storage import FORMAT, check_format, read_json, write_json
from itersynth.run.shards import find_damage
from itersynth.weights import Weights, empty_model, write_adapter, write_weights

warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")

TOKENIZER_FILES = """tokenizer.json tokenizer_config.json special_tokens_map.json
    chat_template.jinja generation_config.json""".split()


def export_model(source: Path, folder: Path, weights: Weights, used: dict[str, Any]) -> None:
    """`source` with new float32 weights. bfloat16 would round small updates away."""
    config = read_config(source)
    write_weights(folder, config, weights)

    # Both spellings, so that transformers 4 and 5 each find theirs.
    raw = read_json(model_file(source, "config.json"))
    rope = rope_settings(raw) | {"rope_theta": config.rope_theta}
    raw.update(rope_theta=config.rope_theta, rope_parameters=rope)
    if config.yarn:
        raw["rope_scaling"] = rope
    if config.num_experts:
        raw["num_experts"] = config.num_experts

    write_json(folder / "config.json", raw | {"dtype": "float32", "torch_dtype": "float32"})
    _write_usage(source, folder, used)


def export_adapter(source: Path, folder: Path, weights: Weights, used: dict[str, Any]) -> None:
    config = read_config(source, used["lora_rank"])
    write_adapter(folder, config, weights, public_name(base_of(source)))
    _write_usage(source, folder, used)


def _write_usage(source: Path, folder: Path, used: dict[str, Any]) -> None:
    """The tokenizer, and a card that keeps the source's defaults and the settings `used`."""
    for name in TOKENIZER_FILES:
        if (path := model_file(source, name)).exists():
            shutil.copyfile(path, folder / name)

    card = read_card(source)
    card["format"] = FORMAT
    card.pop("pieces", None)

    for name in [*PIECES, "thinking"]:
        if is_own(used.get(name)):
            card.setdefault("pieces", {})[name] = used[name]
        elif name in ALLOWED:
            card.setdefault("all", {})[name] = used[name]

    write_json(folder / CARD, card)

    # A base model lists only <|endoftext|>, and a server would run on past the <|im_end|> that we
    # train.
    chat = Chat(source, thinking=False)
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    listed = generation.get("eos_token_id") or []
    stops = chat.stops.union([listed] if isinstance(listed, int) else listed)
    write_json(path, generation | {"eos_token_id": [chat.end, *sorted(stops - {chat.end})]})

    # SmolLM2's and Qwen2.5's templates add a system message where there is none, as in brief
    # prompts. We never trained on that.
    if not chat.opening and (used["prompts"] != "full" or not chat.template):
        (folder / "chat_template.jinja").write_text(CHATML)
        if (path := folder / "tokenizer_config.json").exists():
            write_json(path, read_json(path) | {"chat_template": CHATML})


def export_step(checkpoint: Path) -> Path:
    """The model or the adapter of RUN/checkpoints/step-N.

    It is written inside that folder on first use, and is deleted with it.
    """
    folder = checkpoint / "model"
    run = checkpoint.resolve().parent.parent
    if folder.exists():
        return folder

    with FileLock(checkpoint / ".lock"):  # one rank writes; the others wait here, then find it
        if not folder.exists():
            progress = read_json(checkpoint / "progress.json")
            used = read_json(run / "settings.json")["settings"]
            rank = used.get("lora_rank", 0)
            check_format(progress, checkpoint)
            if damage := find_damage(checkpoint):
                raise UserError(f"{checkpoint} is corrupt: {damage}")
            # The config and tokenizer come from any other model of this run.
            source = run / ("adapter" if rank else "final")
            if not source.exists():
                source = locate(progress.get("source", used["model"]))
            scratch = checkpoint / ".model.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            export = export_adapter if rank else export_model
            export(source, scratch, _stored_weights(checkpoint, read_config(source, rank)), used)
            scratch.rename(folder)
    return folder


def _stored_weights(checkpoint: Path, config: Config) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in empty_model(config, config.vocab_size).trained().items():
        whole = torch.empty(parameter.shape)
        try:
            dcp.load({name: whole}, checkpoint_id=checkpoint, no_dist=True)
        except dcp.CheckpointException:
            raise UserError(
                f"{checkpoint}: {name} does not fit the model that it began with"
            ) from None
        yield name, whole
