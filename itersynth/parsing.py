"""Reading a model's reply. Only replies are ever parsed, never pages, and always in linear time.

<think>…</think>                        optional; tags inside it don't count
<summary>…</summary>                    the Synthesizer
<report>…</report>                      IterResearch, before its action
<tool_call>{"name": …, "arguments": {…}}</tool_call>   or   <answer>…</answer>
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping

from itersynth.episode import Action

MAX_ITEMS = 5  # queries or URLs in one call; further ones are dropped

Signatures = Mapping[str, Mapping[str, type]]  # tool → argument → list (required) or str


def split_thinking(reply: str) -> tuple[str, str]:
    """(thinking, the rest). The opening tag may be absent, since some prompts supply it."""
    reply = reply.strip()
    if reply.startswith(("<summary>", "<report>", "<tool_call>", "<answer>")):
        return "", reply  # no thinking, even if it goes on to quote a page that says </think>
    thinking, closed, rest = reply.partition("</think>")
    if closed or "<think>" in reply:  # thinking that never closes is all there is
        return thinking.removeprefix("<think>").strip(), rest.strip()
    return "", reply


def join_thinking(thinking: str, rest: str) -> str:
    return f"<think>\n{thinking}\n</think>\n\n{rest}" if thinking else rest


def tagged(text: str, tag: str) -> tuple[str | None, str]:
    """What the first <tag>…</tag> holds, or None, and the text after it."""
    inside, closed, after = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return (inside.strip(), after) if closed else (None, text)


def parse_summary(reply: str) -> str | None:
    return tagged(split_thinking(reply)[1], "summary")[0] or None


def parse_step(reply: str, tools: Signatures, with_report: bool = False) -> tuple[str | None, Action | None]:
    """The report, if one is expected, and the action. None stands for malformed."""
    text = split_thinking(reply)[1]
    report, text = tagged(text, "report") if with_report else (None, text)
    if with_report and report is None and "<report>" in text:
        return None, None  # cut off inside the report: what it quotes is no action
    first = re.search("<(tool_call|answer)>", text)
    body = tagged(text, first[1])[0] if first else None
    if not first or not body:
        return report, None
    return report, Action("answer", {"text": body}) if first[1] == "answer" else parse_call(body, tools)


def parse_call(body: str, tools: Signatures) -> Action | None:
    try:
        call = json.loads(body)
        name, given = call["name"], call["arguments"]
        arguments = {}
        for position, (argument, kind) in enumerate(tools[name].items()):
            value = given[argument] if position == 0 else given.get(argument, "")  # only the first is required
            items = value[:MAX_ITEMS] if kind is list and isinstance(value, list) else [value]
            # This fails unless every item is a string, and one that UTF-8 can hold: "\ud800" is valid JSON.
            "".join(items).encode()
            if not items:
                return None
            arguments[argument] = items if kind is list else value
        return Action(name, arguments)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def render_action(action: Action) -> str:
    if action.name == "answer":
        return f"<answer> {action.arguments['text']}</answer>"
    return f"<tool_call>{json.dumps(action._asdict(), ensure_ascii=False)}</tool_call>"


def repair(reply: str, tools: Signatures) -> str | None:
    """A teacher's reply with its tool call mended, if that is only a matter of form. Never used in training.

    It forgives a code fence, Python's quoting, a trailing comma, missing brackets or closing tag at the end,
    and arguments given as a JSON string or as `parameters`.
    """
    thinking, text = split_thinking(reply)
    before, opened, body = text.rpartition("<tool_call>")
    body = body.partition("</tool_call>")[0].strip().removeprefix("```json").strip("` \n")
    if not opened or len(body) > 2**16:
        return None
    for closing in ("", "}", "}}", "]}}"):
        try:
            with warnings.catch_warnings(action="ignore"):
                call = ast.literal_eval(body + closing)
            given = call.get("arguments", call.get("parameters"))
            given = json.loads(given) if isinstance(given, str) else given
            if action := parse_call(json.dumps({"name": call["name"], "arguments": given}), tools):
                return join_thinking(thinking, before + render_action(action))
        except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError):
            continue
    return None
