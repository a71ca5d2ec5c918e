"""Records: a container's rows as plain Python values, and the limits on one row."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from truetune.data.examples import BadRow
from truetune.findings import UsageError

MAX_ROW_SIZE = 16 * 2**20
"""In characters. A million tokens of English are about a quarter of it."""
MAX_DEPTH = 64
TOO_LARGE = f"is larger than the limit for one row, {MAX_ROW_SIZE // 2**20} MiB"
TOO_DEEP = f"is nested deeper than the limit, {MAX_DEPTH} levels"


class Record(NamedTuple):
    position: int
    """The line on which it starts or, in a container without lines, its row; from 1."""
    value: Any
    """A `BadRow` if it could not be read."""


class Title(str):
    """A line above a table's header."""


class Unread(str):
    """A sheet or a key that has rows and is passed over, named as DATA would name it."""


class Written(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class RepeatedKey(BadRow):
    """The text is valid JSON, but does not say which of two values is meant."""


def _one_value_a_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value != fields[key] and value is not fields[key]:  # NaN is not equal to itself
                raise RepeatedKey(f"has two values for the key {key!r:.60} in one object")
    return fields


DECODER = json.JSONDecoder(parse_float=Written, object_pairs_hook=_one_value_a_key)


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"is not valid JSON ({error.msg}: character {error.pos + 1})") from None
    except ValueError:
        raise BadRow("holds a number with thousands of digits") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_limits(value)
    return value


def check_limits(value: Any) -> None:
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, list | tuple):
                size += len(item)
                if set(map(type, item)) != {int}:  # token ids are flat
                    inner.extend(item)
            elif isinstance(item, Mapping):
                size += len(item)
                inner.extend(item.values())
            if size > MAX_ROW_SIZE:
                raise BadRow(TOO_LARGE)
        if not inner:
            return
        level = inner
    raise BadRow(TOO_DEEP)


def limited(position: int, value: Any) -> Record:
    try:
        check_limits(value)
    except BadRow as problem:
        return Record(position, problem)
    return Record(position, value)


def choose_part(name: str, kind: str, parts: list[str], wanted: str | None) -> str:
    """One of a container's sheets, keys or splits, which a user picks as in `data.xlsx:Sheet2`."""
    if wanted in parts:
        return wanted
    if wanted is None and (len(parts) == 1 or "train" in parts):
        return "train" if "train" in parts else parts[0]
    if not parts:
        raise UsageError(f"{name} has no rows.")
    problem = f"has no {kind} {wanted!r}" if wanted else f"has rows under more than one {kind}"
    raise UsageError(f"{name} {problem}: {parts}. Name one, as in '{name}:{parts[0]}'.")


def unread(name: str, parts: list[str], chosen: str) -> Iterator[Record]:
    return (Record(1, Unread(f"{name}:{part}")) for part in parts if part != chosen)
