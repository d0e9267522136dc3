"""Checkpoints in Hugging Face's layout, and adapters in PEFT's, a tensor at a time."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from itersynth.files.card import ADAPTER, ADAPTER_WEIGHTS, base_of
from itersynth.files.config import Config, read_config
from itersynth.files.errors import UserError
from itersynth.files.storage import atomic, read_json, write_json
from itersynth.lora import is_adapter, untrained
from itersynth.model import Model

Weights = Iterable[tuple[str, Tensor]]

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2**30

# Our parameter → the stored tensors that are stacked to make it.
STORED_AS = {
    "embedding": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_gain": ["self_attn.q_norm"],
    "k_gain": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "router": ["mlp.gate"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def stored_parts(name: str, tensor: Tensor, config: Config) -> dict[str, Tensor]:
    """The tensors that a parameter is stored as, each a view of it."""
    if name.rpartition(".")[2] in STORED_AS:
        name += ".weight"
    *layer, part, kind = name.split(".")
    prefix = "model.{}.{}.".format(*layer) if layer else ""
    if is_adapter(name):
        prefix = "base_model.model." + prefix
        kind += ".weight"
    names = [f"{prefix}{stored}.{kind}" for stored in STORED_AS[part]]

    if tensor.ndim == 3:  # each expert's matrices are stored by themselves
        return {
            stored.replace(".mlp.", f".mlp.experts.{i}."): view
            for i, expert in enumerate(tensor)
            for stored, view in zip(names, expert.chunk(len(names)), strict=True)
        }

    views = tensor.chunk(len(names))
    if part == "qkv" and "lora_A" not in kind:
        kv = config.num_key_value_heads * config.head_dim
        views = tensor.split([len(tensor) - 2 * kv, kv, kv])
    return dict(zip(names, views, strict=True))


def weight_files(folder: Path) -> list[Path]:
    index = read_json(folder / INDEX) if (folder / INDEX).exists() else {}
    names = sorted(set(index.get("weight_map", {}).values()))
    return [folder / name for name in names or ["model.safetensors"]]


def empty_model(config: Config, vocabulary: int) -> Model:
    """Shapes without storage."""
    with torch.device("meta"):
        return Model(config, vocabulary)


class Stored:
    """The tensors in some files, which are taken out one by one."""

    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self.folder = folder
        self.left: dict[str, Path] = {}
        self.open = functools.cache(lambda path: safe_open(path, "pt"))
        for path in paths:
            try:
                self.left |= dict.fromkeys(self.open(path).keys(), path)
            except (SafetensorError, FileNotFoundError) as error:
                raise UserError(f"{path} is missing or corrupt: {error}") from None

    def take(self, name: str, shape: torch.Size) -> Tensor:
        if name not in self.left:
            raise UserError(f"{self.folder}: the checkpoint has no {name}")
        tensor = self.open(self.left.pop(name)).get_tensor(name)
        if tensor.shape != shape:
            raise UserError(f"{self.folder}: the shape of {name} does not fit its config")
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise UserError(f"{self.folder}: {name} is corrupt: it holds NaN or infinity")
        return tensor

    def check_empty(self) -> None:
        for name in sorted(self.left):
            raise UserError(f"{self.folder}: we have no place for {name} in a model of its config")


def read_weights(folder: Path, model: Model, seed: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each parameter in turn, in its stored dtype: the whole model is never held."""
    if model.vocabulary > model.config.vocab_size:
        raise UserError(f"{folder}: the tokenizer has more entries than the model's vocab_size")
    yield from read_adapter(folder, model, seed)
    yield from read_base(base_of(folder, weights=True), model)


