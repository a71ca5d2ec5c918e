"""Keras 3: `fit`, on the JAX and torch back ends."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import keras

from truetune.doctor.adapters.keras.fit import Fit
from truetune.doctor.session import Watch


def install(watch: Watch) -> None:
    Hooks(watch, only=None, tokenizer=None)


def attach(watch: Watch, objects: tuple[Any, ...], tokenizer: Any) -> Watch | None:
    if len(objects) != 1 or not isinstance(objects[0], keras.Model):
        return None
    Hooks(watch, objects[0], tokenizer)
    return watch


class Hooks:
    """They are on the class, so that the model saves and pickles as it would unwatched."""

    def __init__(self, watch: Watch, only: Any, tokenizer: Any) -> None:
        self._watch, self._only, self._tokenizer = watch, only, tokenizer
        self._fit: Fit | None = None
        watch.patch(keras.Model, "fit", self._wrap)
        watch.on_close(self._end)

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        @wraps(original)
        def fit(model: Any, *args: Any, **options: Any) -> Any:
            wanted = self._only is None or model is self._only
            if not (wanted and model.compiled) or (self._fit and self._fit.running):
                return original(model, *args, **options)
            if not (self._fit and self._fit.carries_on(model)):
                self._end()
                self._fit = Fit(self._watch, model, self._tokenizer)
            call = signature.bind(model, *args, **options)
            given = call.arguments
            if isinstance(given.get("callbacks"), keras.callbacks.CallbackList):
                self._watch.not_checked("The Keras model", "its callbacks are not a plain list")
                return original(model, *args, **options)
            given["callbacks"] = [self._fit, *keras.tree.flatten(given.get("callbacks") or [])]
            arrays = all(hasattr(each, "shape") for each in keras.tree.flatten(given.get("x")))
            with self._fit.watching(shuffled=arrays and given.get("shuffle", True) is True):
                return original(*call.args, **call.kwargs)

        return fit

    def _end(self) -> None:
        if self._fit:
            self._fit.finish(last=True)
