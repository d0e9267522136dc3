"""The model in training: float32 master weights, sharded by FSDP2, and the optimiser step."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from itersynth.attention import SpanAttention
from itersynth.chat import Chat
from itersynth.distributed import Ranks, compute_dtype, free_memory, local_device, tensor_mesh
from itersynth.files.card import locate
from itersynth.files.config import read_config
from itersynth.files.errors import UserError
from itersynth.losses import grpo_loss, gspo_loss, kl_penalty, sft_loss, token_logprobs
from itersynth.model import Model
from itersynth.packing import Batch, Budget, Sample, split_micro_batches
from itersynth.run.estimate import needs_of
from itersynth.run.fast_path import check_fast_path
from itersynth.settings import TrainFlags
from itersynth.weights import empty_model, frozen_model, read_weights


def batch_logprobs(
    model: Model, batch: Batch, temperature: float, recomputed: int = 0
) -> tuple[Tensor, Tensor]:
    """log π(token) and the entropy, for each response token. No other position reaches the head."""

    def readout(states: Tensor, head: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        chosen = states.index_select(0, batch.predictors)
        return token_logprobs(chosen, head, batch.targets, temperature, model.vocabulary)

    attention = SpanAttention(batch.spans, model.config.num_key_value_heads, batch.tokens.device)
    return model(batch.tokens, batch.positions, attention, readout, recomputed)


class Trainer:
    def __init__(
        self, settings: TrainFlags, ranks: Ranks, loss: str, temperature: float = 1, kl: float = 0
    ) -> None:
        if loss not in ("sft", "grpo", "gspo"):
            raise UserError(f"the loss is sft, grpo or gspo, not {loss}")
        ranks.connect()
        free_memory()  # what an earlier run in this process may still hold
        self.ranks = ranks
        self.loss = loss
        self.temperature = temperature
        self.beta = kl
        self.max_grad_norm = settings.max_grad_norm

        self.device = local_device()
        self.dtype = compute_dtype(settings.dtype)

        self.source = locate(settings.model)
        self.config = read_config(self.source, settings.lora_rank)
        self.chat = Chat(self.source, settings.thinking)

        check_fast_path(self.config, self.dtype, self.device, settings.fast_path)
        needs = needs_of(settings, ranks, kl)
        # Every rank must make the same plan, also if only one has lost its fast path.
        tokens = min(ranks.gather(settings.micro_batch_tokens or needs.budget()))
        self.budget = Budget(tokens, self.config.num_hidden_layers)
        self.spare_memory = needs.spare(tokens)

        # In bfloat16, an update of 1e-6 would be rounded away.
        self.model = self._load(torch.float32, settings.seed)
        self.reference = None
        if kl and self.config.lora_rank:  # it shares the base, and keeps the adapters as they start
            self.reference = self.snapshot()
        elif kl:
            self.reference = self._load(self.dtype, settings.seed).requires_grad_(False)
        self.optimizers = _optimizers(self.model, settings.optimizer, settings.weight_decay)

    def update(self, steps: Sequence[Sequence[Sample]], lr: float) -> dict[str, float]:
        """An optimiser step for each list. Every rank passes the same lists, and does its share."""
        plans = [self.micro_batches(samples) for samples in steps]

        # π_old is the policy before any of these steps. For the first, that is the forward pass.
        for batches in plans[1:]:
            for batch in batches:
                batch.old_logprobs = self._frozen_logprobs(self.model, batch)

        totals: Counter[str] = Counter()
        for samples, batches in zip(steps, plans, strict=True):
            if batches:
                totals.update(self.backward(samples, batches))
                totals.update(self._step(lr))

        row = self._metrics(totals)
        # A broken sampler leaves nothing to learn from, so its gap is measured all the same.
        if not any(plans) and steps[0]:
            batch = Batch(steps[0][:1], self.device)
            gap = self._frozen_logprobs(self.model, batch) - batch.sampler_logprobs
            row["sampler_gap"] = max(self.ranks.gather(gap.abs().mean().item()))
        return row

    def micro_batches(self, samples: Sequence[Sample]) -> list[Batch]:
        """This rank's share of the samples."""
        # Without a KL term, a turn with advantage 0 has no gradient. It still counts in the means.
        # In SFT, every sample's advantage is 1.
        useful = [sample for sample in samples if sample.advantage or self.beta]
        shares = split_micro_batches(useful, self.budget, self.ranks.size)
        return [Batch(part, self.device) for part in shares[self.ranks.rank]]

    def backward(self, samples: Sequence[Sample], batches: Sequence[Batch]) -> Counter[str]:
        """Accumulate the gradient over `samples`, of which this rank computes `batches`."""
        # Means are over the whole step, so no split into ranks or micro-batches changes them.
        tokens = sum(len(sample.response) for sample in samples)

        totals: Counter[str] = Counter()
        for batch in batches:
            sums = self._loss(batch, tokens, turns=len(samples))
            if batch.idle:  # this rank has no work, but FSDP needs it to take part
                (0 * sums["loss"]).backward()
                continue
            sums["loss"].backward()
            totals.update({name: value.item() for name, value in sums.items()})
            totals.update(trained_tokens=len(batch.targets), turns=len(batch.advantages))
        return self.ranks.total(totals)

    def _loss(self, batch: Batch, tokens: int, turns: int) -> dict[str, Tensor]:
        """The micro-batch's part of the loss, and sums to log."""
        reference = self._frozen_logprobs(self.reference, batch) if self.reference else None
        recomputed = self.budget.recomputed(batch.cost)
        logprobs, entropy = batch_logprobs(self.model, batch, self.temperature, recomputed)
        sums = {"entropy": entropy.sum()}

        if self.loss == "sft":
            return sums | {"loss": sft_loss(logprobs) / tokens}

        # Before the weights move, π_old = π_θ. So ρ = 1, but it still has π_θ's gradient.
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
        inputs = logprobs, old, batch.sampler_logprobs, batch.advantages, batch.turn
        if self.loss == "grpo":
            total, sums["clip_share"] = grpo_loss(*inputs)
            loss = total / tokens
        else:
            total, sums["clip_share"] = gspo_loss(*inputs)
            loss = total / turns

        sums["sampler_gap"] = (old - batch.sampler_logprobs).abs().sum()

        if reference is not None:
            # Total loss:  L = L_policy + β · mean over tokens of KL
            sums["kl"] = kl_penalty(logprobs, reference)
            loss = loss + self.beta * sums["kl"] / tokens
        return sums | {"loss": loss}

    def _step(self, lr: float) -> dict[str, float]:
        shards = [p.grad.to_local() for p in self.model.parameters() if isinstance(p.grad, DTensor)]
        my_norm = torch.nn.utils.get_total_norm(shards).item()
        norm = math.hypot(*self.ranks.gather(my_norm))
        if not math.isfinite(norm):  # drop the step, so that no NaN reaches the weights
            self.model.zero_grad()
            return {"non_finite_updates": 1}

        # Gradient clipping:  g ← g · min(1, max_norm / ‖g‖)
        if norm > self.max_grad_norm:
            torch._foreach_mul_(shards, self.max_grad_norm / norm)

        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()

        self.model.zero_grad()
        return {"updates": 1, "gradient_norm": norm}

    def snapshot(self) -> Model:
        """The present policy, unsharded, to sample from."""
        # LoRA's base is shared, and not copied.
        base = {name: p for name, p in self.model.named_parameters() if not p.requires_grad}
        weights = chain(base.items(), self.weights(self.dtype))
        return frozen_model(self.config, self.chat.vocabulary, weights)

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """A whole copy of each parameter that is trained, in turn. Every rank must take part."""
        for name, parameter in self.model.trained().items():
            mine = cast(DTensor, parameter.detach().to(dtype, copy=True))
            yield name, mine.full_tensor()

    @torch.no_grad()
    def _frozen_logprobs(self, model: Any, batch: Batch) -> Tensor:
        logprobs, _ = batch_logprobs(model, batch, self.temperature)
        if isinstance(model, FSDPModule):
            model.reshard()  # it keeps the embedding whole for a backward pass, and none will come
        return logprobs

    def _load(self, stored_as: torch.dtype, seed: int) -> Model:
        """Shard the empty model first, then fill it: a rank only ever converts its own rows."""
        model = empty_model(self.config, self.chat.vocabulary).to(stored_as)
        shard(model, self.dtype)
        model.to_empty(device=self.device)
        with torch.no_grad():
            for name, tensor in read_weights(self.source, model, seed):
                parameter = model.get_parameter(name)
                if isinstance(parameter, DTensor):
                    tensor = distribute_tensor(
                        tensor, tensor_mesh(), [Shard(0)], src_data_rank=None
                    )
                parameter.copy_(tensor)
        return model

    def _metrics(self, totals: Counter[str]) -> dict[str, float]:
        # Each mean, and what it is a mean over.
        means = {"loss": "updates", "gradient_norm": "updates", "entropy": "trained_tokens"}
        if self.loss != "sft":
            means["clip_share"] = "turns" if self.loss == "gspo" else "trained_tokens"
            means["sampler_gap"] = means["kl"] = "trained_tokens"

        row = {name: totals[name] / max(1, totals[over]) for name, over in means.items()}
        counts = "trained_tokens", "updates", "non_finite_updates"
        return row | {name: totals[name] for name in counts}


