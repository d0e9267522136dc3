"""Sampling with continuous batching: a request joins when there is room, and leaves when done."""

import random
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from itersynth.attention import Span, SpanAttention
from itersynth.devices.cpu import DecodeAttention
from itersynth.kv_cache import KVCache, Lease, affordable_tokens
from itersynth.lora import is_adapter
from itersynth.model import Attend, Fast, Model
from itersynth.policy import Sampling

MAX_ROWS = 256  # requests in one step
# Prompt tokens from which a step admits no more. A CPU's states should stay in its cache.
MAX_PREFILL = {"cpu": 1024, "cuda": 4096}


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability after temperature but before top-k and top-p.

    Each row brings its own uniform number, so what it draws does not depend on the other rows.
    """
    temperature, top_k, top_p = sampling
    logprobs = (logits / (temperature or 1.0)).log_softmax(-1)
    if temperature == 0:
        logprob, token = logprobs.max(-1)
        return token, logprob

    p = logprobs.exp()
    order = None
    if top_k or top_p < 1:
        p, order = p.topk(min(top_k or p.shape[1], p.shape[1]))
        # Top-p keeps a token while those before it sum to less than p.
        p = p * (p.cumsum(-1) - p < top_p * p.sum(-1, keepdim=True))

    # Inverse transform: the first token at which the running sum reaches u · total, u in (0, 1].
    cumulative = p.cumsum(-1)
    target = uniform[:, None] * cumulative[:, -1:]
    token = torch.searchsorted(cumulative, target).clamp(max=p.shape[1] - 1)
    if order is not None:
        token = order.gather(1, token)
    return token[:, 0], logprobs.gather(1, token)[:, 0]


class Request:
    lease: Lease

    def __init__(self, prompt: list[int], max_tokens: int, seed: int) -> None:
        self.prompt = prompt
        self.tokens = list(prompt)
        self.max_length = len(prompt) + max_tokens
        self.logprobs: list[float] = []
        self.rng = random.Random(seed)

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.prompt) :]


class Sampler:
    def __init__(
        self, model: Model, sampling: Sampling, stops: Collection[int], window: int, cache_gb: float
    ) -> None:
        self.model = model
        self.stops = stops
        self.window = window
        self.draw = partial(draw, sampling=sampling)

        # One whole window always fits, so the oldest request can always finish.
        tokens = min(affordable_tokens(model, window, cache_gb), MAX_ROWS * window)
        self.cache = KVCache(model, max(window, tokens))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.graphs = None

        if Fast.on(model.embedding.device):
            from itersynth.devices.gpu_decode import DecodeGraphs

            self.graphs = DecodeGraphs(model, self.cache, self.draw, window)
        elif model.embedding.is_cpu and not model.config.lora_rank:  # that would copy LoRA's base
            model.pack()

    @property
    def size(self) -> int:
        """The bytes that it holds. Under LoRA, the base is the trainer's."""
        weights = self.model.named_parameters()
        own = [p for name, p in weights if is_adapter(name) or not self.model.config.lora_rank]
        return sum(p.nbytes for p in own) + self.cache.memory.nbytes

    def restart(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take new weights in the same memory, which the graphs know by its address."""
        for name, tensor in weights:
            self.model.get_parameter(name).copy_(tensor)
        self.cache.clear()
        self.waiting.clear()
        self.running.clear()

    def add(self, request: Request) -> None:
        if not 0 < len(request.prompt) < request.max_length <= self.window:
            raise ValueError(f"a prompt and room for a reply must fit in {self.window} tokens")
        self.waiting.append(request)

    def generate(self, requests: list[Request]) -> None:
        """A fixed batch, to its end. For episodes, `LocalPolicy` calls `add` and `step` itself."""
        for request in requests:
            self.add(request)
        while self.waiting or self.running:
            self.step()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Draw one more token for each request that has room. Return those that finished."""
        admitted = self._admit()
        # On a GPU, prompts get a step of their own, so that all decoding goes through the graph.
        rows = admitted if self.graphs and admitted else self._make_room()
        uniform = np.array([1 - row.rng.random() for row in rows], np.float32)

        if self.graphs and not admitted:
            last_tokens = [row.tokens[-1] for row in rows]
            tokens, logprobs = self.graphs.run(last_tokens, [row.lease for row in rows], uniform)
        else:
            tokens, logprobs = self._forward(rows, uniform)

        finished = []
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.lease.filled = len(row.tokens)
            row.tokens.append(token)
            row.logprobs.append(logprob)
            if token in self.stops or len(row.tokens) == row.max_length:
                self.cache.close(row.lease)
                self.running.remove(row)
                finished.append(row)
        return finished

    def _admit(self) -> list[Request]:
        """Start waiting requests, in order, while a free block remains for each running one."""
        admitted: list[Request] = []
        room = MAX_PREFILL[self.cache.memory.device.type]
        while self.waiting and len(self.running) < MAX_ROWS and room > 0:
            request = self.waiting[0]
            request.lease = self.cache.open(request.tokens, request.max_length)
            # Thanks to the spare blocks, no request is put back in the step that admits it.
            # Others may already count on the blocks that it is about to compute.
            if not self.cache.extend(request.lease, request.tokens, spare=len(self.running)):
                self.cache.close(request.lease)
                break

            room -= len(request.tokens) - request.lease.filled
            admitted.append(request)
            self.running.append(self.waiting.popleft())
        return admitted

    def _make_room(self) -> list[Request]:
        """Give each running request a slot.

        If the cache is full, the youngest goes back to wait.
        """
        done = 0
        while done < len(self.running):
            request = self.running[done]
            if self.cache.extend(request.lease, request.tokens):
                done += 1
            else:
                self.cache.close(self.running[-1].lease)
                self.waiting.appendleft(self.running.pop())
        return list(self.running)

    def _forward(self, rows: list[Request], uniform: np.ndarray) -> tuple[Tensor, Tensor]:
        """One pass over every token that the cache lacks: whole prompts and single tokens alike."""
        spans = []
        tokens: list[int] = []
        positions: list[int] = []
        for row in rows:
            start = row.lease.filled
            end = len(row.tokens)
            spans.append(Span(row.lease.slots[:end], end - start))
            tokens += row.tokens[start:]
            positions += range(start, end)

        # Where the new keys go in the cache, and each row's last token, which predicts its next.
        slots = self._tensor(np.concatenate([span.slots[-span.fresh :] for span in spans]))
        last = self._tensor(np.cumsum([span.fresh for span in spans]) - 1)
        attention = self._attention(spans)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.cache.write(layer, slots, k, v)
            return attention(layer, q, keys, values)

        inputs = self._tensor(np.array([tokens, positions]))
        logits = self.model(*inputs, attend, lambda states, head: head(states[last]))
        return self.draw(logits, self._tensor(uniform))

    def _attention(self, spans: list[Span]) -> Attend:
        """On a CPU, the rows that decode have a faster way. They are the oldest, so come first."""
        H = self.model.config.num_attention_heads
        G = self.model.config.num_key_value_heads
        memory = self.cache.memory
        n = len(list(takewhile(lambda span: span.fresh == 1, spans))) if memory.is_cpu else 0
        if n == 0:
            return SpanAttention(spans, G, memory.device)

        decode = DecodeAttention(spans[:n], H, memory)
        if n == len(spans):
            return decode

        prefill = self._attention(spans[n:])
        return lambda i, q, k, v: torch.cat([decode(i, q[:n], k, v), prefill(i, q[n:], k, v)])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.embedding.device)
