"""Keeps a user's text as text, even where it spells a special token."""

from dataclasses import replace
from typing import Any

from truetune.data.dialect import END_THINK, THINK
from truetune.data.examples import Chat, Message
from truetune.data.vocabulary import BREAK, Vocabulary


def escaped(chat: Chat, vocabulary: Vocabulary) -> Chat:
    """The same object if the chat spells no special token."""
    if not chat.tools and not any(
        m.calls or m.reasoning or vocabulary.as_text(m.content) != m.content for m in chat.messages
    ):
        return chat
    messages = [_message(message, vocabulary) for message in chat.messages]
    safe = replace(chat, messages=messages, tools=_value(chat.tools, vocabulary))
    return chat if safe == chat else safe


def _message(message: Message, vocabulary: Vocabulary) -> Message:
    content = vocabulary.as_text(message.content)
    if message.role == "assistant":
        for tag in (THINK, END_THINK):
            content = content.replace(tag[0] + BREAK + tag[1:], tag)
    calls = (replace(call, arguments=_value(call.arguments, vocabulary)) for call in message.calls)
    reasoning = vocabulary.as_text(message.reasoning)
    return replace(message, content=content, reasoning=reasoning, calls=tuple(calls))


def _value(value: Any, vocabulary: Vocabulary) -> Any:
    if isinstance(value, dict):
        return {_value(key, vocabulary): _value(item, vocabulary) for key, item in value.items()}
    if isinstance(value, list):
        return [_value(item, vocabulary) for item in value]
    return vocabulary.as_text(value) if isinstance(value, str) else value
