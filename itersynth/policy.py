"""A policy is whatever writes a turn's response: a local model, a chat server or the scripted teacher."""

from typing import Literal, NamedTuple, Protocol

from itersynth.episode import Message, Turn
from itersynth.prompts import defuse

HELPER_TOKENS = 4096  # in the reply of a judge or an extractor


class Sampling(NamedTuple):
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0


class Policy(Protocol):
    window: int  # the most tokens it can take, prompt and reply together

    def count(self, messages: list[Message]) -> int:
        """Tokens in this prompt."""

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        """Fill in the turn's response and token counts. Return False if the reply was cut off."""


PolicyOrTeacher = Policy | Literal["teacher"]  # the scripted teacher is made anew for each episode


def estimate_tokens(messages: list[Message], bytes_per_token: float = 3) -> int:
    """Without a tokenizer. The default is cautious: English has about 4.2 bytes a token."""
    return sum(int(len(message.content.encode()) / bytes_per_token) + 4 for message in messages)


async def ask(policy: Policy, instructions: str, material: str, seed: int = 0) -> str:
    """One question to a helper model. The reply is empty if it was cut off, or the question did not fit."""
    turn = Turn("helper", [Message("system", instructions), Message("user", defuse(material))])
    room = policy.window - policy.count(turn.messages)
    return turn.response if room > 0 and await policy.respond(turn, min(room, HELPER_TOKENS), seed) else ""
