"""The text with which a chat template opens and ends an answer, learned from small chats."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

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


@dataclass(frozen=True, kw_only=True)
class Marks:
    start: str
    """The start token, if a chat begins with it."""
    openers: tuple[str, ...]
    """The tokens with which a user's message and an answer begin."""
    header: str
    """What stands in front of every answer."""
    cue: str
    """What an inference prompt has after the header, such as the start of a reasoning block."""
    result_end: str
    """The token after a tool's result, if the answer follows that with no header."""
    answer_end: str
    call_end: str
    earlier_end: str
    """The token that ends an answer in the history, if that is no stop token."""
    stops: tuple[str, ...]
    """Every token at which generation must stop."""

    @cached_property
    def stop(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.stops)))


class _Probe:
    def __init__(self, template: Template, dialect: Dialect, vocabulary: Vocabulary) -> None:
        self.template, self.dialect, self.vocabulary = template, dialect, vocabulary
        self.markers = vocabulary.markers.findall

    def after(self, word: str, *messages: Message, to: str = "", prompt: bool = False) -> str:
        rest = trial(self.template, self.dialect, *messages, prompt=prompt).partition(word)[2]
        return rest.partition(to)[0] if to else rest

    def shared(self, a: str, b: str) -> str:
        return a[: self.vocabulary.shared_start(a, b)]


def learn_marks(template: Template, dialect: Dialect, vocabulary: Vocabulary) -> Marks:
    probe = _Probe(template, dialect, vocabulary)
    chat = (QUESTION, ANSWER, Message("user", AGAIN))
    invitation = probe.after(ASKED, QUESTION, prompt=True)
    opening = probe.shared(
        invitation, probe.after(ASKED, *chat, to=SAID, prompt=True) or invitation
    )
    opening = re.split("</?think>", opening)[0]
    question_end = probe.shared(opening, probe.after(ASKED, QUESTION))
    header = opening.removeprefix(question_end).lstrip() or opening.lstrip()

    last, midway = probe.after(SAID, *chat[:2]), probe.after(SAID, *chat, to=AGAIN, prompt=True)
    # What only a whole chat ends with is no part of its last answer, unless nothing else ends it.
    closing = probe.markers(probe.shared(last, midway)) or probe.markers(last)
    if last.endswith(header):  # the template prompts for an answer whether asked to or not
        closing = closing[:1]
    known = [token for token in closing if token in vocabulary.stops]
    ends = known[:1] or closing[-1:] or probe.markers(midway)[:1] or vocabulary.stops[:1]
    if not ends:
        raise UsageError(
            "Neither the chat template nor the tokenizer has a token that ends an answer. Give a "
            "--chat-template that has one."
        )
    call_ends = _call_ends(probe, [*ends, *vocabulary.stops], closed=bool(closing))
    stops = tuple(dict.fromkeys([*ends, *call_ends, *vocabulary.stops]))

    start = vocabulary.tokenizer.bos_token or ""
    resumed = probe.after(RESULT, QUESTION, CALL, CALL_RESULT, prompt=True)
    earlier = probe.markers(midway)
    return Marks(
        start=start if trial(template, dialect, QUESTION, prompt=True).startswith(start) else "",
        openers=(*[m for m in earlier if m not in closing][:1], *probe.markers(header)[:1]),
        header=header,
        cue=invitation.removeprefix(opening),
        result_end="" if header in resumed else "".join(probe.markers(resumed)[-1:]),
        answer_end=ends[0],
        call_end=(call_ends or ends)[0],
        earlier_end="" if set(earlier) & set(stops) else "".join(earlier[:1]),
        stops=stops,
    )


def _call_ends(probe: _Probe, stops: list[str], *, closed: bool) -> list[str]:
    """The token that ends a tool call, if there is one. `closed`: answers have their own."""
    after = probe.after(VALUE, QUESTION, CALL)
    if not closed:  # as for answers, the token that opens the next message
        to_result = probe.after(VALUE, QUESTION, CALL, CALL_RESULT, to=RESULT, prompt=True)
        return probe.markers(to_result.removeprefix(probe.shared(after, to_result)))[:1]
    closing = probe.markers(after)
    if known := [token for token in closing if token in stops]:
        return known[:1]
    two = probe.markers(probe.after(VALUE, QUESTION, replace(CALL, calls=CALL.calls * 2)))
    return [token for token in closing[-1:] if two.count(token) < 2]  # not one between two calls
