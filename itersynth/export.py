"""A trained model as a folder that --model, transformers and servers load."""

import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from filelock import FileLock
from torch import Tensor

from itersynth.card import CARD, locate, read_card
from itersynth.chat import CHATML, Chat
from itersynth.errors import UserError
from itersynth.shards import find_damage
from itersynth.storage import FORMAT, check_format, read_json, write_json
from itersynth.weights import empty_model, export, read_config

warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")


def write_model(source: Path, folder: Path, weights: Iterable[tuple[str, Tensor]], run: Mapping[str, Any]) -> None:
    """`source` with new weights. The card keeps the source's defaults, and how the `run` prompted the model."""
    export(source, folder, weights)
    card = read_card(source)
    remembers = {name: run[name] for name in ("agent", "prompts", "thinking")}
    write_json(folder / CARD, card | {"format": FORMAT, "all": card.get("all", {}) | remembers})

    # A base model lists only <|endoftext|>, and a server would run on past the <|im_end|> that we train.
    chat, path = Chat(source, thinking=False), folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    write_json(path, generation | {"eos_token_id": [chat.end, *chat.stops - {chat.end}]})

    # SmolLM2's template adds a system message where there is none, as in brief prompts. We never trained on that.
    if not chat.opening and (run["prompts"] == "brief" or not chat.template):
        (folder / "chat_template.jinja").write_text(CHATML)
        if (path := folder / "tokenizer_config.json").exists():
            write_json(path, read_json(path) | {"chat_template": CHATML})


def export_step(checkpoint: Path) -> Path:
    """The model of RUN/checkpoints/step-N. It is written inside that folder on first use, and is deleted with it."""
    folder, run = checkpoint / "model", checkpoint.resolve().parent.parent
    if folder.exists():
        return folder
    with FileLock(checkpoint / ".lock"):  # one rank writes; the others wait here, then find it
        if not folder.exists():
            progress, settings = read_json(checkpoint / "progress.json"), read_json(run / "settings.json")["settings"]
            check_format(progress, checkpoint)
            if damage := find_damage(checkpoint):
                raise UserError(f"{checkpoint} is corrupt: {damage}")
            # The config and tokenizer come from any other model of this run.
            source = run / "final" if (run / "final").exists() else locate(progress.get("source", settings["model"]))
            scratch = checkpoint / ".model.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            write_model(source, scratch, _stored_weights(checkpoint, source), settings)
            scratch.rename(folder)
    return folder


def _stored_weights(checkpoint: Path, source: Path) -> Iterator[tuple[str, Tensor]]:
    config = read_config(source)
    for name, parameter in empty_model(config, config.vocab_size).named_parameters():
        whole = torch.empty(parameter.shape)
        try:
            dcp.load({name: whole}, checkpoint_id=checkpoint, no_dist=True)
        except dcp.CheckpointException:
            raise UserError(f"{checkpoint}: {name} does not fit the model in {source}") from None
        yield name, whole
