"""Any OpenAI-compatible chat server as a policy, teacher, judge or page extractor."""

import json
import math
import re
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from itersynth.episode import Message, Turn
from itersynth.files.errors import ContextFull, Outage, Rejected, ServiceDown, UserError
from itersynth.files.records import as_text
from itersynth.parsing import join_thinking
from itersynth.policy import Sampling, estimate_tokens
from itersynth.services.http import Services

OVERFLOW = re.compile(
    r"(?i)context.(length|size|window)|maximum.{0,20}length|too long|too many tokens"
    r"|input length|number of tokens allowed|model token limit"
)
# Refusals that are the model's fault, so its episode is wrong and not void: transformers' for a
# malformed call, and OpenAI's for thinking that takes the whole limit.
MODELS_FAULT = re.compile("could not parse region|output limit was reached")
MIN_REPLY = 128  # tokens; a window with less room than this is full
MIN_MEASURED = 500  # tokens; a shorter prompt is much of it template, and no window is so small
OPTIONAL = ("chat_template_kwargs", "top_k", "top_p", "temperature", "seed")
LIMITS = {"max_tokens", "max_completion_tokens"}
NO_SYSTEM = "system|developer instruction|roles must alternate"
A_CALL = '<tool_call>{"name": "search", "arguments": {"query": ["lighthouse"]}}</tool_call>'

# The text, whether it is whole, and the server's counts of tokens.
Reply = tuple[str, bool, dict[str, int]]


