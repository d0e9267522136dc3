"""How often a mixture's sampler and trainer choose other experts, in bfloat16.

python -m benchmarks.routing [MODEL]     (without one, random weights in Qwen3-30B-A3B's layers)
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks.workload import random_qwen3
from itersynth import moe
from itersynth.chat import Chat
from itersynth.distributed import local_device
from itersynth.episode import Message
from itersynth.files.card import locate
from itersynth.files.config import Config
from itersynth.model import Fast
from itersynth.packing import Batch, Sample
from itersynth.policy import Sampling
from itersynth.questions import load_questions
from itersynth.sampler import Request, Sampler
from itersynth.settings import Settings
from itersynth.trainer import batch_logprobs
from itersynth.weights import load_model

ROWS = 16
REPLY = 17  # tokens; the first comes from the prefill, and is left out


@torch.no_grad()
def measure(folder: Path) -> None:
    Fast.enabled = False  # a graph would hide the choices
    chat = Chat(folder, thinking=False)
    sampling, training = (
        load_model(folder, chat.vocabulary, torch.bfloat16, local_device()) for _ in range(2)
    )
    layers = training.config.num_hidden_layers
    questions = load_questions(Settings(limit=8 * ROWS), "test")
    prompts = [chat.prompt([Message("user", f"Question: {q.text}")]) for q in questions]

    choices: list[Tensor] = []
    route = moe.route

    def noted(logits: Tensor, config: Config) -> tuple[Tensor, Tensor]:
        chosen, gates = route(logits, config)
        choices.append(chosen)
        return chosen, gates

    differences = []
    gaps = []
    for start in range(0, len(prompts), ROWS):
        requests = [Request(p, REPLY, start + i) for i, p in enumerate(prompts[start:][:ROWS])]
        with mock.patch.object(moe, "route", noted):
            choices.clear()
            Sampler(sampling, Sampling(), (), 256, 1).generate(requests)
            # [step, layer, row, k] → [layer, row, step, k]
            sampled = torch.stack(choices[layers:]).unflatten(0, (-1, layers)).permute(1, 2, 0, 3)

            choices.clear()
            samples = [Sample(r.prompt, r.response, 1.0, r.logprobs) for r in requests]
            batch = Batch(samples, local_device())
            logprobs, _ = batch_logprobs(training, batch, 1.0)
            trained = torch.stack(choices)[:, batch.predictors.view(ROWS, REPLY)[:, 1:]]

        differences.append((sampled[..., None] != trained[..., None, :]).all(-1).flatten(1, 2))
        gaps.append((logprobs - batch.sampler_logprobs).abs())

    differs = torch.cat(differences, 1)  # [layer, token, k]
    print(
        f"Of {differs.shape[1]:,} tokens, {differs.any(2).any(0).float().mean():.1%} meet another "
        f"expert in some layer; {differs.float().mean():.2%} of all choices differ. "
        f"The mean gap in log π is {torch.cat(gaps).mean():.4f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(locate(sys.argv[1]) if sys.argv[1:] else random_qwen3("moe", Path(scratch)))