def read_base(folder: Path, model: Model) -> Iterator[tuple[str, Tensor]]:
    stored = Stored(folder, weight_files(folder))
    for name, parameter in list(model.named_parameters()):
        if is_adapter(name):
            continue
        shape = parameter.shape

        # transformers 5 can store a layer's experts stacked, just as we hold them.
        layer, _, matrix = name.removesuffix(".weight").rpartition(".")
        stacked = f"model.{layer}.mlp.experts.{matrix}_proj"
        if stacked in stored.left:
            whole = stored.take(stacked, shape)
        else:
            parts = stored_parts(name, torch.empty(shape, device="meta"), model.config)
            whole = torch.cat([stored.take(key, part.shape) for key, part in parts.items()])

        # A tied head may be stored as well.
        if name == "embedding" and model.head is None and "lm_head.weight" in stored.left:
            if not torch.equal(stored.take("lm_head.weight", shape), whole):
                raise UserError(f"{folder}: the head is its own; set tie_word_embeddings to false")
        stored.open.cache_clear()  # an open file keeps all that was read of it in memory
        yield name, whole.view(shape)
    stored.check_empty()


def read_adapter(folder: Path, model: Model, seed: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The folder's adapter. Where it has none for a projection, an untrained one."""
    stored = Stored(folder, [folder / ADAPTER_WEIGHTS] * (folder / ADAPTER).exists())
    adapted = {name.partition(".lora_")[0] for name in stored.left}
    generator = torch.Generator().manual_seed(seed)

    for name, parameter in list(model.named_parameters()):
        if is_adapter(name):
            whole = untrained(name, parameter.shape, generator)
            for key, part in stored_parts(name, whole, model.config).items():
                if key.partition(".lora_")[0] in adapted:
                    part.copy_(stored.take(key, part.shape))
            yield name, whole
    stored.check_empty()


def read_merged(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """The float32 weights of a model that computes what this adapter and its base do."""
    config = read_config(folder)
    model = empty_model(config, 1)
    adapter = dict(read_adapter(folder, model))
    for name, weight in read_base(base_of(folder, weights=True), model):
        module = name.removesuffix(".weight")
        if f"{module}.lora_A" in adapter:
            A = adapter[f"{module}.lora_A"]
            B = adapter[f"{module}.lora_B"]
            weight = weight + model.get_submodule(module).update(A, B)  # type: ignore[operator]
        yield name, weight.float()


def frozen_model(config: Config, vocabulary: int, weights: Weights) -> Model:
    """A whole model to sample from, made of these very tensors."""
    model = empty_model(config, vocabulary).requires_grad_(False)
    model.load_state_dict(dict(weights), assign=True)
    return model


def load_model(folder: Path, vocabulary: int, dtype: torch.dtype, device: torch.device) -> Model:
    config = read_config(folder)
    weights = read_weights(folder, empty_model(config, vocabulary))
    moved = ((name, tensor.to(device, dtype)) for name, tensor in weights)
    return frozen_model(config, vocabulary, moved)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    with atomic(path) as scratch:
        try:
            save_file(tensors, scratch, metadata={"format": "pt"})
            # Safetensors makes it private, whatever the umask.
            scratch.chmod(path.parent.stat().st_mode & 0o666)
        except SafetensorError as error:
            raise UserError(f"could not write {path}: {error}") from None


def _as_stored(name: str, tensor: Tensor, config: Config) -> dict[str, Tensor]:
    parts = stored_parts(name, tensor, config)
    return {stored: part.to("cpu", copy=True) for stored, part in parts.items()}


def write_weights(folder: Path, config: Config, weights: Weights) -> None:
    """Write safetensors, holding one shard at a time."""
    shard: dict[str, Tensor] = {}
    weight_map: dict[str, str] = {}

    def flush() -> None:
        name = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
        _save(shard, folder / name)
        weight_map.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in weights:
        if sum(part.nbytes for part in shard.values()) >= SHARD_BYTES:
            flush()
        shard |= _as_stored(name, tensor, config)

    if weight_map:
        flush()
        write_json(folder / INDEX, {"metadata": {}, "weight_map": weight_map})
    else:
        _save(shard, folder / "model.safetensors")


def write_adapter(folder: Path, config: Config, weights: Weights, base: str) -> None:
    """What PEFT loads onto the model named `base`."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in weights:
        tensors |= _as_stored(name, tensor, config)
    _save(tensors, folder / ADAPTER_WEIGHTS)

    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.lora_rank,
        "lora_alpha": config.lora_scale * config.lora_rank,
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
    }
    write_json(folder / ADAPTER, settings)
