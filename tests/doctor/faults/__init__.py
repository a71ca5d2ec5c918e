"""Faults that are caused for real. Each job takes `broken`, and a folder to write in."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    job: Callable
    code: str
    crashes: bool = False
    confirmed: bool = False
    """An experiment must bear the finding out."""
    fix: str = ""
    """What the finding's fix must say."""


def fault(code, **expected):
    return lambda job: Fault(job, code, **expected)
