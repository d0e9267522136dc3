"""A tiny mixture of experts: the bundled model, with each MLP copied into several experts.

    python -m experiments.make_moe --out runs/tiny-moe

The router is random. The copies are equal, so at first it computes what the bundled model does.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from itersynth.files.card import TINY
from itersynth.files.config import read_config
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import read_json, write_json
from itersynth.weights import empty_model, read_weights, write_weights


@dataclass(frozen=True, kw_only=True)
class MoEFlags:
    out: str = flag("runs/tiny-moe", "the folder to write")
    experts: int = flag(8, "in each layer", low=2)
    chosen: int = flag(2, "experts for each token", low=1)


def make_moe(settings: MoEFlags) -> Path:
    out = Path(shutil.copytree(TINY, settings.out, dirs_exist_ok=True))
    raw = read_json(TINY / "config.json")
    raw.update(model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], norm_topk_prob=True)
    raw.update(num_experts=settings.experts, num_experts_per_tok=settings.chosen)
    write_json(out / "config.json", raw | {"moe_intermediate_size": raw["intermediate_size"]})

    config = read_config(out)
    dense = dict(read_weights(TINY, empty_model(read_config(TINY), 1)))
    generator = torch.Generator().manual_seed(0)

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in empty_model(config, 1).named_parameters():
            if name in dense:
                yield name, dense[name].expand(parameter.shape)
            else:
                yield name, 0.1 * torch.randn(parameter.shape, generator=generator)

    write_weights(out, config, weights())
    return out


if __name__ == "__main__":
    run_script(lambda: print(make_moe(MoEFlags(**parse_flags(MoEFlags, __doc__)))))
