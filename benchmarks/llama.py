"""llama.cpp on the same work, through its C interface. It needs pip install ".[llama]", which
compiles it for this processor.
"""

import os.path
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
import torch

from benchmarks.workload import Row, clock, warm_up_rows
from itersynth.attention import Span, SpanAttention
from itersynth.chat import Chat
from itersynth.model import Model
from itersynth.weights import load_model

BATCH = 4096


def write_gguf(model: Model, path: Path) -> None:
    """The same weights, as llama.cpp's own converter lays them out, but with no tokenizer."""
    c = model.config
    writer = gguf.GGUFWriter(path, "qwen3" if c.qk_norm else "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    writer.add_rope_freq_base(c.rope_theta)

    def add(name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        if tensor.ndim == 1 or tensor.dtype == torch.float32:
            return writer.add_tensor(f"{name}.weight", tensor.float().numpy())
        raw = tensor.contiguous().view(torch.uint8).numpy()
        writer.add_tensor(f"{name}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)

    def paired(weight: torch.Tensor) -> torch.Tensor:
        """For Llama's architecture, its RoPE pairs neighbouring channels."""
        halves = weight.view(-1, 2, c.head_dim // 2, c.hidden_size)
        return weight if c.qk_norm else halves.transpose(1, 2).reshape(weight.shape)

    add("token_embd", model.embedding)
    add("output_norm", model.norm.weight)
    add("output", model.head)
    layer: Any
    for i, layer in enumerate(model.layers):
        q, k, v = layer.qkv.weight.split([heads * c.head_dim for heads in layer.heads])
        gate, up = layer.gate_up.weight.chunk(2)
        tensors = {
            "attn_norm": layer.attention_norm.weight,
            "attn_q": paired(q),
            "attn_k": paired(k),
            "attn_v": v,
            "attn_q_norm": layer.q_gain,
            "attn_k_norm": layer.k_gain,
            "attn_output": layer.out.weight,
            "ffn_norm": layer.mlp_norm.weight,
            "ffn_gate": gate,
            "ffn_up": up,
            "ffn_down": layer.down.weight,
        }
        for name, tensor in tensors.items():
            add(f"blk.{i}.{name}", tensor)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Context:
    """One sequence for each row, which keeps its keys and values from wave to wave."""

    def __init__(self, model: Any, rows: int, window: int, flash: bool, unified: bool) -> None:
        options = llama.llama_context_default_params()
        options.n_ctx = rows * window
        options.n_batch = BATCH
        options.n_seq_max = rows
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash)
        options.kv_unified = unified
        self.context: Any = llama.llama_init_from_model(model, options)
        self.memory: Any = llama.llama_get_memory(self.context)
        self.batch = llama.llama_batch_init(BATCH, 0, 1)
        self.sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(self.sampler, llama.llama_sampler_init_dist(0))
        self.held: list[list[int]] = [[] for _ in range(rows)]

    def decode(self, fresh: Sequence[tuple[int, list[int]]]) -> list[int]:
        """Append tokens to these sequences, and draw the next one for each."""
        batch = self.batch
        batch.n_tokens = 0
        last = []
        for row, tokens in fresh:
            for token in tokens:
                i = batch.n_tokens
                batch.token[i] = token
                batch.pos[i] = len(self.held[row])
                batch.n_seq_id[i] = 1
                batch.seq_id[i][0] = row
                batch.logits[i] = False
                batch.n_tokens += 1
                self.held[row].append(token)
            batch.logits[i] = True
            last.append(i)
        assert llama.llama_decode(self.context, batch) == 0
        return [llama.llama_sampler_sample(self.sampler, self.context, i) for i in last]

    def prefill(self, row: int, prompt: list[int]) -> int:
        """Start from the longest beginning that any sequence holds."""
        common = [len(os.path.commonprefix([held, prompt[:-1]])) for held in self.held]
        kept = max(common)
        if common[row] < kept:
            llama.llama_memory_seq_rm(self.memory, row, -1, -1)
            llama.llama_memory_seq_cp(self.memory, common.index(kept), row, -1, -1)
        llama.llama_memory_seq_rm(self.memory, row, kept, -1)
        self.held[row] = prompt[:kept]
        return self.decode([(row, prompt[kept:])])[0]

    def generate(self, wave: list[Row]) -> None:
        drawn = {i: self.prefill(i, row.prompt) for i, row in enumerate(wave)}
        for count in range(1, max(len(row.response) for row in wave)):
            live = [i for i, row in enumerate(wave) if count < len(row.response)]
            drawn = dict(zip(live, self.decode([(i, [drawn[i]]) for i in live]), strict=True))


def _check_same_model(context: Context, model: Model) -> None:
    """A converter with a fault could make the peer's work another one."""
    tokens = torch.arange(1000, 1040)
    context.prefill(0, tokens.tolist())
    theirs = llama.llama_get_logits_ith(context.context, -1)[: model.vocabulary]
    attention = SpanAttention(
        [Span(np.arange(40), 40)], model.config.num_key_value_heads, tokens.device
    )
    ours = model(tokens, torch.arange(40), attention, lambda states, head: head(states[-1:]))[0]
    assert np.corrcoef(ours.numpy(), theirs)[0, 1] > 0.99


@llama.llama_log_callback
def _quiet(level: int, text: bytes, data: Any) -> None:
    pass


def sampler(folder: Path, waves: list[list[Row]], dtype: str, attention: str, cache: str) -> float:
    llama.llama_log_set(_quiet, None)
    llama.llama_backend_init()
    model = load_model(folder, Chat(folder).vocabulary, getattr(torch, dtype), torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.gguf")
        write_gguf(model, path)
        theirs = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())

    window = max(len(row.prompt + row.response) for wave in waves for row in wave)
    context = Context(theirs, len(waves[0]), window, attention == "flash", cache == "one cache")
    _check_same_model(context, model)
    del model
    context.generate(warm_up_rows(waves[0]))
    return sum(clock(partial(context.generate, wave)) for wave in waves)
