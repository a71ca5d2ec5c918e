"""A chat as turns: for each answer, the prompt that inference gives and the text to train."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from truetune.data import fidelity
from truetune.data.dialect import (
    END_THINK,
    INLINE,
    THINK,
    learn_dialect,
    split_reasoning,
    with_system,
)
from truetune.data.examples import BadRow, Chat, Message
from truetune.data.marks import learn_marks, stop_pattern
from truetune.data.template import Template
from truetune.data.vocabulary import BREAK, Vocabulary
from truetune.options import TrainOn

_HERE = "Zqhx"
"""Marks a place in a message, to find that place in a rendering."""
_OPEN_BLOCK = re.compile(r"(?:<([\w:]*think\w*)>|\[(THINK)\])\s*$")


class Turn(NamedTuple):
    prompt: str
    target: str


class NoAnswer(BadRow):
    pass


class ChatFormat:
    """A chat template, and all that was learned about it."""

    def __init__(
        self, template: Template, vocabulary: Vocabulary, system: str | None = None
    ) -> None:
        self.vocabulary = vocabulary
        self.thinking: bool | None = template.arguments.get("enable_thinking")
        self.dialect = learn_dialect(template)
        self.has_reasoning = self.dialect.reasoning is not None
        if self.thinking and not self.has_reasoning:
            self.dialect = replace(self.dialect, reasoning=INLINE)
        self.template, self.folds_system = with_system(template, self.dialect, system)
        self.marks = learn_marks(self.template, self.dialect, vocabulary)
        self._stop = stop_pattern(self.marks)
        self._closer = _closer(self.marks.header + self.marks.cue)

    def with_reasoning_apart(self, chat: Chat) -> Chat:
        """Where the template has no place for reasoning, <think> in an answer is just text."""
        if not self.has_reasoning and not self._closer:
            return chat
        return replace(chat, messages=[split_reasoning(message) for message in chat.messages])

    def turns(self, chat: Chat, train_on: TrainOn = "answers") -> Iterator[Turn]:
        messages = chat.messages
        answers = [
            at for at, m in enumerate(messages) if m.role == "assistant" and m.trained and at > 0
        ]
        if not answers:
            raise NoAnswer(
                "has no answer to train on: no message from the assistant after a prompt"
            )
        if train_on != "answers":
            # The last sequence holds the whole chat, but for reasoning that the template takes out.
            kept = [at for at in answers[:-1] if train_on == "all" and messages[at].reasoning]
            answers = [*kept, answers[-1]]
        spelled = self.dialect.spell(chat)
        checked = 0
        for at in answers:
            prompt = self.template.render(spelled[:at], chat.tools, prompt=True)
            fidelity.check_prompt(messages[checked:at], None if checked else chat.tools, prompt)
            checked = at + 1
            target = self._continuation(chat, spelled[: at + 1], prompt)
            yield Turn(
                prompt, self._ended(messages[at], self._closed(messages[at], prompt, target))
            )

    def _continuation(self, chat: Chat, spelled: list[dict[str, Any]], prompt: str) -> str:
        """What follows the prompt when the last message is rendered as the chat's last."""
        whole = self.template.render(spelled, chat.tools, prompt=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        *history, before, answer = chat.messages[: len(spelled)]
        history.append(replace(before, content=before.content + _HERE))

        def tail(*last: Message) -> str:
            marked = self.dialect.spell(Chat([*history, *last]))
            text = self.template.render(marked, chat.tools, prompt=not last)
            if _HERE not in text:
                raise fidelity.Dropped("a message")
            return text.partition(_HERE)[2].replace(_HERE, "")

        invitation, rest = tail(), tail(answer)
        if not rest.startswith(invitation) and self.has_reasoning and not answer.reasoning:
            try:
                thoughtless = tail(replace(answer, reasoning=_HERE))
            except BadRow:
                thoughtless = ""
            if thoughtless.startswith(invitation):
                rest = thoughtless
        # The answer's own first characters may happen to match the prompt's last.
        words = (answer.reasoning or answer.content).strip()
        own = rest.rfind(words) if words else -1
        return rest[self.vocabulary.shared_start(invitation, rest[:own] if own >= 0 else rest) :]

    def _closed(self, answer: Message, prompt: str, target: str) -> str:
        """If the prompt opens a reasoning block, the target closes it."""
        closer = self._closer and _closer(prompt[-40:])
        if not closer or closer in target:
            return target
        return f"{answer.reasoning}\n{closer}\n\n{target}"

    def _ended(self, answer: Message, target: str) -> str:
        stop = self._stop.search(target, fidelity.end_of_answer(answer, target))
        if stop:
            return target[: stop.end()]
        return target + (self.marks.call_end if answer.calls else self.marks.answer_end)

    def is_applied_to(self, text: str) -> bool:
        header = self.marks.header.rstrip()
        return bool(header) and header in text

    def is_prompt(self, text: str) -> bool:
        """Whether a prompt's text already has the template applied."""
        header = self.marks.header
        return bool(header) and text.endswith((header, header + self.marks.cue))

    def without_end_tokens(self, chat: Chat) -> Chat:
        """An answer that ends with its own end token would get a second."""
        for at, message in enumerate(chat.messages):
            if message.role == "assistant" and message.content.rstrip().endswith(self.marks.stops):
                *_, stop = self._stop.finditer(message.content)
                messages = chat.messages.copy()
                messages[at] = replace(message, content=message.content[: stop.start()])
                chat = replace(chat, messages=messages)
        return chat

    def found_turns(self, text: str) -> list[Turn]:
        """The turns of a text that already has the template applied."""
        marks, turns, end = self.marks, [], 0
        while marks.header and (at := text.find(marks.header, end)) >= 0:
            start = at + len(marks.header)
            if text.startswith(marks.cue, start):
                start += len(marks.cue)
            if not text[start:].strip():
                break
            stop = self._stop.search(text, start)
            end = stop.end() if stop else len(text)
            turns.append(Turn(text[:start], text[start:end] + ("" if stop else marks.answer_end)))
        if not turns:
            raise NoAnswer(f"has no answer: nothing follows the template's {marks.header!r}")
        return turns

    def as_text(self, chat: Chat) -> Chat:
        """The chat with each special token that it spells kept as text. The same object if none."""
        protect = self.vocabulary.as_text
        for m in chat.messages:
            if m.calls or m.reasoning or protect(m.content) != m.content:
                break
        else:
            if not chat.tools:
                return chat
        safe = Chat([self._message_as_text(m) for m in chat.messages], self._within(chat.tools))
        return chat if (safe.messages, safe.tools) == (chat.messages, chat.tools) else safe

    def _message_as_text(self, message: Message) -> Message:
        content = self._within(message.content)
        if message.role == "assistant":
            for tag in (THINK, END_THINK):
                content = content.replace(tag[0] + BREAK + tag[1:], tag)
        calls = tuple(
            replace(call, arguments=self._within(call.arguments)) for call in message.calls
        )
        return replace(
            message, content=content, reasoning=self._within(message.reasoning), calls=calls
        )

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._within(key): self._within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._within(item) for item in value]
        return self.vocabulary.as_text(value) if isinstance(value, str) else value


def _closer(prompt: str) -> str:
    """The tag that closes the reasoning block which the prompt leaves open, if it does."""
    found = _OPEN_BLOCK.search(prompt)
    return "" if not found else f"</{found[1]}>" if found[1] else f"[/{found[2]}]"
