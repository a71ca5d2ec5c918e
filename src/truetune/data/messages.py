"""Chats as OpenAI, ShareGPT, Anthropic, Bedrock, Gemini and Cohere write them, in one form."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from truetune.data.examples import BadRow, Call, Message
from truetune.data.names import normal
from truetune.data.records import RepeatedKey, Written, check_limits, parse_json

MAX_MESSAGES = 2000
_SPEAKERS = {
    "system": "system developer",
    "user": "user human prompter customer",
    "assistant": "assistant gpt model bot chatbot ai chatgpt bing bard agent",
    "tool": "tool function observation ipython toolresponse functionresponse",
    "call": "functioncall toolcall",
}
ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
_USUAL_ROLES = ("system", "user", "assistant")
_IN_A_TEXT_PART = {"text", "thought", "thoughtsignature", "cachecontrol"}
_TRANSCRIPT = re.compile("\n\n(Human|Assistant): ?")
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")


def text_of(value: Any) -> str:
    """A cell as text. A number keeps its spelling, and a structure becomes JSON."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise BadRow("holds half of a character (a lone surrogate)") from None
        return value
    if is_missing(value):
        return ""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, bytes):
        raise BadRow("holds bytes where text belongs")
    if isinstance(value, BadRow):  # a cell that could not be read
        raise value
    value = plain(value)
    if isinstance(value, float):
        return str(_unwidened(value))
    if isinstance(value, bool | list | dict):
        return text_of(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def _unwidened(number: float) -> float:
    """Tables hand a float32 over as a float64, in which 3.8 has become 3.799999952316284."""
    with np.errstate(over="ignore"):
        narrow = np.float32(number)
    many_digits = float(f"{number:.11g}") != number and not number.is_integer()
    return float(str(narrow)) if many_digits and float(narrow) == number else number


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain(value: Any) -> Any:
    """Arrays, tuples and numpy's numbers as Python's own."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def structure(value: Any, what: str) -> Any:
    """Tables hold lists and objects as JSON text, and DataFrames hold lists as arrays."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return parse_json(value) if value.strip() else None
    except RepeatedKey:
        raise
    except BadRow as problem:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # As pandas writes a list into a CSV file. Python's parser takes much memory.
            if len(value) < 2**20 and isinstance(written := ast.literal_eval(value), list | dict):
                check_limits(written)
                return written
        raise BadRow(f"has {what} whose text {problem}") from None


def is_conversation(value: Any) -> bool:
    if isinstance(value, str) or not hasattr(value, "__len__") or isinstance(value, Mapping):
        return False
    first = next(iter(value), None)
    return isinstance(first, Mapping) and bool({"role", "from"} & first.keys())


def as_conversation(cell: Any) -> Any:
    """The messages that a table's cell holds as text. Any other cell stays as it is."""
    if isinstance(cell, str) and _WRITTEN_CHAT.match(cell):
        with suppress(BadRow):
            if is_conversation(messages := structure(cell, "messages")):
                return messages
    return cell


def read_messages(value: Any) -> list[Message]:
    if isinstance(value, str) and _TRANSCRIPT.match(value):
        said = _TRANSCRIPT.split(value)
        value = [{"role": r, "content": c} for r, c in zip(said[1::2], said[2::2], strict=True)]
    turns = structure(value, "a list of messages")
    if not isinstance(turns, list | tuple) or not turns:
        raise BadRow("has no list of messages")
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"has {len(turns):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise BadRow("has a message that is not an object with a role and content")
        role, content = turn.get("role"), turn.get("content")
        if len(turn) == 2 and type(content) is str and role in _USUAL_ROLES:
            messages.append(Message(role, text_of(content)))
        else:
            messages.extend(_read_turn(_fields(turn)))
    return messages


def _fields(value: Any) -> dict[str, Any]:
    """Arrow gives every object all the keys that any has, with None for the rest."""
    if not isinstance(value, Mapping):
        raise BadRow(f"has {text_of(value)[:40]!r} where an object belongs")
    return {normal(str(key)): item for key, item in value.items() if item is not None}


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _list(value: Any) -> list[Any]:
    value = plain(value)
    return [] if is_missing(value) else value if isinstance(value, list) else [value]


def _read_turn(turn: dict[str, Any]) -> Iterator[Message]:
    """One message, after any results of tools that it carries."""
    speaker = _first(turn, "role", "from", "author", "speaker")
    if speaker is None:
        yield from _read_exchange(turn)
        return
    role = ROLES.get(normal(str(speaker)))
    if role is None:
        raise BadRow(f"has the role {speaker!r}, which is none of system, user, assistant and tool")
    content = _first(turn, "content", "value", "parts", "text", "message")
    calls = _list(structure(_first(turn, "toolcalls", "functioncall"), "a tool call"))
    if role == "call":
        role, content, calls = "assistant", "", _list(structure(content, "a tool call"))
    if content is None and not calls:
        raise BadRow(f"has a message from {speaker} with no content")
    message = Message(
        role,
        "",
        reasoning=text_of(_first(turn, "reasoningcontent", "reasoning", "thinking")),
        calls=tuple(map(_read_call, calls)),
        call_id=text_of(turn.get("toolcallid")),
        name=text_of(turn.get("name")),
        trained=_is_trained(turn),
    )
    results: list[Message] = []
    if role == "tool" and not _are_parts(content):
        message.content = text_of(content)
    elif "parts" not in turn and _is_data(content):
        raise BadRow(f"has a message from {speaker} that is JSON data: write it as one string")
    else:
        for part in _list(content):
            _add_part(part, message, results)
    if role != "assistant" and (message.calls or message.reasoning):
        raise BadRow(f"has a tool call or reasoning in a message from {speaker}")
    yield from results
    if message.content or message.calls or not results:
        yield message


def _read_exchange(turn: dict[str, Any]) -> Iterator[Message]:
    """A turn that holds both sides, as in {"human": ..., "assistant": ...}."""
    roles = {**ROLES, "input": "user", "output": "assistant"}
    said = {roles[key]: text_of(value) for key, value in turn.items() if key in roles}
    if not said.keys() & {"user", "assistant"}:
        raise BadRow(f"has a message with no role, only {', '.join(turn) or 'nothing'}")
    return (Message(role, said[role]) for role in _USUAL_ROLES if said.get(role))


def _is_trained(turn: dict[str, Any]) -> bool:
    weight = 0 if turn.get("masked") else _first(turn, "weight", "train", "training", "loss")
    if weight not in (None, 0, 1):
        raise BadRow(f"has a message with the weight {weight!r}; only 0 and 1 are supported")
    return weight != 0


def _are_parts(content: Any) -> bool:
    """A tool's result may be any JSON, so only the plainest parts count as such."""
    parts = [_fields(part) if isinstance(part, dict) else {} for part in _list(content)]
    return all(
        part.keys() in ({"text"}, {"functionresponse"}, {"type", "text"}, {"type", "value"})
        and part.get("type", "text") == "text"
        for part in parts
    ) and bool(parts)


def _is_data(content: Any) -> bool:
    """Read as parts, ["a", "b"] would lose its commas, and {"text": "a", "tag": "b"} its tag."""
    if isinstance(content, str):
        return False
    items = _list(content)
    parts = [_fields(item) for item in items if isinstance(item, dict)]
    untyped = (part.keys() for part in parts if "text" in part and "type" not in part)
    return (len(items) > 1 and not parts) or any(keys - _IN_A_TEXT_PART for keys in untyped)


def _add_part(value: Any, message: Message, results: list[Message]) -> None:
    if not isinstance(value, dict):
        message.content += text_of(value)
        return
    part = _fields(value)
    kind = normal(str(part.get("type", "text" if "text" in part else next(iter(part), ""))))
    body = _first(part, kind, "value", "text")
    if kind in ("reasoning", "thinking", "reasoningcontent") or part.get("thought") is True:
        while isinstance(body, dict):
            body = _first(_fields(body), "reasoningtext", "text")
        message.reasoning += text_of(body)
    elif kind in ("text", "inputtext", "outputtext", "refusal"):
        message.content += text_of(body)
    elif kind in ("toolcall", "tooluse", "functioncall"):
        message.calls += (_read_call(structure(body, "a tool call") or part),)
    elif kind in ("toolresult", "functionresponse"):
        result = _fields(body or part)
        content = _first(result, "content", "response")
        results.append(
            Message(
                "tool",
                text_in(content) if _are_parts(content) else text_of(content),
                call_id=text_of(_first(result, "tooluseid", "id")),
                name=text_of(result.get("name")),
            )
        )
    else:
        raise BadRow(f"has content of the type {kind!r}, and only text can be trained")


def text_in(value: Any) -> str:
    """The text of a string, of parts, or of a message that has parts."""
    if isinstance(value, Mapping):
        value = _first(_fields(value), "parts", "content") or value
    message = Message("system", "")
    for part in _list(value):
        _add_part(part, message, [])
    return message.content


def _read_call(value: Any) -> Call:
    outer = _fields(value)
    call = _fields(outer.get("function", value))
    given = _first(call, "arguments", "input", "args", "parameters")
    arguments = plain(structure(given, "a tool call's arguments")) or {}
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        raise BadRow("has a tool call without a name, or whose arguments are not an object")
    text_of(arguments)
    return Call(text_of(call["name"]), arguments, text_of(_first(outer, "id", "tooluseid")))


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Definitions in the form that chat templates take: {"type": "function", "function": ...}."""
    tools: list[dict[str, Any]] = []
    for entry in _list(structure(value, "a list of tools")):
        fields = _fields(entry := structure(entry, "a tool"))
        if (group := _first(fields, "functiondeclarations", "tools")) is not None:
            tools += read_tools(group) or []
            continue
        function = _first(fields, "function", "toolspec") or entry
        if not isinstance(_fields(function).get("name"), str):
            raise BadRow("has a tool with no name")
        function = {key: item for key, item in function.items() if key != "type"}
        for key in function.keys() & {"input_schema", "inputSchema"}:
            schema = function.pop(key)
            function["parameters"] = _fields(schema).get("json", schema)
        tools.append({"type": "function", "function": without_gaps(function)})
    text_of(tools)
    return tools or None


def without_gaps(value: Any) -> Any:
    """Takes out the None that Arrow fills in. In a schema, only a default can mean it."""
    if isinstance(value, list):
        return [without_gaps(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: without_gaps(v) for k, v in value.items() if v is not None or k == "default"}
