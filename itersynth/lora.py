"""A projection, and LoRA: the matrix W stays frozen, and a product of two thin ones is learned.

Shapes: T tokens, E experts, r the rank.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itersynth.devices.cpu import linear
from itersynth.files.config import Config


class Projection(nn.Module):
    """Several matrices that read one input, such as q, k and v. One wide product beats three."""

    def __init__(
        self, config: Config, inputs: int, outputs: list[int], E: int = 0, bias: bool = False
    ) -> None:
        super().__init__()
        self.outputs = outputs
        self.scale = config.lora_scale
        r = config.lora_rank

        def matrix(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty((E, rows, columns) if E else (rows, columns)))

        self.weight = matrix(sum(outputs), inputs)
        self.bias = nn.Parameter(torch.zeros(sum(outputs))) if bias else None
        # Each of the matrices has an A and a B of its own, which are stacked as they are.
        self.lora_A = matrix(r * len(outputs), inputs) if r else None
        self.lora_B = matrix(sum(outputs), r) if r else None

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """For experts, x is sorted by expert, and `ends` says where each one's rows end."""
        if self.lora_A is None or self.lora_B is None:
            return product(x, self.weight, ends, self.bias)

        # LoRA:  y = W x + (α / r) · B A x
        # The sampler runs this too. Merged into a bfloat16 W, a small B A would be rounded away.
        Axs = (self.scale * product(x, self.lora_A, ends)).chunk(len(self.outputs), 1)
        Bs = self.lora_B.split(self.outputs, -2)
        update = torch.cat([product(Ax, B, ends) for Ax, B in zip(Axs, Bs, strict=True)], 1)

        if ends is not None:
            return update + product(x, self.weight, ends)
        y = update.addmm_(x, self.weight.T)  # which rounds only the sum
        return y if self.bias is None else y + self.bias

    def update(self, A: Tensor, B: Tensor) -> Tensor:
        """(α / r) · B A: what this adapter adds to W."""
        As = A.chunk(len(self.outputs), -2)
        Bs = B.split(self.outputs, -2)
        return self.scale * torch.cat([B @ A for A, B in zip(As, Bs, strict=True)], -2)


def product(x: Tensor, weight: Tensor, ends: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if ends is None:
        return linear(x, weight, bias)
    return F.grouped_mm(x, weight.mT, offs=ends)  # each expert's rows by its matrix, in one call


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def untrained(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """A starts at random and B at zero, so an adapter changes nothing at first."""
    if name.endswith("lora_B"):
        return torch.zeros(shape)
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
