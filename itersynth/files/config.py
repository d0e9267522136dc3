"""A model's shape, from its config.json and any adapter's. What we can't run is refused by name."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from itersynth.files.card import ADAPTER, model_file
from itersynth.files.errors import UserError
from itersynth.files.storage import read_json

FAMILIES = ("qwen3", "qwen3_moe", "qwen2", "llama")
LORA_ALPHA = 32  # the same at every rank, so that one learning rate suits them all

# Settings that we have no code for, each with the value at which it does nothing.
PLAIN = {
    "hidden_act": "silu",
    "decoder_sparse_step": 1,
    "partial_rotary_factor": 1,
    "truncate": True,
    "attention_bias": False,
    "mlp_bias": False,
    "mlp_only_layers": [],
    "use_sliding_window": False,
    "rope_interleaved": False,
    "quantization_config": None,
    "mscale": None,
}
# PEFT has a setting for each variant of LoRA, and gains more. Only these may be switched on.
LORA_SETTINGS = """r lora_alpha use_rslora lora_dropout base_model_name_or_path task_type
    target_modules exclude_modules layers_to_transform layers_pattern inference_mode auto_mapping
    peft_version megatron_core qalora_group_size""".split()
PLAIN_LORA: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian"],
}


class Yarn(NamedTuple):
    factor: float
    window: int  # the one that the model was trained at
    fast: float  # turns in that window above which a pair of channels keeps its frequency,
    slow: float  # and below which it is slowed by the whole factor
    gain: float


@dataclass(frozen=True)
class Config:
    """Named as in a checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of the MLP, or of one expert
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_position_embeddings: int
    tie_word_embeddings: bool
    qk_norm: bool
    qkv_bias: bool = False
    yarn: Yarn | None = None
    num_experts: int = 0
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = False
    lora_rank: int = 0
    lora_scale: float = 0

    @property
    def activations(self) -> int:
        """The numbers that one layer computes for one token, and keeps for a backward pass."""
        heads = 4 * self.num_attention_heads + 4 * self.num_key_value_heads
        mlp = 3 * self.intermediate_size
        if self.num_experts:  # each chosen expert has its own input and output too
            mlp = self.num_experts_per_tok * (mlp + 2 * self.hidden_size)
        return 4 * self.hidden_size + heads * self.head_dim + mlp


def read_config(folder: Path, lora_rank: int = 0) -> Config:
    """With the folder's own adapter, if it holds one, or else a new one of `lora_rank`."""
    scale = LORA_ALPHA / max(1, lora_rank)
    if (folder / ADAPTER).exists():
        lora_rank, scale = _adapter(folder / ADAPTER)

    path = model_file(folder, "config.json")
    try:
        config = _base(read_json(path), path)
    except KeyError as error:
        raise UserError(f"{path}: {error} is missing") from None

    if config.num_experts and lora_rank % 8:  # grouped products need rows of 16 bytes
        raise UserError(f"a mixture of experts needs a LoRA rank that 8 divides, not {lora_rank}")
    return replace(config, lora_rank=lora_rank, lora_scale=scale)


def rope_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """As transformers 4 spells them, or as 5 does."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    return {"rope_type": rope.get("type", "default")} | rope


def _base(raw: dict[str, Any], path: Path) -> Config:
    if (family := raw.get("model_type")) not in FAMILIES:
        raise UserError(
            f"{path}: {family} is not supported, only Qwen3, Qwen3-MoE, Qwen2.5 and SmolLM2. "
            "Outside training, serve it and give the server's URL"
        )

    raw = {name: value for name, value in (raw | rope_settings(raw)).items() if value is not None}
    if raw["rope_type"] not in ("default", "yarn"):
        raise UserError(f"{path}: RoPE type {raw['rope_type']} is not supported")
    for name, plain in PLAIN.items():
        if raw.get(name, plain) != plain:
            raise UserError(f"{path}: {name} = {raw[name]!r:.60} is not supported")

    heads = raw["num_attention_heads"]
    raw.setdefault("num_key_value_heads", heads)
    raw.setdefault("tie_word_embeddings", False)
    raw.setdefault("head_dim", raw["hidden_size"] // heads)
    raw["qk_norm"] = family.startswith("qwen3")
    raw["qkv_bias"] = family == "qwen2"  # which its config does not say

    if family == "qwen3_moe":
        raw["num_experts"] = raw.get("num_local_experts") or raw["num_experts"]
        raw["intermediate_size"] = raw["moe_intermediate_size"]
        raw.setdefault("num_experts_per_tok", 8)

    raw["yarn"] = None
    if raw["rope_type"] == "yarn":
        factor = raw["factor"]
        window = raw.get("original_max_position_embeddings", raw["max_position_embeddings"])
        gain = raw.get("attention_factor", 1 + 0.1 * math.log(max(1, factor)))
        raw["yarn"] = Yarn(factor, window, raw.get("beta_fast", 32), raw.get("beta_slow", 1), gain)
        raw["max_position_embeddings"] = max(raw["max_position_embeddings"], int(factor * window))

    values = vars(Config) | raw  # a dataclass keeps its defaults as attributes
    return Config(**{name: values[name] for name in Config.__annotations__})


def _adapter(path: Path) -> tuple[int, float]:
    """Its rank and its scale."""
    raw = read_json(path)
    for name, value in raw.items():
        if value and name not in LORA_SETTINGS and value not in PLAIN_LORA.get(name, []):
            raise UserError(
                f"{path}: {name} = {value!r:.60} is not supported, only plain LoRA; "
                "merge it first, with PEFT's merge_and_unload"
            )

    r = raw.get("r", 8)
    alpha = raw.get("lora_alpha", 8)
    if not (isinstance(r, int) and r > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{path}: r must be a whole number above 0, and lora_alpha a number")
    return r, alpha / (math.sqrt(r) if raw.get("use_rslora") else r)
