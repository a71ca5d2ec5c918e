"""What an answer's text says: its reasoning, its words and its tool calls.

Each template writes these in its own way, which is learned from small chats.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix

from truetune.data.dialect import ANSWER, END_THINK, QUESTION, SAID, THINK, THOUGHT, TOOLS, VALUE
from truetune.data.examples import BadRow, Call, Chat, Message
from truetune.data.turns import ChatFormat

Calls = list[tuple[str, str]]
"""Each call's name and arguments, in a spelling that ignores the order of either."""

_NAME, _KEY, _OTHER_KEY = "Zqnx", "Zqkx", "Zqlx"
_CALL = Call(_NAME, {_KEY: VALUE, _OTHER_KEY: VALUE})
_JSON = json.JSONDecoder(parse_float=lambda n: int(x) if (x := float(n)).is_integer() else x)


class AnswerReader:
    def __init__(self, form: ChatFormat | None) -> None:
        lead, _, trail = written(form, ANSWER).partition(SAID)
        self._lead, self._trail = lead.rpartition(END_THINK)[2].strip(), trail.strip()
        before, _, after = written(form, replace(ANSWER, reasoning=THOUGHT)).partition(THOUGHT)
        self._opener = before.strip() if after else THINK
        self._closer = after.partition(SAID)[0].strip() or END_THINK
        one, two = (
            self.split(written(form, Message("assistant", "", calls=(_CALL,) * count)))[1]
            for count in (1, 2)
        )
        self._syntax = _CallSyntax(one, two) if _NAME in one else None

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning, and what is said after it."""
        reasoning, _, words = text.rpartition(self._closer if self._closer in text else END_THINK)
        reasoning = reasoning.strip().removeprefix(self._opener).removeprefix(THINK)
        return reasoning.strip(), words.strip().removeprefix(self._lead).removesuffix(
            self._trail
        ).strip()

    def calls(self, text: str) -> Calls:
        return self._syntax.read(self.split(text)[1]) if self._syntax else []


def written(form: ChatFormat | None, answer: Message) -> str:
    """The answer as a model would give it, less its stop token; nothing if the format cannot."""
    with suppress(BadRow):
        if form:
            turn = next(form.turns(Chat([QUESTION, answer], TOOLS if answer.calls else None)))
            return re.sub(f"({form.marks.stop.pattern})$", "", turn.target)
    return ""


class _CallSyntax:
    """JSON, tags or Python, from the text of one call and of two."""

    def __init__(self, one: str, two: str) -> None:
        first, _, rest = one.partition(_NAME)
        to_value, _, between = rest.partition(_OTHER_KEY)[0].partition(VALUE)
        quote = mark if to_value.endswith(mark := _first_mark(between)) else ""
        self._as_json = f'"{_KEY}"' in rest
        self._before = rest.partition(_KEY)[0].rpartition(_NAME)[2].strip()
        self._between = between.removeprefix(quote)
        self._after = _first_mark(rest.rpartition(VALUE)[2].removeprefix(quote))

        handover = two.split(VALUE, 2)[-1].partition(_NAME)[0].removeprefix(quote).rstrip()
        shared = commonprefix([first.rstrip()[::-1], handover[::-1]])[::-1]  # noqa: RUF071
        later = shared if len(shared) > 1 else handover.lstrip("}")
        follower = mark if (mark := _first_mark(rest)).startswith("<|") else mark[:1]
        name = rf"\s*([\w.:/-]{{1,200}})(?=\s*{re.escape(follower)})"
        self._first = re.compile(_loosely(first) + name)
        self._next = re.compile(_loosely(later) + name) if two else self._first

    def read(self, text: str) -> Calls:
        calls, found = [], self._first.search(text)
        while found:
            arguments, following = self._arguments(text, found.end())
            calls.append((found[1], arguments))
            found = following
        return sorted(calls)

    def _arguments(self, text: str, start: int) -> tuple[str, re.Match[str] | None]:
        """And the call that follows them."""
        if self._as_json:
            with suppress(ValueError, RecursionError):
                value, end = _JSON.raw_decode(text, text.index("{", start))
                return json.dumps(value, sort_keys=True), self._next.search(text, end)
        following = self._next.search(text, start)
        pairs = text[start : following.start(1) if following else None].strip()
        if self._after and self._after in pairs:
            pairs = pairs.rpartition(self._after)[0]
        pieces = (pairs.split(self._before, 1)[-1] if self._before else pairs).split(
            self._between or None
        )
        return repr(sorted(piece.strip() for piece in pieces)), following


def _first_mark(text: str) -> str:
    """A tag, or else one character."""
    found = re.search(r"<[^<>]*>|\S", text)
    return found[0] if found else ""


def _loosely(text: str) -> str:
    """A pattern that minds no white space."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))
