"""Whether what a chat holds is still there after its template has rendered it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from truetune.data.examples import Dropped, Message


def end_of(text: str, rendered: str, start: int = 0) -> int:
    """Where the text ends in the rendering, or -1. It may be trimmed, or quoted as JSON."""
    text = text.strip()
    if (at := rendered.find(text, start)) >= 0:
        return at + len(text)
    for form in _spellings(text):
        if (at := rendered.find(form, start)) >= 0:
            return at + len(form)
    return -1


def _spellings(text: str) -> Iterator[str]:
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]
    escaped = text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    yield escaped.replace("'", "\\'")
    yield text.replace("\r\n", "\n").replace("\n\n", "\n")


def check_prompt(messages: Sequence[Message], tools: Any, prompt: str) -> None:
    """Earlier reasoning may go, since at inference it goes too."""
    for message in messages:
        if end_of(message.content, prompt) < 0 and not _has_as_data(message, prompt):
            raise Dropped(_CONTENT[message.role])
        if message.calls:
            _end_of_calls(message, prompt, 0)
    for tool in tools or ():
        function = tool["function"]
        if min(end_of(str(function.get(key, "")), prompt) for key in ("name", "description")) < 0:
            raise Dropped("tool definitions")


_CONTENT = {
    "system": "a system prompt",
    "user": "a user's message",
    "assistant": "an answer's text",
    "tool": "a tool's result",
}


def _has_as_data(message: Message, prompt: str) -> bool:
    """A template may parse a tool's result, and write it out in its own way."""
    try:
        return message.role == "tool" and _end_of_data(json.loads(message.content), prompt, 0) >= 0
    except (ValueError, RecursionError):
        return False


def end_of_answer(answer: Message, target: str) -> int:
    """Where the last of the answer's own words ends."""
    reasoned = end_of(answer.reasoning, target)
    if reasoned < 0:
        raise Dropped("reasoning")
    said = end_of(answer.content, target, reasoned)
    if said < 0:
        raise Dropped("text beside a tool call" if answer.calls else _CONTENT["assistant"])
    return max(said, _end_of_calls(answer, target, reasoned)) if answer.calls else said


def _end_of_calls(message: Message, rendered: str, at: int) -> int:
    end = at
    for call in message.calls:
        at = end_of(call.name, rendered, at)
        arguments = _end_of_data(call.arguments, rendered, at) if at >= 0 else -1
        if arguments < 0:
            raise Dropped("tool calls")
        end = max(end, arguments)
    return end


def _end_of_data(value: Any, rendered: str, start: int) -> int:
    """Every key and value must be there, in whatever order and syntax."""
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        ends = [start, *(_end_of_data(item, rendered, start) for item in items)]
        return -1 if min(ends) < 0 else max(ends)
    forms = [value] if isinstance(value, str) else [json.dumps(value), str(value)]
    ends = [end for form in forms if (end := end_of(form, rendered, start)) >= 0]
    return min(ends, default=-1)