def shard(model: Model, dtype: torch.dtype) -> None:
    """Each rank keeps some rows of every parameter. A layer is gathered, in `dtype`, as it runs."""
    # LoRA's base stays whole on every rank, in `dtype`, since the sampler needs it so.
    base = {p for p in model.parameters() if not p.requires_grad}
    for parameter in base:
        parameter.data = parameter.data.to(dtype)

    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in [*model.layers, model]:
        sharded = fully_shard(module, mesh=tensor_mesh(), mp_policy=precision, ignored_params=base)
        # Gradients are summed over ranks, on every back end. The loss is already divided.
        if tensor_mesh().size() > 1:  # one rank would really divide, in a copy
            sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _optimizers(model: Model, kind: str, decay: float) -> list[torch.optim.Optimizer]:
    """AdamW. If `kind` is muon, the layers' matrices go to Muon, but for stacked experts."""
    gains = []
    for_adam = []
    for_muon = []
    for name, parameter in model.trained().items():
        if parameter.ndim == 1:
            gains.append(parameter)
        elif kind == "muon" and name.startswith("layers.") and parameter.ndim == 2:
            for_muon.append(parameter)
        else:
            for_adam.append(parameter)

    groups: list[Any] = [{"params": gains, "weight_decay": 0.0}, {"params": for_adam}]
    adam = torch.optim.AdamW(groups, 0.0, weight_decay=decay, fused=True)
    optimizers: list[torch.optim.Optimizer] = [adam]
    if for_muon:
        muon = torch.optim.Muon(for_muon, 0.0, weight_decay=decay, adjust_lr_fn="match_rms_adamw")
        optimizers.append(muon)

    # An empty step allocates their state now. So a checkpoint can load into it, and the KV cache
    # is sized beside it.
    for parameter in model.trained().values():
        parameter.grad = torch.zeros_like(parameter)

    for optimizer in optimizers:
        optimizer.step()
    for state in adam.state.values():
        state["step"].zero_()

    model.zero_grad()
    return optimizers
