"""An example as the texts to tokenise: a chat's turns, or a document."""

from dataclasses import dataclass, replace

from truetune.data.dialect import split_reasoning
from truetune.data.examples import BadRow, Chat, Example, Text, Tokens
from truetune.data.tally import Tally
from truetune.data.turns import ChatFormat, Turn
from truetune.data.vocabulary import Vocabulary
from truetune.options import Options

Draft = list[Turn] | Text | Tokens


class HasReasoning(Exception):
    """A row has reasoning, and the template was set up for data that has none."""


@dataclass
class Drafter:
    vocabulary: Vocabulary
    form: ChatFormat | None
    """None for documents and ready tokens."""
    options: Options
    max_length: int
    thinks: bool
    tally: Tally

    def draft(self, number: int, example: Example) -> Draft | None:
        """None for a row that the user asked to leave out. Raises `BadRow`."""
        if isinstance(example, Tokens):
            return example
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
        safe = text if self.options.chat_template == "none" else self.vocabulary.as_text(text)
        if safe != text:
            self.tally.add("special", number)
        return Text(safe, document.continues)

    def _templated(self, form: ChatFormat, number: int, text: str) -> list[Turn]:
        start = self.vocabulary.tokenizer.bos_token
        if start and text.startswith(start * 2):
            self.tally.add("restarted", number)
            while text.startswith(start * 2):
                text = text.removeprefix(start)
        if start and form.marks.starts and not text.startswith(start):
            text = start + text
        turns = form.found_turns(text)
        return turns if self.options.train_on == "answers" else turns[-1:]

    def _chat(self, form: ChatFormat, number: int, chat: Chat) -> list[Turn] | None:
        if len(chat.messages) == 2 and form.is_prompt(chat.messages[0].content):
            return self._templated(form, number, "".join(m.content for m in chat.messages))
        label = chat.label
        chat = self._reasoning(form, number, form.without_end_tokens(chat))
        if self.options.chat_template != "none" and (safe := form.as_text(chat)) is not chat:
            self.tally.add("special", number)
            chat = safe
        messages = chat.messages
        for m in messages:
            if m.role == "assistant" and m.trained and not (m.calls or m.content.strip()):
                self.tally.add("empty", number)
                if self.options.bad_rows == "drop":
                    return None
                break
        try:
            turns = self._bounded(form, chat)
        except BadRow:
            self.tally.loses_reasoning |= any(message.reasoning for message in messages)
            raise
        if messages[0].role == "assistant" or messages[-1].role != "assistant":
            self.tally.add("unprompted", number)
        if form.folds_system and messages[0].role == "system":
            self.tally.add("folded", number)
        if label is not None:
            self.tally.classes[label] = self.tally.classes.get(label, 0) + 1
        return turns

    def _reasoning(self, form: ChatFormat, number: int, chat: Chat) -> Chat:
        if not any(m.reasoning or "</think>" in m.content for m in chat.messages):
            return chat
        if (self.options.template_args or {}).get("enable_thinking") is False:
            self.tally.add("unreasoned", number)
            apart = map(split_reasoning, chat.messages)
            return replace(chat, messages=[replace(message, reasoning="") for message in apart])
        chat = form.with_reasoning_apart(chat)
        if not self.thinks and any(message.reasoning for message in chat.messages):
            raise HasReasoning
        return chat

    def _bounded(self, form: ChatFormat, chat: Chat) -> list[Turn]:
        """Each turn repeats the chat so far, so those far past the limit are not all rendered."""
        turns, check_at = [], 8 * self.max_length
        for turn in form.turns(chat, self.options.train_on):
            turns.append(turn)
            if len(turn.prompt) > check_at and len(turns) > 1:
                check_at = 2 * len(turn.prompt)
                if len(self.vocabulary.encode([turn.prompt])[0]) > 2 * self.max_length:
                    last = list(form.turns(chat, "last"))
                    return turns if last == turns[-1:] else turns + last
        return turns
