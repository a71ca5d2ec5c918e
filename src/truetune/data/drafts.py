"""An example as the texts to tokenise: a chat's turns, or a document."""

import re
from dataclasses import dataclass, replace

from truetune.data.dialect import END_THINK, split_reasoning
from truetune.data.escaping import escaped
from truetune.data.examples import Chat, Dropped, Example, Labelled, Text, Tokens, Turn
from truetune.data.labels import labelled
from truetune.data.tally import Tally
from truetune.data.template import MARKER
from truetune.data.templated import found_turns, is_prompt
from truetune.data.turns import ChatFormat
from truetune.data.vocabulary import Vocabulary
from truetune.options import Options

Draft = list[Turn] | Text | Tokens | Labelled
_CHAT_START = re.compile(rf"\s*(<s>)?\s*({MARKER.pattern}|\[INST\])")


class HasReasoning(Exception):
    """A row has reasoning, and the template was set up for data that has none."""


@dataclass
class Drafter:
    vocabulary: Vocabulary
    form: ChatFormat | None
    """None for documents and ready tokens."""
    options: Options
    max_length: int
    thinks: bool | None
    """Whether reasoning is trained. None until the user or a row has said."""
    marked_up: bool
    """The documents are chats in the model's template, so their special tokens are meant."""
    tally: Tally

    def draft(self, number: int, example: Example) -> Draft | None:
        """None for a row that the user asked to leave out. Raises `BadRow`."""
        if isinstance(example, Tokens):
            return example
        if isinstance(example, Chat):
            self.tally.add_system(example.messages[0])
        if self.options.task == "classify":
            return labelled(example)
        if self.form is None:
            assert isinstance(example, Text)
            return self._document(number, example)
        if isinstance(example, Text):
            return self._templated(self.form, number, example.text)
        return self._chat(self.form, number, example)

    def _document(self, number: int, document: Text) -> Text:
        """Start and end tokens are added later, so any that the text has come off here."""
        tokenizer, text = self.vocabulary.tokenizer, document.text
        while self.vocabulary.start and text.startswith(tokenizer.bos_token):
            text = text.removeprefix(tokenizer.bos_token)
        if tokenizer.eos_token and text.rstrip().endswith(tokenizer.eos_token):
            text = text if document.continues else text.rstrip().removesuffix(tokenizer.eos_token)
        if self.marked_up:
            return replace(document, text=text)
        if _CHAT_START.match(text) and self.options.task is None:
            self.tally.add("foreign", number)
        if (safe := self.vocabulary.as_text(text)) != text:
            self.tally.add("special", number)
        return replace(document, text=safe)

    def _templated(self, form: ChatFormat, number: int, text: str) -> list[Turn]:
        start, text = self.vocabulary.tokenizer.bos_token, text.lstrip()
        if start and text.startswith(start * 2):
            self.tally.add("restarted", number)
            while text.startswith(start * 2):
                text = text.removeprefix(start)
        turns = found_turns(form.marks.start + text.removeprefix(form.marks.start), form.marks)
        if self.thinks is None and any(turn.reasoned for turn in turns):
            raise HasReasoning
        return turns[-1:] if self.options.train_on == "last" else turns

    def _chat(self, form: ChatFormat, number: int, chat: Chat) -> list[Turn] | None:
        if len(chat.messages) == 2 and is_prompt(chat.messages[0].content, form.marks):
            return self._templated(form, number, "".join(m.content for m in chat.messages))
        empty = False
        for at, message in enumerate(chat.messages):
            if message.role != "assistant":
                continue
            if message.reasoning or END_THINK in message.content:
                chat = self._with_reasoning_placed(form, chat, at)
            words = chat.messages[at].content.rstrip()
            if words.endswith(form.marks.stops):  # it would get a second
                *_, stop = form.marks.stop.finditer(words)
                chat = _changed(chat, at, content=(words := words[: stop.start()]))
            empty |= message.trained and not words and not message.calls
        if empty:
            self.tally.add("empty", number)
            if self.options.bad_rows == "drop":
                return None
        safe = chat if self.options.chat_template == "none" else escaped(chat, self.vocabulary)
        try:
            turns = self._bounded(form, safe)
        except Dropped as problem:
            if problem.what == "reasoning":
                self.tally.reasoning_lost = "forceable" if form.can_force else "lost"
            raise
        first, last = chat.messages[0].role, chat.messages[-1].role
        if safe is not chat:
            self.tally.add("special", number)
        if first == "assistant" or last != "assistant":
            self.tally.add("unprompted", number)
        if form.folds_system and first == "system":
            self.tally.add("folded", number)
        if chat.label is not None:
            self.tally.add_label(chat.label)
        return turns

    def _with_reasoning_placed(self, form: ChatFormat, chat: Chat, at: int) -> Chat:
        """Where the template knows nothing of reasoning, <think> in an answer is just text."""
        answer = chat.messages[at]
        if form.knows_reasoning or self.thinks is False:
            answer = split_reasoning(answer)
        if answer.reasoning and self.thinks is None:
            raise HasReasoning
        self.tally.reasoning_left_out |= bool(answer.reasoning) and not self.thinks
        reasoning = answer.reasoning if self.thinks else ""
        return _changed(chat, at, content=answer.content, reasoning=reasoning)

    def _bounded(self, form: ChatFormat, chat: Chat) -> list[Turn]:
        """Each turn repeats the chat so far, so those far past the limit are not all rendered."""
        turns, check_at = [], 8 * self.max_length
        for turn in form.turns(chat, only_last=self.options.train_on == "last"):
            turns.append(turn)
            if len(turn.prompt) > check_at and len(turns) > 1:
                check_at = 2 * len(turn.prompt)
                if len(self.vocabulary.encode([turn.prompt])[0]) > self.max_length:
                    last = list(form.turns(chat, only_last=True))
                    return turns if last == turns[-1:] else turns + last
        return turns


def _changed(chat: Chat, at: int, **changes: str) -> Chat:
    messages = chat.messages.copy()
    messages[at] = replace(messages[at], **changes)  # type: ignore[arg-type]
    return replace(chat, messages=messages)
