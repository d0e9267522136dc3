"""Any OpenAI-compatible chat server as a policy, teacher, judge or page extractor."""

import re
import sys
from typing import Any

from itersynth.episode import Message, Turn
from itersynth.errors import ContextFull, UserError
from itersynth.parsing import join_thinking
from itersynth.policy import Sampling, estimate_tokens
from itersynth.records import as_text
from itersynth.services import Rejected, Services

OVERFLOW = re.compile(r"context.(length|size|window)|maximum.{0,20}length|too long|too many tokens", re.IGNORECASE)
# The server tokenizes for itself, so a zero-width space is all that keeps these from becoming control tokens.
CONTROL = re.compile(r"<(?=[|｜]|/?(?:think|tool_call|tool_response)>)")
MIN_REPLY = 128  # tokens; a window with less room than this is full
OPTIONAL = ("chat_template_kwargs", "top_k", "top_p", "temperature", "seed")


class RemotePolicy:
    window = sys.maxsize  # unknown; --max-context applies, and the server says when it is exceeded

    def __init__(
        self, services: Services, service: str, url: str, name: str, key: str, sampling: Sampling, thinking: bool
    ) -> None:
        self.services, self.service, self.url = services, service, f"{url.rstrip('/')}/chat/completions"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.options: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        self.options |= {"model": name} if name else {}
        self.options |= {"top_k": sampling.top_k} if sampling.top_k else {}
        self.options |= {} if thinking else {"chat_template_kwargs": {"enable_thinking": False}}
        self.refused: set[str] = set()  # fields that this server has said it does not take

    def count(self, messages: list[Message]) -> int:
        return estimate_tokens(messages)

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        messages = [
            {"role": role, "content": CONTROL.sub("<\u200b", text) if role == "user" else text}
            for role, text in turn.messages
        ]
        while True:
            limit = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
            body = self.options | {"messages": messages, limit: max_tokens, "seed": seed % 2**31}
            body = {name: value for name, value in body.items() if name not in self.refused}
            try:
                reply = await self.services.call(self.service, self.url, _read, 1e9, json=body, headers=self.headers)
                break
            except Rejected as error:
                if "could not parse region" in error.text:  # transformers' server, on a malformed tool call
                    reply = "", False, {}  # the model's fault, so the episode is wrong and not void
                    break
                if not OVERFLOW.search(error.text):
                    self._learn(error, body)
                elif max_tokens // 2 >= MIN_REPLY:
                    max_tokens //= 2  # a server counts the longest reply against its window
                else:
                    raise ContextFull from None
        turn.response, whole, usage = reply
        turn.prompt_tokens = usage.get("prompt_tokens") or self.count(turn.messages)
        turn.response_tokens = usage.get("completion_tokens") or self.count([Message("assistant", turn.response)])
        self.services.counts[f"{self.service}_prompt_tokens"] += turn.prompt_tokens
        self.services.counts[f"{self.service}_response_tokens"] += turn.response_tokens
        return whole

    def _learn(self, error: Rejected, body: dict[str, Any]) -> None:
        """Servers differ in the fields they take, and name the one they refuse. Any other refusal is raised."""
        if error.status == 404:
            raise UserError(f"{error}; check the base URL, which usually ends in /v1, and the model's name") from None
        named = [name for name in OPTIONAL if name in body and re.search(rf"\b{name}\b", error.text)]
        named += ["max_tokens"] if "max_tokens" in body and "max_completion_tokens" in error.text else []
        if not named or error.status not in (400, 422):
            raise error
        if named[0] not in self.refused:
            print(f"The {self.service} server refuses {named[0]}; going on without it", file=sys.stderr)
        self.refused.add(named[0])


def _read(reply: Any) -> tuple[str, bool, dict[str, int]]:
    choice = reply["choices"][0]
    if choice.get("finish_reason") in ("abort", "error", "insufficient_system_resource"):
        raise ValueError(f"the server gave up: {choice['finish_reason']}")
    message = choice["message"]
    thinking = as_text(message.get("reasoning") or message.get("reasoning_content"))
    text = join_thinking(thinking.replace("</think>", ""), as_text(message.get("content")))
    for call in message.get("tool_calls") or []:  # a server's own parser may have taken the call out of the text
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text += as_text(f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>')
    usage = {name: count for name, count in (reply.get("usage") or {}).items() if isinstance(count, int)}
    return text, choice.get("finish_reason") != "length", usage
