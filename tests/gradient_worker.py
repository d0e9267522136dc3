"""Run by torchrun for test_trainer.py: raw gradients of each case, on any number of ranks."""

import random
import sys
from pathlib import Path

import torch

from itersynth.distributed import Ranks
from itersynth.packing import Sample
from itersynth.settings import TrainFlags, resolve
from itersynth.trainer import Trainer

TEMPERATURE = 0.6
# loss, β, token budget, and which samples. With the budget at 64, long ones go alone and are
# recomputed.
CASES = [
    ("sft", 0, 4096, 9),
    ("grpo", 0, 64, 9),
    ("grpo", 0, 4096, 1),
    ("gspo", 0, 200, 9),
    ("grpo", 0.3, 64, 9),
]


def samples(count, loss):
    """Responses of 3 and 300 tokens, shared beginnings, a twin, one inside another, and an
    advantage of 0.
    """
    if count < 0:
        return [Sample([5], [6, 7], 1.0, [-7.0, -7.0])]
    rng = random.Random(0)
    a, b = ([rng.randrange(450) for _ in range(400)] for _ in "ab")
    pairs = [
        (a[:20], b[:3]),
        (a[:20], b[:300]),
        (a[:20], b[:3]),
        (a[:30], a[:9]),
        (b[:1], a[:1]),
        (a[:10], a[10:25]),
    ]
    pairs += [(b[:300], a[:5]), (b[:50], a[:7]), (a[:20] + b[:2], a[:260])]
    advantages = [1.0] * 9 if loss == "sft" else [1.0, -0.5, 0.25, 0.0, 2.0, -1.0, 0.5, -2.0, 1.5]
    return [
        Sample(prompt, response, advantage, [rng.uniform(-9, -6) for _ in response])
        for (prompt, response), advantage in zip(pairs, advantages, strict=True)
    ][:count]


def cases(folder):
    """All for the dense model. For the others, one that recomputes and one that leaves a rank idle
    and most experts unused.
    """
    return CASES if "qwen3" in Path(folder).name else [CASES[1], ("grpo", 0, 4096, -1)]


def gradients(folder, ranks):
    results = []
    for loss, kl, budget, count in cases(folder):
        given = dict(model=folder, micro_batch_tokens=budget, dtype="float32")
        settings = resolve(TrainFlags, given, "test")
        trainer = Trainer(settings, ranks, loss, TEMPERATURE, kl)
        if kl:
            with torch.no_grad():
                trainer.reference.norm.weight.mul_(0.9)
        batch = samples(count, loss)
        trainer.backward(batch, trainer.micro_batches(batch))
        results.append(
            {name: p.grad.full_tensor().cpu() for name, p in trainer.model.trained().items()}
        )
    return results


if __name__ == "__main__":
    ranks = Ranks()
    results = [gradients(folder, ranks) for folder in sys.argv[2:]]
    ranks.on_rank_zero(lambda: torch.save(results, sys.argv[1]))
