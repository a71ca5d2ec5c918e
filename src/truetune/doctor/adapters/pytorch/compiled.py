"""Keeps the doctor out of `torch.compile`'s way, so that it compiles what it would unwatched."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., Any])

untraced = torch._disable_dynamo
"""Keeps a hook out of compiled code. `torch.compiler.disable` would import the compiler now."""


def passed_by(function: Function, callees: _FrameAction = _FrameAction.DEFAULT) -> Function:
    """Compiling may start in what it calls, but never in it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))
    return function


def shut_out(function: Function) -> Function:
    """Runs as Python in a compiled module's hooks. Unlike `untraced`, breaks no caller's graph."""
    return passed_by(function, _FrameAction.SKIP)


@contextmanager
def eagerly() -> Iterator[None]:
    """The doctor's shapes would cost compilations, and make the user's later graphs dynamic."""
    loaded = "torch._dynamo" in sys.modules
    stance = torch.compiler.set_stance("force_eager") if loaded else nullcontext()
    with stance, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield
