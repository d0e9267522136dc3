"""transformers and TRL on the same work, in each of several settings. run.py compares with the
fastest.
"""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback
from transformers.generation import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

from benchmarks import ours
from benchmarks.workload import Row, clock, now, warm_up_rows
from itersynth.chat import Chat
from itersynth.distributed import local_device
from itersynth.episode import Message, Turn
from itersynth.files.card import TINY

EOS = 2  # in SmolLM2 and in our random checkpoints
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}
PAGED = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 512}


def _load(folder: Path, dtype: str, attention: str = "sdpa") -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention
    ).to(local_device())


def _padded(sequences: list[list[int]], side: str = "left") -> dict[str, torch.Tensor]:
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    ids = [torch.tensor(sequence, device=local_device()) for sequence in sequences]
    return {"input_ids": pad(ids), "attention_mask": pad([torch.ones_like(row) for row in ids])}


def _sorted_batches(work: list[Row], size: int) -> list[list[Row]]:
    work = sorted(work, key=lambda row: (len(row.prompt), len(row.response)))
    return [work[i : i + size] for i in range(0, len(work), size)]


def _stop_at(work: list[Row]) -> list[Callable[..., torch.Tensor]]:
    """Make each row draw its stop token at its own length, and not before."""
    lengths = torch.tensor([len(row.response) for row in work], device=local_device())
    drawn = iter(range(1, 10**6))

    def process(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, EOS] = torch.where(lengths <= next(drawn), 1e4, -1e4)
        return scores

    return [process]


def _paged_lengths(work: list[Row]) -> AbstractContextManager[Any]:
    """The same for continuous batching, whose requests each take a length."""
    lengths: dict[tuple[int, ...], list[int]] = {}
    add = ContinuousBatchingManager.add_request
    for row in work:
        lengths.setdefault(tuple(row.prompt), []).append(len(row.response))

    def add_request(self: Any, input_ids: list[int], **options: Any) -> Any:
        return add(
            self,
            input_ids,
            **options | {"max_new_tokens": lengths[tuple(input_ids)].pop(), "eos_token_id": -1},
        )

    return mock.patch.object(ContinuousBatchingManager, "add_request", add_request)


def sampler(folder: Path, work: list[Row], dtype: str, how: str) -> float:
    model = _load(folder, dtype, "eager" if "eager" in how else "sdpa")
    if "looping" in how:
        model.set_experts_implementation("eager")

    @torch.no_grad()
    def generate(rows: list[Row]) -> None:
        if how == "continuous batching":
            config = GenerationConfig(max_new_tokens=100, **SAMPLING)
            with _paged_lengths(rows):
                prompts = [row.prompt for row in rows]
                done = model.generate_batch(
                    prompts, config, ContinuousBatchingConfig(**PAGED), progress_bar=False
                )
            assert sum(len(out.generated_tokens) for out in done.values()) == sum(
                len(row.response) for row in rows
            )
            return
        for batch in _sorted_batches(rows, len(rows) if "one batch" in how else 8):
            inputs = _padded([row.prompt for row in batch])
            model.generate(
                **inputs,
                max_new_tokens=100,
                eos_token_id=EOS,
                logits_processor=_stop_at(batch),
                **SAMPLING,
            )

    generate(warm_up_rows(work))
    return clock(lambda: generate(work))


def update(folder: Path, work: list[Row], dtype: str, weights: str, size: int) -> float:
    """Length-sorted micro-batches, logits for the responses alone, and fused AdamW."""
    model = _load(folder, weights).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def learn(rows: list[Row]) -> None:
        for batch in _sorted_batches(rows, size):
            # Padding on the right needs no mask, so attention stays on its fast causal path.
            ids = _padded([row.prompt + row.response for row in batch], "right")["input_ids"]
            labels = _padded([[0] * len(row.prompt) + row.response for row in batch], "right")[
                "input_ids"
            ]
            kept = ids.shape[1] - min(len(row.prompt) for row in batch)
            with torch.autocast(ids.device.type, torch.bfloat16, enabled=dtype != weights):
                logits = model(ids[:, :-1], logits_to_keep=kept, use_cache=False).logits
            targets = labels[:, -kept:].flatten()
            torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), targets, ignore_index=0
            ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    learn(warm_up_rows(work))
    return clock(lambda: learn(work))


