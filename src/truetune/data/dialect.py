"""How a chat template wants its messages, learned by rendering small chats with it."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from truetune.data.examples import Call, Chat, Message, Refused
from truetune.data.template import Template
from truetune.findings import UsageError

# Words that no template holds, to find in what it renders.
SYSTEM, ASKED, SAID, AGAIN, THOUGHT, VALUE, RESULT = (f"Zq{letter}x" for letter in "abcdefg")
QUESTION, ANSWER = Message("user", ASKED), Message("assistant", SAID)
CALL = Message("assistant", "", calls=(Call("find", {"key": VALUE}, "call_0123456789abcdef"),))
CALL_RESULT = Message("tool", RESULT)
_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "What to find."}},
    "required": ["key"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Finds.", "parameters": _SCHEMA},
    }
]
THINK, END_THINK = "<think>", "</think>"
INLINE = "inline"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_INLINE = re.compile(rf"\s*{THINK}(.*?){END_THINK}\s*(.*)", re.S)


@dataclass(frozen=True)
class Dialect:
    parts: bool = False
    """Content is a list of parts, not text."""
    reasoning: str | None = None
    """Where reasoning goes: "field", "part" or `INLINE`. None if the template drops it."""
    text_arguments: bool = False
    """A call's arguments are JSON text, not an object."""
    short_ids: bool = False
    bare_calls: bool = False
    """A message with calls and no text has no `content`."""

    def spell(self, chat: Chat) -> list[dict[str, Any]]:
        """The messages as the template takes them, at inference too."""
        spelled = []
        waiting: dict[str, str] = {}  # the names of calls that have no result yet, by id
        for index, message in enumerate(chat.messages):
            entry: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.reasoning and self.reasoning == INLINE:
                entry["content"] = f"{THINK}\n{message.reasoning}\n{END_THINK}\n\n{message.content}"
            if message.name:
                entry["name"] = message.name
            if self.parts:
                entry["content"] = [{"type": "text", "text": entry["content"]}]
            if message.reasoning and self.reasoning == "field":
                entry |= dict.fromkeys(_REASONING_FIELDS, message.reasoning)
            elif message.reasoning and self.reasoning == "part":
                entry["content"] = [
                    {"type": "thinking", "thinking": message.reasoning},
                    {"type": "text", "text": message.content},
                ]
            if message.calls:
                ids = [self._id(call.id, f"{index}.{n}") for n, call in enumerate(message.calls)]
                entry["tool_calls"] = list(map(self._call, ids, message.calls))
                waiting = {i: call.name for i, call in zip(ids, message.calls, strict=True)}
                if self.bare_calls and not entry["content"]:
                    del entry["content"]
            if message.role == "tool":
                named = (i for i, name in waiting.items() if name == message.name)
                call_id = message.call_id or next(named, "") or next(iter(waiting), "")
                entry["tool_call_id"] = call_id = self._id(call_id, str(index))
                if name := waiting.pop(call_id, ""):
                    entry["name"] = name
            spelled.append(entry)
        return spelled

    def _id(self, given: str, place: str) -> str:
        if given and (not self.short_ids or (len(given) == 9 and given.isalnum())):
            return given
        return hashlib.sha256((given or place).encode()).hexdigest()[:9]

    def _call(self, call_id: str, call: Call) -> dict[str, Any]:
        arguments: Any = call.arguments
        if self.text_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}


def split_reasoning(message: Message) -> Message:
    """An answer that starts with <think>...</think>, with that as its reasoning."""
    if message.role == "assistant" and END_THINK in message.content and not message.reasoning:
        found = _INLINE.fullmatch(message.content)
        if found:
            return replace(message, reasoning=found[1].strip(), content=found[2])
    return message


def trial(template: Template, dialect: Dialect, *messages: Message, prompt: bool = False) -> str:
    """The rendering, or nothing if the template refuses the chat."""
    tools = TOOLS if any(message.calls for message in messages) else None
    try:
        return template.render(dialect.spell(Chat(list(messages))), tools, prompt=prompt)
    except Refused:
        return ""


def learn_dialect(template: Template) -> Dialect:
    def shows(dialect: Dialect, word: str, *messages: Message) -> bool:
        """As itself, and not within Python's spelling of a list or JSON that is encoded twice."""
        text = trial(template, dialect, *messages)
        garbled = (f"': '{word}'", f'\\"{word}', f'"text": "{word}"', f'"thinking": "{word}"')
        return word in text and not any(form in text for form in garbled)

    forms = [Dialect(parts=parts) for parts in (False, True)]
    dialect = next((d for d in forms if shows(d, SAID, QUESTION, ANSWER)), None)
    if dialect is None:
        try:
            template.render(Dialect().spell(Chat([QUESTION, ANSWER])), prompt=False)
            cause = "loses its answer"
        except Refused as problem:
            cause = str(problem)
        raise UsageError(
            f"The chat template cannot be used: a chat of one question and one answer {cause}. "
            "Give another with --chat-template FILE, MODEL or plain."
        )
    forms = [
        replace(dialect, short_ids=short, text_arguments=text, bare_calls=bare)
        for short, text, bare in product((False, True), repeat=3)
    ]
    calling = [d for d in forms if shows(d, VALUE, QUESTION, CALL)]
    calling = [d for d in calling if trial(template, d, QUESTION, CALL, CALL_RESULT)] or calling
    if calling:
        # Empty content can leave an empty block in front of the call; then there is to be none.
        dialect, bare = calling[0], replace(calling[0], bare_calls=True)
        usual, other = (
            trial(template, d, QUESTION, CALL).partition(VALUE) for d in (dialect, bare)
        )
        if bare in calling and len(other[0]) < len(usual[0]) and other[2] == usual[2]:
            dialect = bare
    places = [("field", ANSWER), ("field", CALL), ("part", ANSWER)]
    for place, answer in places + [(INLINE, ANSWER)] * (THINK in template.source):
        form = replace(dialect, reasoning=place)
        if shows(form, THOUGHT, QUESTION, replace(answer, reasoning=THOUGHT)):
            return form
    return dialect


def with_system(template: Template, dialect: Dialect, default: str | None) -> tuple[Template, bool]:
    """Writes --system into the template. Where that has no system role, the text goes in front of
    the first question, and the second value is True."""
    prelude = ""
    if default:
        first = dialect.spell(Chat([Message("system", default)]))
        prelude += (
            "{% if messages[0].role != 'system' %}"
            f"{{% set messages = {first!r} + messages %}}{{% endif %}}\n"
        )
    folds = SYSTEM not in trial(template, dialect, Message("system", SYSTEM), QUESTION, prompt=True)
    if folds:
        gap = [{"type": "text", "text": "\n\n"}] if dialect.parts else "\n\n"
        content = f"messages[0].content + {gap!r} + messages[1].content"
        prelude += (
            "{% if messages[0].role == 'system' and messages[1:] and messages[1].role == 'user' %}"
            f"{{% set messages = [{{'role': 'user', 'content': {content}}}] + messages[2:] %}}"
            "{% endif %}\n"
        )
    return replace(template, prelude=prelude), folds
