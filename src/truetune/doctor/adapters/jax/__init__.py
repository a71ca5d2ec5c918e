"""JAX and optax: a jitted function that takes the weights and a batch, and returns new weights."""

import inspect
import site
import sysconfig
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from truetune.doctor.adapters.jax.step import WatchedStep
from truetune.doctor.session import Watch


def install(watch: Watch) -> None:
    """Of the script's own jitted functions, those that take optax's state are its steps."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def jit(*args: Any, **options: Any) -> Any:
            if not args:
                return lambda function: jit(function, **options)
            jitted = original(*args, **options)
            code = getattr(inspect.unwrap(getattr(args[0], "func", args[0])), "__code__", None)
            if code is None or code.co_filename.startswith(libraries):
                return jitted
            return WatchedStep(watch, jitted, tokenizer=None, certain=False)

        return jit

    watch.patch(jax, "jit", wrap)


def attach(watch: Watch, objects: tuple[Any, ...], tokenizer: Any) -> Any:
    if len(objects) != 1 or not isinstance(objects[0], jax.stages.Wrapped):
        return None
    return WatchedStep(watch, objects[0], tokenizer, certain=True)
