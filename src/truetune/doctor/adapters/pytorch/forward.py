"""Hooks around a model's forward pass, which its copies and pickles leave behind."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from truetune.doctor.adapters.pytorch.compiled import shut_out
from truetune.doctor.adapters.pytorch.sandbox import experimenting
from truetune.doctor.session import Watch

Listener = Callable[[Any, Any], None]


def listen(watch: Watch, model: nn.Module, called: Listener, returned: Listener) -> ExitStack:
    """To the user's own calls, as `called(args, kwargs)` and `returned(args, output)`."""
    hooks = ExitStack()
    hooks.enter_context(
        model.register_forward_pre_hook(_Hook(watch, called), prepend=True, with_kwargs=True)
    )
    hooks.enter_context(model.register_forward_hook(_Hook(watch, returned)))
    return hooks


class _Hook:
    def __init__(self, watch: Watch, listener: Listener) -> None:
        self._watch, self._listener = watch, listener

    @shut_out
    def __call__(self, module: nn.Module, args: Any, details: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if not (experimenting() or getattr(module, "_is_replica", False)):
            with self._watch.shield():
                self._listener(args, details)

    def __reduce__(self) -> tuple[Any, ...]:
        # A no-op from the standard library, so that a pickled model loads without truetune.
        return functools.partial, (sys.audit, "truetune.hook")
