"""JSON and JSONL, told apart by their content, since people mix up the two names."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import Any, TextIO

from truetune.data.examples import BadRow
from truetune.data.names import ANSWER, IDS, MESSAGES, PROMPT, SYSTEM, TOOLS, normal
from truetune.data.records import (
    DECODER,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Record,
    RepeatedKey,
    choose_part,
    limited,
    parse_json,
    unread,
)
from truetune.findings import UsageError

MAX_DOCUMENT_SIZE = 2**30
"""A JSON document is read whole. JSONL has no such limit."""
_SPACE = re.compile(r"\s*")
_WITHIN_A_ROW = {*TOOLS, *SYSTEM, *PROMPT[:2], *ANSWER[:2], "history"}


def is_json_lines(file: TextIO) -> bool:
    """Whether there are several lines, and one of the first few is a whole row by itself."""
    lines = [line for _ in range(50) if (line := file.readline(MAX_ROW_SIZE)).strip()][:5]
    if len(lines) < 2 or (lines[0].lstrip()[0] == "[" and not lines[0].endswith("\n")):
        return False
    if _is_whole(lines[0]):
        return True
    # The first line is either a broken row or the start of a longer value.
    first = lines[0].strip()
    opens = first.startswith("[") or first.endswith(("[", "{"))
    return not opens and any(line[0] == "{" and _is_whole(line) for line in lines)


def _is_whole(line: str) -> bool:
    return type(_line(line)) is not BadRow  # a `RepeatedKey` is whole


def json_lines(file: TextIO) -> Iterator[Record]:
    for number in count(1):
        line = file.readline(MAX_ROW_SIZE + 1)
        if not line:
            return
        if len(line) > MAX_ROW_SIZE:
            yield Record(number, BadRow(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_SIZE)
        elif not line.isspace():
            yield Record(number, _line(line))


def _line(line: str) -> Any:
    try:
        return parse_json(line.removeprefix("\ufeff"))  # files joined with `cat` keep their marks
    except BadRow as problem:
        return problem


def json_document(file: TextIO, name: str, key: str | None) -> Iterator[Record]:
    """An array, an array under a key, or objects one after another."""
    text = file.read(MAX_DOCUMENT_SIZE + 1)
    if len(text) > MAX_DOCUMENT_SIZE:
        raise UsageError(f"{name} is past the limit for a JSON document, 1 GiB. Save it as JSONL.")
    reader = _Reader(text)
    try:
        while not reader.at_end():
            if reader.sees("[") and not key:
                yield from reader.array()
            else:
                yield from _object(reader, name, key)
    except json.JSONDecodeError as error:
        place = f"{name} line {error.lineno}"
        raise UsageError(
            f"{place} is not valid JSON ({error.msg}: column {error.colno})."
        ) from None
    except RepeatedKey as problem:
        raise UsageError(f"The JSON from {name} line {reader.line()} on {problem}.") from None
    except RecursionError:
        raise UsageError(f"{name} line {reader.line()} {TOO_DEEP}.") from None


def _object(reader: "_Reader", name: str, key: str | None) -> Iterator[Record]:
    """The rows under one of its keys or, if it holds none, the object as a row."""
    start, line = reader.at, reader.line()
    first = bool(_SPACE.fullmatch(reader.text, 0, start))
    value = reader.value()
    fields = value if isinstance(value, dict) else {}
    alone = first and reader.at_end()
    if alone and not key and (columns := _columns(fields)):
        rows = zip(*columns, strict=True)
        yield from (limited(line, dict(zip(fields, row, strict=True))) for row in rows)
        return
    tables = [k for k, v in fields.items() if _is_table(v) and normal(k) not in _WITHIN_A_ROW]
    if not alone or not tables or any(_is_chat(k, fields[k]) for k in tables):
        if key:
            raise UsageError(f"{name} has no rows under a key. Leave out {':' + key!r}.")
        yield limited(line, value)
        return
    wanted = choose_part(name, "key", tables, key)
    if key is None:
        yield from unread(name, tables, wanted)
    reader.at = start
    for _ in reader.items("}"):
        found = reader.value() == wanted
        reader.expect(":")
        if found:
            yield from reader.array()
        else:
            reader.value()


def _columns(fields: dict[str, Any]) -> list[list[Any]]:
    """An object of columns, as pandas and datasets write: lists, or objects keyed by row number."""
    keyed = (cells for cells in fields.values() if isinstance(cells, dict))
    numbers = dict.fromkeys(chain.from_iterable(keyed))
    columns = [
        list(map(cells.get, numbers)) if isinstance(cells, dict) else cells
        for cells in fields.values()
        if (isinstance(cells, dict) and all(map(str.isdecimal, cells)))
        or (isinstance(cells, list) and cells and not _is_table(cells))
    ]
    is_row = any(normal(key) in IDS for key in fields)
    whole = len(columns) == len(fields) and len(set(map(len, columns))) == 1
    return columns if whole and not is_row else []


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def _is_chat(key: str, items: list[Any]) -> bool:
    return normal(key) in MESSAGES and not any(normal(k) in MESSAGES for k in map(str, items[0]))


class _Reader:
    """Steps through the outermost brackets, so that each row has a line. `json` does the rest."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self._counted, self._lines = 0, 1

    def line(self) -> int:
        self._lines += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._lines

    def at_end(self) -> bool:
        self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
        return self.at == len(self.text)

    def sees(self, mark: str) -> bool:
        return not self.at_end() and self.text[self.at] == mark

    def expect(self, mark: str) -> None:
        if not self.sees(mark):
            raise json.JSONDecodeError(f"Expecting {mark!r}", self.text, self.at)
        self.at += 1

    def value(self) -> Any:
        self.at_end()
        value, self.at = DECODER.raw_decode(self.text, self.at)
        return value

    def items(self, closing: str) -> Iterator[None]:
        """Stops in front of each item within the brackets that open here."""
        self.at_end()
        self.at += 1
        while not self.sees(closing):
            yield
            if not self.sees(closing):
                self.expect(",")
        self.at += 1

    def array(self) -> Iterator[Record]:
        return (limited(self.line(), self.value()) for _ in self.items("]"))
