"""A model in this process as a policy: each episode awaits its own turn, and the sampler batches them all."""

import asyncio

from itersynth.chat import Chat
from itersynth.episode import Message, Turn
from itersynth.model import Model
from itersynth.policy import Sampling
from itersynth.sampler import Request, Sampler


class LocalPolicy:
    """Lives for one set of weights. Dropping it frees the KV cache, so that no cached prefix outlives them."""

    def __init__(self, model: Model, chat: Chat, sampling: Sampling, max_context: int, cache_gb: float) -> None:
        self.chat = chat
        self.window = min(max_context, model.config.max_position_embeddings)
        self.sampler = Sampler(model, sampling, chat.stops, self.window, cache_gb)
        self.waiting: dict[Request, asyncio.Future[None]] = {}
        self.driver: asyncio.Task[None] | None = None

    def count(self, messages: list[Message]) -> int:
        return len(self.chat.prompt(messages))

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        request = Request(self.chat.prompt(turn.messages), max_tokens, seed)
        self.sampler.add(request)
        done = self.waiting[request] = asyncio.get_running_loop().create_future()
        if self.driver is None or self.driver.done():
            self.driver = asyncio.create_task(self._drive())
        await done
        turn.prompt_ids, turn.response_ids, turn.logprobs = request.prompt, request.response, request.logprobs
        turn.prompt_tokens, turn.response_tokens = len(turn.prompt_ids), len(turn.response_ids)
        turn.response = self.chat.decode(turn.response_ids)
        return turn.response_ids[-1] in self.chat.stops

    async def _drive(self) -> None:
        try:
            while self.waiting:
                for request in self.sampler.step():
                    self.waiting.pop(request).set_result(None)
                # Between steps, episodes call their tools and add their next turns: there is no barrier.
                # The event loop is first in, first out, so with local tools their order is always the same.
                await asyncio.sleep(0)
        except Exception as error:
            for future in self.waiting.values():
                if not future.done():
                    future.set_exception(error)
