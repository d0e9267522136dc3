"""Reading a model's reply. Only replies are parsed, never pages, and always in linear time.

<think>…</think>                        optional; tags inside it don't count
<summary>…</summary>                    the Synthesizer
<report>…</report>                      IterResearch, before its action
<tool_call>{"name": …, "arguments": {…}}</tool_call>   or   <answer>…</answer>
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, NamedTuple

from itersynth.episode import Action

MAX_ITEMS = 5  # calls in one reply, and queries or URLs in one call; further ones are dropped
A_CALL = re.compile("{|<function")  # and not a sentence about the tag
XML_FUNCTION = re.compile(r'<function(?:=| name=)"?(\w+)"?>')
XML_PARAMETER = re.compile(r'<parameter(?:=| name=)"?(\w+)"?>')


class Argument(NamedTuple):
    kind: type  # str, list (of strings), int, float or bool
    default: Any  # Parameter.empty, if the model has to give it


Signatures = Mapping[str, Mapping[str, Argument]]  # by tool, and by the argument's name


def split_thinking(reply: str) -> tuple[str, str]:
    """(thinking, the rest). The opening tag may be absent, since some prompts supply it."""
    reply = reply.strip()
    if reply.startswith(("<summary>", "<report>", "<tool_call>", "<answer>")):
        return "", reply  # no thinking, even if it goes on to quote a page that says </think>
    thinking, closed, rest = reply.partition("</think>")
    if closed or re.search(r"(?m)^<think>", reply):  # thinking that never closes is all there is
        return thinking.removeprefix("<think>").strip(), rest.strip()
    return "", reply


def join_thinking(thinking: str, rest: str) -> str:
    return f"<think>\n{thinking}\n</think>\n\n{rest}" if thinking else rest


class Element(NamedTuple):
    body: str
    start: int
    end: int
    opens_line: bool


def elements(text: str, tag: str) -> list[Element]:
    """Each <tag>…</tag> that holds something. Models also say "I will use the <answer> tag"."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    found = []
    end = 0

    for piece in text.split(closing)[:-1]:
        end += len(piece) + len(closing)
        # Of several openings, the real one is the last that begins a line, or else the last.
        *before, body = re.split(rf"(?m)^[ \t]*{opening}", piece)
        body = body if before else piece.rpartition(opening)[2]
        if opening in piece and body.strip() not in ("", "...", "…"):
            found.append(Element(body.strip(), end - len(closing) - len(body), end, bool(before)))
    return found


def tagged(text: str, tag: str) -> Element | None:
    """The element that the model meant: the first that begins a line or, failing that, the last."""
    found = elements(text, tag)
    return next((element for element in found if element.opens_line), found[-1] if found else None)


def parse_text(reply: str, tag: str) -> str | None:
    """What <tag> holds or, with no tag, all that follows the thinking.

    None stands for malformed.
    """
    text = split_thinking(reply)[1]
    if not tag:
        return text or None
    element = tagged(text, tag)
    return element.body if element else None


def parse_step(
    reply: str, tools: Signatures, with_report: bool = False
) -> tuple[str | None, Action | None]:
    """The report, if one is expected, and the action. None stands for malformed."""
    text = split_thinking(reply)[1]
    if not with_report:
        return None, parse_action(text, tools)
    if report := tagged(text, "report"):
        return report.body, parse_action(text[report.end :], tools)
    if "<report>" in text.rpartition("</report>")[2]:
        return None, None  # cut off inside the report: what it quotes is no action
    return None, parse_action(text, tools)


def parse_action(text: str, tools: Signatures) -> Action | None:
    """An answer that comes first and begins its line is the action. If not, any calls are."""
    answer = tagged(text, "answer")
    calls = [
        call for call in elements(text, "tool_call") if call.opens_line or A_CALL.search(call.body)
    ]
    if answer and (not calls or (answer.opens_line and answer.start < calls[0].start)):
        return Action("answer", {"text": unboxed(answer.body)})

    actions = [parse_call(call.body, tools) for call in calls[:MAX_ITEMS]]
    if not actions or None in actions:
        return None
    if len(actions) == 1:
        return actions[0]
    return Action("several", {"calls": [list(action) for action in actions if action]})


def runs_on(reply: str) -> bool:
    """Whether anything follows the last tool call."""
    text = split_thinking(reply)[1]
    calls = elements(text, "tool_call")
    return bool(calls and text[calls[-1].end :].strip())


def unboxed(answer: str) -> str:
    r"""What \boxed{…} holds, as models trained on mathematics write. Two boxes are a hedge."""
    if answer.count("\\boxed{") != 1:
        return answer
    inside = answer.partition("\\boxed{")[2]
    depth = 1

    for brace in re.finditer("[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            plain = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", inside[: brace.start()])
            return re.sub(r"\\([ %$&#_])", r"\1", plain).strip() or answer
    return answer


def parse_call(body: str, tools: Signatures) -> Action | None:
    try:
        call = _from_xml(body, tools) if body.startswith("<") else json.loads(body)
        arguments = {}
        for name, (kind, default) in tools[call["name"]].items():
            value = call["arguments"].get(name, default)
            if value is not default or default is Parameter.empty:
                value = _checked(value, kind)
                if kind is list and name in ("query", "url"):
                    value = value[:MAX_ITEMS]
            arguments[name] = value
        return Action(call["name"], arguments)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        return None


def _from_xml(body: str, tools: Signatures) -> dict[str, Any]:
    """<function=search><parameter=query>…</parameter></function>, as newer Qwen models write."""
    _, name, rest = XML_FUNCTION.split(body, maxsplit=1)
    arguments = {}
    for piece in rest.split("</parameter>")[:-1]:
        _, key, text = XML_PARAMETER.split(piece, maxsplit=1)
        is_text = key not in tools[name] or tools[name][key].kind in (str, list)
        arguments[key] = text.strip("\n") if is_text else json.loads(text.lower())
    return {"name": name, "arguments": arguments}


def _checked(value: Any, kind: Any) -> Any:
    """The value, if it is of this kind. A bare string is a list of one."""
    if kind is list and isinstance(value, str):
        value = _as_list(value)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if type(value) is not kind or kind is float or value == []:
        raise TypeError

    if kind in (str, list):
        # This fails unless every item is a string that UTF-8 can hold: "\ud800" is valid JSON.
        "".join(value).encode()
    return value


def _as_list(text: str) -> list[str]:
    """The string may itself be a list, in JSON's quotes or Python's."""
    for spelling in (text, text.replace("'", '"')):
        with suppress(ValueError):
            items = json.loads(spelling) if text.lstrip().startswith("[") else [text]
            if all(isinstance(item, str) for item in items):
                return items
    return [text]


def render_action(action: Action) -> str:
    if action.name == "answer":
        return f"<answer> {action.arguments['text']}</answer>"
    calls = (json.dumps(call._asdict(), ensure_ascii=False) for call in action.calls)
    return "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)


def repair(reply: str, tools: Signatures) -> str | None:
    """A teacher's reply with its tool call mended, if that is only a matter of form.

    It forgives a code fence, Python's quoting, a trailing comma, missing brackets or closing tag
    at the end, and arguments given as a JSON string or as `parameters`.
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
        except Exception:  # literal_eval alone raises five kinds
            continue
    return None
