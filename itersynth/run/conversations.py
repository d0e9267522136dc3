"""Chat conversations as SFT data: OpenAI's `messages`, or ShareGPT's `conversations`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from itersynth.episode import Episode, Message, Question, Turn
from itersynth.files.errors import UserError
from itersynth.files.records import as_text, read_records, unpacked
from itersynth.files.storage import digest, file_digest, write_lines
from itersynth.parsing import join_thinking
from itersynth.run.episodes import to_record
from itersynth.services.chat_server import read_message

COLUMNS = ("messages", "conversations", "conversation")
# Each speaker's role for us, and the tag that Qwen's template puts around what it says.
ROLES = {
    **dict.fromkeys(["system", "developer"], ("system", "")),
    **dict.fromkeys(["user", "human"], ("user", "")),
    **dict.fromkeys(["assistant", "gpt"], ("assistant", "")),
    **dict.fromkeys(["tool", "observation"], ("user", "tool_response")),
    "function_call": ("assistant", "tool_call"),
}


def as_episodes(path: Path, cache_dir: Path, agent: str, prompts: str) -> Path:
    """A file of episodes: this one or, if it holds conversations, a copy in the cache folder."""
    if path.name == "episodes.jsonl" or not _holds_conversations(path):
        return path
    name = digest(file_digest(path), agent, prompts)[:24]
    copy = cache_dir.expanduser() / "lists" / f"conversations-{name}.jsonl"
    if not copy.exists():
        write_lines(copy, map(to_record, _episodes(path, agent, prompts)))
    return copy


def _holds_conversations(path: Path) -> bool:
    with path.open("rb") as file:  # a line of ours may be past the limit for other files
        if re.search(rb'"question_id".*"turns": \[', file.readline(2**20)):
            return False
    _, first = next(read_records(path, COLUMNS), (0, {}))
    return bool(first.keys() & COLUMNS)


def _episodes(path: Path, agent: str, prompts: str) -> Iterator[Episode]:
    for row, record in read_records(path, COLUMNS):
        try:
            turns = list(_turns(record))
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path}, row {row}: not a conversation ({error!r})") from None
        if not turns or not turns[0].messages:
            raise UserError(f"{path}, row {row}: a conversation needs a prompt, and then a reply")
        # The user vouches for it, so it counts as right.
        yield Episode(
            Question(str(row), ""), 0, agent, prompts, turns, correct=True, end="answered"
        )


def _turns(record: dict[str, Any]) -> Iterator[Turn]:
    """Each of the assistant's messages, as a reply to all before it."""
    system = as_text(record.get("system"))
    history = [Message("system", system)] if system else []
    column = next((name for name in COLUMNS if name in record), COLUMNS[0])

    for message in unpacked(record[column]):
        role, tag = ROLES[message.get("role") or message["from"]]
        text = join_thinking(*read_message({"content": message.get("value")} | message))
        if tag:
            text = f"<{tag}>\n{text}\n</{tag}>"
        if role == "assistant" and text and message.get("weight") != 0:
            yield Turn("assistant", history, text)
        history = [*history, Message(role, text)]
