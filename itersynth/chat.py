"""Messages to token ids, in ChatML. Outside text never becomes a control token."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from itersynth.episode import Message
from itersynth.files.card import model_file
from itersynth.files.errors import UserError
from itersynth.files.storage import read_json
from itersynth.parsing import split_thinking

# What `Chat.prompt` builds, as a template for transformers and servers.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_THOUGHT = "<think>\n\n</think>\n\n"


class Chat:
    def __init__(self, folder: Path, thinking: bool = True) -> None:
        spec = read_json(model_file(folder, "tokenizer.json")) | {
            "truncation": None,
            "padding": None,
        }
        try:
            self.tokenizer = Tokenizer.from_str(json.dumps(spec))
            # Qwen3's <think> and <tool_call> are added tokens that are not flagged special. Only a
            # tokenizer that has no added tokens at all spells them out as the text they are.
            self.plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
        except Exception as error:  # tokenizers raises nothing more specific
            raise UserError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None

        # ChatML's frame comes from `prompt` alone, by id.
        self.tokenizer.encode_special_tokens = True
        self.vocabulary: int = self.tokenizer.get_vocab_size()

        added = self.tokenizer.get_added_tokens_decoder()
        ids = {token.content: i for i, token in added.items()}
        if "<|im_start|>" not in ids or "<|im_end|>" not in ids:
            raise UserError(f"{folder}: only ChatML is supported, and its tokens are missing")

        self.start = ids["<|im_start|>"]
        self.end = ids["<|im_end|>"]
        self.stops = {self.end, ids.get("<|endoftext|>", self.end)}
        self.encode = functools.lru_cache(256)(self._encode)  # a prompt is measured, then sampled

        # What the prompt says on the model's behalf. A template comes with a download, so we only
        # read it, and never run it.
        self.template = _template(folder)
        ending = self.template.rpartition("add_generation_prompt")[2]
        self.opening = ""
        if "enable_thinking" in self.template:  # Qwen3 can do either
            self.opening = "" if thinking else NO_THOUGHT
        elif "<think>" in ending:  # Thinking-2507's prompts open the thinking
            self.opening = "<think>\n" if thinking and "</think>" not in ending else NO_THOUGHT

    def _encode(self, text: str, outside: bool = False) -> list[int]:
        tokenizer = self.plain if outside else self.tokenizer
        return tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        ids = []
        for role, content in messages:
            body = self.encode(f"{role}\n{content}", role == "user")
            ids += [self.start, *body, self.end, *self.encode("\n")]
        return [*ids, self.start, *self.encode(f"assistant\n{self.opening}")]

    def response(self, text: str) -> list[int]:
        """Someone else's reply as the ids to train on, the stop token included."""
        if self.opening == "<think>\n":  # then even a reply with no thinking must close it
            thinking, rest = split_thinking(text)
            text = f"{thinking}\n</think>\n\n{rest}"
        return [*self.encode(text), self.end]

    def decode(self, ids: Sequence[int]) -> str:
        ids = [i for i in ids if i not in self.stops]
        text = self.tokenizer.decode(ids, skip_special_tokens=False)
        return self.opening + text if self.opening == "<think>\n" else text


def _template(folder: Path) -> str:
    if (path := model_file(folder, "chat_template.jinja")).exists():
        return path.read_text(encoding="utf-8")
    settings = model_file(folder, "tokenizer_config.json")
    return str(read_json(settings).get("chat_template", "")) if settings.exists() else ""
