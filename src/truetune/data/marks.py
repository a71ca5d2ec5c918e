"""The text with which a chat template opens and ends an answer, learned from small chats."""

import re
from dataclasses import dataclass

from truetune.data.dialect import (
    AGAIN,
    ANSWER,
    ASKED,
    CALL,
    CALL_RESULT,
    QUESTION,
    RESULT,
    SAID,
    VALUE,
    Dialect,
    trial,
)
from truetune.data.examples import Message
from truetune.data.template import Template
from truetune.data.vocabulary import Vocabulary
from truetune.findings import UsageError


@dataclass(frozen=True)
class Marks:
    starts: bool
    """A chat begins with the tokenizer's start token."""
    header: str
    """What stands in front of every answer."""
    cue: str
    """What an inference prompt has after the header, such as the start of a reasoning block."""
    answer_end: str
    call_end: str
    stops: tuple[str, ...]
    """Every token at which generation must stop."""


def learn_marks(template: Template, dialect: Dialect, vocabulary: Vocabulary) -> Marks:
    def between(start: str, end: str | None, *messages: Message, prompt: bool = False) -> str:
        after = trial(template, dialect, *messages, prompt=prompt).partition(start)[2]
        return after.partition(end)[0] if end else after

    def shared(a: str, b: str) -> str:
        return a[: vocabulary.shared_start(a, b)]

    markers = vocabulary.markers.findall
    chat = (QUESTION, ANSWER, Message("user", AGAIN))
    invitation = between(ASKED, None, QUESTION, prompt=True)
    opening = shared(invitation, between(ASKED, SAID, *chat, prompt=True) or invitation)
    question_end = shared(opening, between(ASKED, None, QUESTION))
    header = opening.removeprefix(question_end).lstrip() or opening.lstrip()

    last, midway = between(SAID, None, *chat[:2]), between(SAID, AGAIN, *chat, prompt=True)
    # What only a whole chat ends with is no part of its last answer, unless nothing else ends it.
    closing = markers(shared(last, midway)) or markers(last)
    known = [token for token in closing if token in vocabulary.stops]
    general = [token for token in closing if token in markers(question_end)[:1]]
    ends = known[:1] or general[:1] or closing[-1:] or markers(midway)[:1] or vocabulary.stops[:1]
    if not ends:
        raise UsageError(
            "Neither the chat template nor the tokenizer has a token that ends an answer. Give a "
            "--chat-template that has one."
        )

    after_call = between(VALUE, None, QUESTION, CALL)
    if closing:
        closing = markers(after_call)
        stops = [token for token in closing if token in (*ends, *vocabulary.stops)]
        call_ends = stops[:1] or closing[-1:]
    else:  # as with answers, the token that opens the next message
        to_result = between(VALUE, RESULT, QUESTION, CALL, CALL_RESULT, prompt=True)
        call_ends = markers(to_result.removeprefix(shared(after_call, to_result)))[:1]
    every = tuple(dict.fromkeys([*ends, *call_ends, *vocabulary.stops]))
    start = vocabulary.tokenizer.bos_token
    return Marks(
        starts=bool(start) and trial(template, dialect, QUESTION, prompt=True).startswith(start),
        header=header,
        cue=invitation.removeprefix(opening),
        answer_end=ends[0],
        call_end=(call_ends or ends)[0],
        stops=every,
    )


def stop_pattern(marks: Marks) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, marks.stops)))
