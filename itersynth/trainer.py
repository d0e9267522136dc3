"""The model being trained: float32 master weights, sharded over the ranks by FSDP2, and one optimiser step."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from itersynth.attention import SpanAttention
from itersynth.card import locate
from itersynth.chat import Chat
from itersynth.distributed import Ranks, compute_dtype, local_device
from itersynth.errors import UserError
from itersynth.losses import grpo_loss, gspo_loss, kl_penalty, sft_loss, token_logprobs
from itersynth.model import Model
from itersynth.packing import Batch, Sample, split_micro_batches
from itersynth.settings import TrainFlags
from itersynth.weights import empty_model, frozen_model, read_config, read_weights


def batch_logprobs(model: Model, batch: Batch, temperature: float, recompute: bool = False) -> tuple[Tensor, Tensor]:
    """log π(token) and the entropy, for each response token. No other position reaches the head."""

    def readout(states: Tensor, head: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        chosen = states.index_select(0, batch.predictors)
        return token_logprobs(chosen, head, batch.targets, temperature, model.vocabulary)

    attention = SpanAttention(batch.spans, model.config.num_key_value_heads, batch.tokens.device)
    logprobs, entropy = model(batch.tokens, batch.positions, attention, readout, recompute)
    return logprobs, entropy


class Trainer:
    def __init__(self, settings: TrainFlags, ranks: Ranks, loss: str, temperature: float = 1.0, kl: float = 0) -> None:
        """`kl` is β."""
        if loss not in ("sft", "grpo", "gspo"):
            raise UserError(f"the loss is sft, grpo or gspo, not {loss}")
        ranks.connect()
        self.settings, self.ranks, self.loss, self.temperature, self.kl = settings, ranks, loss, temperature, kl
        self.device, self.dtype = local_device(), compute_dtype(settings.dtype)
        self.budget = settings.micro_batch_tokens or (4096 if self.device.type == "cuda" else 1024)
        self.source = locate(settings.model)
        self.config = read_config(self.source)
        self.chat = Chat(self.source, settings.thinking)
        self.model = self._load(torch.float32)
        self.reference = self._load(self.dtype).requires_grad_(False) if kl else None
        self.optimizers = self._optimizers()

    def _load(self, stored_as: torch.dtype) -> Model:
        """Shard the empty model first, then fill it: a rank only ever converts its own rows."""
        model = empty_model(self.config, self.chat.vocabulary).to(stored_as)
        mesh = init_device_mesh(self.device.type, (self.ranks.size,))
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*model.layers, model]:
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision)
            # Gradients are summed over ranks, on every back end. The loss has already been divided.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        model.to_empty(device=self.device)
        with torch.no_grad():
            for name, whole in read_weights(self.source, model):
                model.get_parameter(name).copy_(distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None))
        return model

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        parameters, decay = dict(self.model.named_parameters()), self.settings.weight_decay
        gains = [p for p in parameters.values() if p.ndim == 1]
        inner = [p for name, p in parameters.items() if p.ndim == 2 and name.startswith("layers.")]
        outer = [p for name, p in parameters.items() if p.ndim == 2 and not name.startswith("layers.")]
        muon = self.settings.optimizer == "muon"
        groups: list[dict[str, Any]] = [{"params": gains, "weight_decay": 0.0}]
        groups.append({"params": outer if muon else outer + inner})
        optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, 0.0, weight_decay=decay, fused=True)]
        if muon:
            optimizers.append(torch.optim.Muon(inner, 0.0, weight_decay=decay, adjust_lr_fn="match_rms_adamw"))
        # An empty step allocates their state now: a checkpoint can load into it, and the KV cache is sized beside it.
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        for optimizer in optimizers:
            optimizer.step()
        for state in optimizers[0].state.values():
            state["step"].zero_()
        self.model.zero_grad()
        return optimizers

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Each whole parameter in turn. Every rank must take part."""
        for name, parameter in self.model.named_parameters():
            yield name, cast(DTensor, parameter.detach().to(dtype)).full_tensor()

    def snapshot(self) -> Model:
        """The present policy, unsharded, to sample from."""
        return frozen_model(self.config, self.chat.vocabulary, self.weights(self.dtype))

    def update(self, steps: Sequence[Sequence[Sample]], lr: float) -> dict[str, float]:
        """One optimiser step for each list of samples. Every rank passes the same lists, and does its share."""
        batches = [self.micro_batches(samples) for samples in steps]
        # π_old is the policy before any of these steps. For the first, that is the forward pass itself.
        for batch in (batch for later in batches[1:] for batch in later):
            batch.old_logprobs = self._frozen_logprobs(self.model, batch)
        totals: Counter[str] = Counter()
        for samples, mine in zip(steps, batches, strict=True):
            if mine:
                totals.update(self.backward(samples, mine))
                totals.update(self._step(lr))

        def mean(name: str, over: str) -> float:
            return totals[name] / max(1, totals[over])

        row: dict[str, float] = {name: totals[name] for name in ("trained_tokens", "updates", "non_finite_updates")}
        row |= {"loss": mean("loss", "updates"), "gradient_norm": mean("gradient_norm", "updates")}
        row["entropy"] = mean("entropy", "trained_tokens")
        if self.loss != "sft":
            row["clip_share"] = mean("clipped", "turns" if self.loss == "gspo" else "trained_tokens")
            row |= {"sampler_gap": mean("sampler_gap", "trained_tokens"), "kl": mean("kl", "trained_tokens")}
        return row

    def micro_batches(self, samples: Sequence[Sample]) -> list[Batch]:
        # Without a KL term, a turn with advantage 0 has no gradient. It still counts in the means.
        useful = [sample for sample in samples if sample.advantage or self.kl]
        mine = split_micro_batches(useful, self.budget, self.ranks.size)[self.ranks.rank]
        return [Batch(part, self.device) for part in mine]

    def backward(self, samples: Sequence[Sample], batches: Sequence[Batch]) -> Counter[str]:
        """Accumulate the gradient of the loss over `samples`, of which this rank computes `batches`."""
        all_tokens = sum(len(sample.response) for sample in samples)
        totals: Counter[str] = Counter()
        for batch in batches:
            reference = self._frozen_logprobs(self.reference, batch) if self.reference else None
            logprobs, entropy = batch_logprobs(self.model, batch, self.temperature, len(batch.tokens) > self.budget)
            sums = {"entropy": entropy.sum()}
            if self.loss == "sft":
                loss = sft_loss(logprobs) / all_tokens
            else:
                old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
                # The mean is over the whole step, across ranks and micro-batches: tokens for GRPO, turns for GSPO.
                function, count = {"grpo": (grpo_loss, all_tokens), "gspo": (gspo_loss, len(samples))}[self.loss]
                total, clipped = function(logprobs, old, batch.sampler_logprobs, batch.advantages, batch.turn)
                loss = total / count
                sums |= {"clipped": clipped, "sampler_gap": (old - batch.sampler_logprobs).abs().sum()}
            if reference is not None:
                # L = L_policy + β · mean over response tokens of KL
                sums["kl"] = kl_penalty(logprobs, reference)
                loss = loss + self.kl * sums["kl"] / all_tokens
            (loss * (not batch.idle)).backward()
            if not batch.idle:
                sizes = {"trained_tokens": len(logprobs), "turns": len(batch.advantages)}
                totals.update({name: value.item() for name, value in (sums | {"loss": loss}).items()} | sizes)
        overall: Counter[str] = Counter()
        for part in self.ranks.gather(totals):
            overall.update(part)
        return overall

    @torch.no_grad()
    def _frozen_logprobs(self, model: Model, batch: Batch) -> Tensor:
        logprobs = batch_logprobs(model, batch, self.temperature)[0]
        model.reshard()  # type: ignore[operator]  # FSDP keeps the embedding whole for a backward pass
        return logprobs

    def _step(self, lr: float) -> dict[str, float]:
        shards = [p.grad.to_local() for p in self.model.parameters() if isinstance(p.grad, DTensor)]
        norm = math.hypot(*self.ranks.gather(torch.nn.utils.get_total_norm(shards).item()))
        if math.isfinite(norm):  # if not, the step is dropped and counted, and no NaN reaches the weights
            if norm > self.settings.max_grad_norm:
                torch._foreach_mul_(shards, self.settings.max_grad_norm / norm)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        self.model.zero_grad()
        return {"updates": 1, "gradient_norm": norm} if math.isfinite(norm) else {"non_finite_updates": 1}
