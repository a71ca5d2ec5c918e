"""The kinds of value that options and arguments take, read from text, YAML or Python."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, get_args

from truetune.findings import UsageError

Shard = Literal["auto", "on", "off"]
Tracker = Literal["tensorboard", "wandb"]

COLUMN_ROLES = ("prompt", "answer", "text", "label", "system", "messages")
LONGEST_QUOTED = 200


@dataclass(frozen=True)
class Kind:
    """How an option's value is read, from text or from Python. `read` raises ValueError."""

    metavar: str
    expected: str
    read: Callable[[Any], Any]

    def take(self, name: str, value: Any) -> Any:
        """`read`, with a refusal that names the flag or the argument."""
        try:
            return self.read(value)
        except (ValueError, TypeError, OverflowError):
            given = repr(value)
            given = given if len(given) <= LONGEST_QUOTED else f"this {type(value).__name__}"
            raise UsageError(f"{name} takes {self.expected}, not {given}.") from None


def one_of(literal: Any) -> Kind:
    names = get_args(literal)
    return Kind("|".join(names), f"one of {', '.join(names)}", lambda v: names[names.index(v)])


def _number(cast: type, expected: str, allowed: Callable[[float], bool]) -> Kind:
    def read(value: Any) -> Any:
        number = cast(value)
        if isinstance(value, bool) or number != float(value) or not math.isfinite(number):
            raise ValueError
        if not allowed(number):
            raise ValueError
        return number

    return Kind("N" if cast is int else "X", expected, read)


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError
    return os.fspath(value)


def _path(value: Any) -> str:
    if not _text(value) or "\0" in _text(value):
        raise ValueError
    return os.path.expanduser(value)  # noqa: PTH111


def _names(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not names or not all(_text(name).strip() for name in names):
        raise ValueError
    return tuple(name.strip() for name in names)


def _trackers(value: Any) -> tuple[str, ...]:
    names = () if value in ("none", (), []) else _names(value)
    if not set(names) <= set(get_args(Tracker)):
        raise ValueError
    return tuple(dict.fromkeys(names))


def _pairs(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    pairs = (pair.split("=", 1) for pair in _names(value))
    return {key.strip(): item.strip() for key, item in pairs}


def _columns(value: Any) -> dict[str, str]:
    columns = {role: str(name) for role, name in _pairs(value).items()}
    if not set(columns) <= set(COLUMN_ROLES):
        raise ValueError
    return columns


def _template_args(value: Any) -> dict[str, Any]:
    if not isinstance(value, str):
        return _pairs(value)
    if value.lstrip().startswith("{"):
        return dict(json.loads(value))
    words = {"true": True, "false": False, "null": None}
    return {
        key: int(item) if item.isdecimal() else words.get(item.lower(), item)
        for key, item in _pairs(value).items()
    }


def _evaluation(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        try:
            value = float(_text(value))
        except ValueError:
            return _text(value)
    if not isinstance(value, Real):
        return value
    if not 0 < float(value) < 1:
        raise ValueError
    return float(value)


def _shard(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads on and off so
        return "on" if value else "off"
    return one_of(Shard).read(value)


def _size(value: Any) -> int:
    match = re.fullmatch(r"([\d.]+) *(?:([kmgt])(i?)b?|b)?", str(value).strip().lower())
    if not match:
        raise ValueError
    number, unit, binary = match.groups()
    size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))
    if size < 2**20:  # a bare "12" means gigabytes to its writer
        raise ValueError
    return size


SWITCH = Kind("", "true or false", lambda v: (False, True)[(False, True).index(v)])
COUNT = _number(int, "a whole number from 1", lambda n: n >= 1)
SEED = _number(int, "a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32)
POSITIVE = _number(float, "a number above 0", lambda x: x > 0)
NOT_NEGATIVE = _number(float, "a number from 0", lambda x: x >= 0)
SHARE = _number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
WARMUP = _number(float, "whole steps, or a share below 1", lambda x: 0 <= x < 1 or x == abs(x // 1))
PATH = Kind("PATH", "a path", _path)
MODEL = Kind("MODEL", "a Hub name or a folder", _path)
TEXT = Kind("TEXT", "text", _text)
MODULES = Kind("NAME,...", "module names", _names)
TRACKERS = Kind("NAME,...", "tensorboard, wandb, both, or none", _trackers)
SHARD = replace(one_of(Shard), read=_shard)
COLUMNS = Kind("ROLE=NAME,...", f"ROLE=NAME pairs with roles {', '.join(COLUMN_ROLES)}", _columns)
TEMPLATE_ARGS = Kind("NAME=VALUE,...", "NAME=VALUE pairs or a JSON object", _template_args)
EVALUATION = Kind("DATA|SHARE|none", "data, a share between 0 and 1, or none", _evaluation)
SIZE = Kind("SIZE", "a size with its unit, such as 12GiB", _size)
