"""Rows that have no answer yet, as the very tokens that training would put in front of one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from truetune.data.class_texts import ClassTexts
from truetune.data.columns import UnclearShape, recognise
from truetune.data.dialect import ANSWER, SAID
from truetune.data.drafts import Drafter
from truetune.data.examples import BadRow, Chat, Example, Message, Text, Tokens
from truetune.data.labels import labelled
from truetune.data.names import normal
from truetune.data.reading import Reader
from truetune.data.records import Record
from truetune.data.setup import Setup
from truetune.data.shapes import Shape
from truetune.data.sources import Part, Source, open_source
from truetune.data.tally import Tally
from truetune.data.templated import is_prompt, is_templated
from truetune.data.vocabulary import Vocabulary
from truetune.findings import UsageError
from truetune.options import Options

_ANSWER_ROLES = ("answer", "label")
_NO_COLUMN = "\0"


class TooLong(BadRow):
    kind = "overlong"


def _prompt_shape(keys: Sequence[str], given: Mapping[str, str], task: str | None) -> Shape:
    with suppress(UnclearShape):
        if (shape := recognise(keys, given, None)).kind == "tokens":
            return shape
    asking = {role: name for role, name in given.items() if role not in _ANSWER_ROLES}
    try:
        shape = recognise([*keys, _NO_COLUMN], asking | {"answer": _NO_COLUMN}, None)
    except UnclearShape:
        likeliest = next((key for key in keys if not normal(key).endswith("id")), keys[0])
        raise UnclearShape("no column is named as the prompt", f"prompt={likeliest}") from None
    roles = {r: names for r, names in shape.roles.items() if r not in ("answer", "verdict")}
    return Shape(shape.kind, roles)


class PromptReader(Reader):
    """Needs no column of answers, and passes over any. A text file has a prompt on each line."""

    _recognise = staticmethod(_prompt_shape)

    def __init__(self, options: Options) -> None:
        super().__init__(replace(options, system=None))

    def examples(self, source: Source) -> Iterator[tuple[int, Example | BadRow]]:
        parts = [replace(part, read=partial(self._lines, part)) for part in source.parts]
        return super().examples(replace(source, parts=parts))

    @staticmethod
    def _lines(part: Part, wanted: set[str]) -> Iterator[Record]:
        for position, value in part.read(wanted):
            lines = value.text.split("\n") if isinstance(value, Text) else [value]
            yield from (Record(at, line) for at, line in enumerate(lines, position))


def fitting(options: Options, source: Source, reader: type[Reader]) -> Options:
    """With the run's --columns if the source has them, and else with none."""
    roles = options.columns or {}
    tried = [roles, {role: name for role, name in roles.items() if role != "system"}]
    if any(map(str.isdecimal, roles.values())):  # any table has a column 1, so names go first
        tried.insert(0, {})
    for columns in tried:
        with suppress(UsageError):
            _, first = next(
                reader(fit := replace(options, columns=columns or None)).examples(source)
            )
            if columns or not isinstance(first, Text):
                return fit
    return replace(options, columns=None)


class Prompter:
    def __init__(self, model: str, vocabulary: Vocabulary, options: Options) -> None:
        """`vocabulary` and `options` are a run's."""
        row = {"text": SAID} if options.task == "text" else {"prompt": SAID, "answer": SAID}
        setup = Setup(model, open_source([row]), replace(options, columns=None), vocabulary)
        self.vocabulary, self._system = vocabulary, options.system
        self.form = setup.form(bool(setup.asked_to_think)) if setup.is_chat else None
        self._texts, self._max_length = setup.texts, setup.max_length
        self._truncates = options.overlong == "truncate"
        self._templated = (options.columns or {}).keys() == {"text"}
        last = replace(options, train_on="last")
        thinks = setup.asked_to_think is not False
        self._drafter = Drafter(
            vocabulary, self.form, last, setup.max_length, thinks, marked_up=False, tally=Tally()
        )

    def tokens(self, example: Example) -> NDArray[np.int32]:
        """Raises `BadRow`."""
        if self._texts:
            return np.array(self._to_classify(self._texts, example), np.int32)
        if isinstance(example, Tokens):
            # Where only answers are targets, the last of them is what is asked for.
            starts = np.flatnonzero(example.is_target[2:] & ~example.is_target[1:-1]) + 2
            ids = example.ids[: starts[-1] if len(starts) else None].tolist()
            if max(ids, default=0) >= len(self.vocabulary.tokenizer):
                raise BadRow(f"has the token id {max(ids)}, which the model does not know")
        elif self.form is None:
            draft = self._drafter.draft(0, Text(last_words(example)))
            assert isinstance(draft, Text)
            ids = self.vocabulary.start + self.vocabulary.encode([draft.text])[0]
        else:
            assert isinstance(example, Chat)
            turns = self._drafter.draft(0, self._answered(example))
            assert isinstance(turns, list)
            ids = self.vocabulary.encode([turns[-1].prompt])[0]
        if not ids:
            raise BadRow("is empty, and the model needs a token to go on from")
        if len(ids) >= (context := self.vocabulary.context):
            raise TooLong(f"has {len(ids):,} tokens, and the model takes 1 to {context - 1:,}")
        return np.array(ids, np.int32)

    def _to_classify(self, texts: ClassTexts, example: Example) -> list[int]:
        row = labelled(example)
        row = row._replace(system=row.system or self._system or "")
        (ids,) = texts.whole([row])
        if len(ids) > self._max_length and not self._truncates:
            raise TooLong(
                f"has {len(ids):,} tokens, and the limit is {self._max_length:,} (--overlong "
                "truncate keeps what fits)"
            )
        if not (ids := texts.fitted(ids, row.system)):
            raise BadRow("has no token to read, padding aside")
        return ids

    def _answered(self, chat: Chat) -> Chat | Text:
        """With a stand-in for the answer, so that it goes the way of a training row."""
        assert self.form is not None
        messages = _unanswered(chat)
        if len(messages) == 1 and is_prompt(text := messages[0].content, self.form.marks):
            return Text(text + SAID)
        if len(messages) == 1 and self._templated and is_templated(text, self.form.marks):
            return Text(text)
        if self._system and messages[0].role != "system":
            messages.insert(0, Message("system", self._system))
        return Chat([*messages, ANSWER], chat.tools)


def _unanswered(chat: Chat) -> list[Message]:
    """A chat that ends with an answer asks for that answer."""
    messages = chat.messages[: -1 if chat.messages[-1].role == "assistant" else None]
    if all(message.role == "system" for message in messages):
        raise BadRow("has no message to answer")
    return messages


def last_words(example: Example) -> str:
    """What the model is to answer."""
    if isinstance(example, Chat):
        return _unanswered(example)[-1].content
    return example.text if isinstance(example, Text) else ""