def step(
    folder: Path,
    work: list[Row],
    dtype: str,
    weights: str,
    size: int,
    paged: bool,
    lora_rank: int = 0,
) -> float:
    """GRPOTrainer's second step; its first is the warm-up."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    phases = [warm_up_rows(work), work]
    ends: list[float] = []

    class Trainer(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids: Any, *arguments: Any) -> Any:
            rows = phases[len(ends)]
            # Our very tokens, which no text need encode to.
            prompt_ids[:] = [row.prompt for row in rows]
            generate = partial(self.model.generate, logits_processor=_stop_at(rows))
            with mock.patch.object(self.model, "generate", generate), _paged_lengths(rows):
                result = super()._generate_single_turn(prompt_ids, *arguments)
            assert sum(map(len, result[0])) == sum(len(row.response) for row in rows)
            return result

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            ends.append(now())

    def reward(completions: list[str], **rest: Any) -> list[float]:
        return [float(i % 2) for i in range(len(completions))]

    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            max_steps=2,
            num_generations=8,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=len(work) // size,
            max_completion_length=100,
            beta=0.0,
            gradient_checkpointing=False,
            bf16=dtype != weights,
            use_cpu=not torch.cuda.is_available(),
            pad_to_multiple_of=None,
            use_transformers_continuous_batching=paged,
            transformers_continuous_batching_config=PAGED,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"prompt": ["?"] * (2 * len(work) // 8)})
        adapters = LoraConfig(task_type="CAUSAL_LM", r=lora_rank or 1, target_modules="all-linear")
        tokenizer = AutoTokenizer.from_pretrained(folder)
        Trainer(
            _load(folder, weights),
            reward,
            config,
            data,
            processing_class=tokenizer,
            callbacks=[Clock()],
            peft_config=adapters if lora_rank else None,
        ).train()
    return ends[1] - ends[0]


class Lockstep:
    """`generate` as a policy: every turn that is waiting goes in one batch, or in length-sorted
    ones.
    """

    window = 1024

    def __init__(self, size: int) -> None:
        self.model = _load(TINY, "float32")
        self.chat = Chat(TINY)
        self.size = size
        self.waiting: list[tuple[Turn, int]] = []

    def count(self, messages: list[Message]) -> int:
        return len(self.chat.prompt(messages))

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        turn.prompt_ids = self.chat.prompt(turn.messages)
        self.waiting.append((turn, max_tokens))
        await asyncio.sleep(0)  # the other episodes join
        waiting = []
        if not turn.response_ids:  # the first to wake generates for all
            waiting = sorted(self.waiting, key=lambda item: len(item[0].prompt_ids))
            self.waiting = []
        for i in range(0, len(waiting), self.size):
            batch = [turn for turn, _ in waiting[i : i + self.size]]
            inputs = _padded([turn.prompt_ids for turn in batch])
            drawn = self.model.generate(
                **inputs, max_new_tokens=max_tokens, eos_token_id=EOS, **SAMPLING
            )
            for member, ids in zip(
                batch, drawn[:, inputs["input_ids"].shape[1] :].tolist(), strict=True
            ):
                member.response_ids = ids[: ids.index(EOS) + 1] if EOS in ids else ids
        turn.response = self.chat.decode(turn.response_ids)
        turn.response_tokens = len(turn.response_ids)
        return turn.response_ids[-1] == EOS


def episodes(size: int) -> tuple[float, int]:
    return ours.episodes(lambda runner: Lockstep(size))