@dataclass
class RemotePolicy:
    services: Services
    service: str  # model, judge and so on: its name in messages and in the cost
    url: str
    name: str
    key: str = field(repr=False)
    sampling: Sampling
    thinking: bool
    extra: dict[str, Any] = field(default_factory=dict)  # the user's own fields of the body

    window = sys.maxsize  # unknown; --max-context applies, and the server says when it is exceeded
    reply_cap = sys.maxsize  # lowered if the server refuses a longer limit
    bytes_seen = 0  # of the prompts that the server has counted for us
    tokens_seen = 0
    suspect_ratio = 5.0  # more bytes a token than this, and a prompt may have been cut

    def __post_init__(self) -> None:
        self.url = f"{self.url.rstrip('/')}/chat/completions"
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.options = self.sampling._asdict() | {"model": self.name, "stream": False}
        if not self.thinking:
            self.options["chat_template_kwargs"] = {"enable_thinking": False}
        # Fields to leave out: those with nothing to say and, later, any that the server refuses.
        self.refused = {name for name in ("model", "top_k") if not self.options[name]}
        self.refused -= self.extra.keys()

    async def check(self, max_tokens: int, calls: bool) -> None:
        """A request with the shape of a real one. What the model says to it does not matter."""
        wanted = f"Repeat this, and say nothing else:\n{A_CALL}" if calls else "Say OK."
        prompt = [Message("system", "Be brief."), Message("user", wanted)]
        try:
            await self.respond(Turn("helper", prompt), max_tokens, 0)
        except (ContextFull, Rejected) as error:
            prefix = f"{self.service}-".removeprefix("model-")
            raise UserError(f"{error}. --{prefix}api-body adds fields to each request") from None

    def count(self, messages: list[Message]) -> int:
        if not self.tokens_seen:
            return estimate_tokens(messages)
        return estimate_tokens(messages, self.bytes_seen / self.tokens_seen)

    async def respond(self, turn: Turn, max_tokens: int, seed: int) -> bool:
        turn.response, whole, usage = await self._complete(turn, max_tokens, seed)
        if usage.get("prompt_tokens", 0) >= MIN_MEASURED:
            await self._calibrate(turn.messages, usage["prompt_tokens"])

        turn.prompt_tokens = usage.get("prompt_tokens") or self.count(turn.messages)
        reply = [Message("assistant", turn.response)]
        turn.response_tokens = usage.get("completion_tokens") or self.count(reply)
        self._bill(turn.prompt_tokens, turn.response_tokens)
        return whole

    def _bill(self, prompt_tokens: int, response_tokens: int) -> None:
        self.services.counts[f"{self.service}_prompt_tokens"] += prompt_tokens
        self.services.counts[f"{self.service}_response_tokens"] += response_tokens

    async def _calibrate(self, messages: list[Message], tokens: int) -> None:
        """Learn the server's bytes a token, once we are sure that it read the whole prompt."""
        size = sum(len(message.content.encode()) for message in messages)
        # Some scripts do take many bytes a token, and a count can be round by chance. So ask before
        # accusing.
        if size / tokens > self.suspect_ratio or tokens % 1024 == 0 or tokens % 1000 == 0:
            if await self._cuts(messages, tokens):
                raise Outage(
                    f"the {self.service} server cuts prompts without saying so: of {size:,} bytes "
                    f"it read {tokens:,} tokens. Raise its context window (for Ollama, "
                    "OLLAMA_CONTEXT_LENGTH), or lower --max-context to it"
                )
            self.suspect_ratio = max(self.suspect_ratio, 1.1 * size / tokens)

        self.bytes_seen += size
        self.tokens_seen += tokens

    async def _cuts(self, messages: list[Message], tokens: int) -> bool:
        """Whether a longer prompt counts no more tokens.

        Servers drop the oldest text, so that is where we add.
        """
        first = [message.role for message in messages].index("user")
        longer = list(messages)
        longer[first] = Message("user", "one two three four " * 8 + messages[first].content)
        try:
            usage = (await self._complete(Turn("helper", longer), 16, 0))[2]
        except (ContextFull, ServiceDown):
            return False  # a server that refuses a prompt does not cut it

        self._bill(usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0))
        return usage.get("prompt_tokens", tokens + 1) <= tokens

    async def _complete(self, turn: Turn, max_tokens: int, seed: int) -> Reply:
        read = partial(_read, acts=turn.role != "helper")
        while True:
            max_tokens = min(max_tokens, self.reply_cap)
            body = self._body(turn.messages, max_tokens, seed)
            try:
                return await self.services.call(
                    self.service, self.url, read, 1e9, json=body, headers=self.headers
                )
            except Rejected as error:
                if MODELS_FAULT.search(error.text):
                    return "", False, {}
                if not OVERFLOW.search(error.text):
                    self._learn(error, body, max_tokens)
                elif max_tokens // 2 >= MIN_REPLY:
                    max_tokens //= 2  # a server counts the longest reply against its window
                else:
                    raise ContextFull(error) from None

    def _body(self, prompt: list[Message], max_tokens: int, seed: int) -> dict[str, Any]:
        if "the system role" in self.refused and prompt[0].role == "system":
            system, first, *rest = prompt
            prompt = [Message("user", f"{system.content}\n\n{first.content}"), *rest]

        messages = [message._asdict() for message in prompt]
        limit = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
        body = self.options | {"messages": messages, limit: max_tokens, "seed": seed % 2**31}
        return {
            name: value for name, value in (body | self.extra).items() if name not in self.refused
        }

    def _learn(self, error: Rejected, body: dict[str, Any], max_tokens: int) -> None:
        """Servers differ in what they take, and name what they refuse. Anything else is raised."""
        if error.status == 404:
            raise UserError(
                f"{error}; check the base URL, which usually ends in /v1, and the model's name"
            ) from None
        if error.status not in (400, 422, 500):
            raise error

        def place(words: str) -> float:
            found = re.search(rf"(?i)\b({words})\b", error.text)
            return found.start() if found else math.inf

        # An error may echo the whole request, so only the first thing that it names is blamed.
        places = {name: place(name) for name in OPTIONAL if name in body}
        if "max_tokens" in body:
            places["max_tokens"] = place("max_completion_tokens")
        if body["messages"][0]["role"] == "system":
            places["the system role"] = place(NO_SYSTEM)
        # And once a request has passed, none of these can be the cause.
        if self.service in self.services.working:
            places = {name: at for name, at in places.items() if name in self.refused}

        limit = math.inf if {*self.extra} & LIMITS else place(r"max\w*tokens")
        named = min(places, key=places.__getitem__, default="")
        if named and places[named] < math.inf and (places[named] <= limit or named == "max_tokens"):
            is_news = named not in self.refused
            notice = f"refuses {named}; going on without it"
            self.refused.add(named)
        elif limit < math.inf and (lower := max_tokens // 2) >= MIN_REPLY:
            is_news = lower < self.reply_cap
            notice = f"refuses replies of {max_tokens} tokens; trying {lower}"
            self.reply_cap = min(self.reply_cap, lower)
        else:
            raise error

        if is_news:
            print(f"The {self.service} server {notice}", file=sys.stderr)


def _read(reply: Any, acts: bool) -> Reply:
    choice = reply["choices"][0]
    reason = choice.get("finish_reason")
    if reason in ("abort", "error", "insufficient_system_resource"):
        raise ValueError(f"the server gave up: {choice.get('error', reason)}")
    if reason == "content_filter":
        raise Rejected("the server", 200, "its content filter withheld the reply")

    thinking, text = read_message(choice["message"])
    usage = reply.get("usage") or {}
    counts = {name: count for name, count in usage.items() if isinstance(count, int)}
    whole = reason != "length"

    hidden = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    written = counts.get("completion_tokens", 0) - hidden
    if whole and not (thinking or text or choice["message"].get("content")) and written > 8:
        raise ServiceDown(
            f"the server sent nothing of a reply of {written} tokens, so it strips tool calls. "
            "Start it without its tool parser, or with vLLM's hermes"
        )

    # A reasoning parser files a whole reply as thinking if it has no </think>. But a judge that
    # only thinks has given no verdict.
    if acts and whole and not text:
        return thinking, whole, counts
    return join_thinking(thinking, text), whole, counts


def read_message(message: Any) -> tuple[str, str]:
    """The thinking of one of OpenAI's messages, and the rest as the model wrote it."""
    content = message.get("content")
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    thinking = as_text(reasoning or _text(content, "thinking"))
    text = as_text(_text(content, "text"))

    # A server's own parser may have taken the call out of the text.
    calls = [call["function"] for call in message.get("tool_calls") or []]
    for call in filter(None, calls or [message.get("function_call")]):
        name = call["name"]
        arguments = call["arguments"]
        if isinstance(arguments, dict):  # parquet fills in the other calls' arguments, as nulls
            given = {key: value for key, value in arguments.items() if value is not None}
            arguments = json.dumps(given, ensure_ascii=False)
        text += as_text(f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>')
    return thinking.replace("</think>", ""), text


def _text(content: Any, kind: str) -> str:
    """Content is text, or a list of parts that hold text or thinking, perhaps as parts again."""
    if not isinstance(content, list):
        return str(content or "") if kind == "text" else ""
    return "".join(
        _text(part.get(kind), "text") for part in content if kind in part.get("type", "")
    )
