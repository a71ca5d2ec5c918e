"""Which loss a Keras model has, and what can be told of one that is no cross-entropy."""

from typing import Any

import keras
import numpy as np
from keras import ops

from truetune.doctor.adapters.keras.backends import Backend
from truetune.doctor.evidence import IGNORED

SPARSE, ONE_HOT = keras.losses.SparseCategoricalCrossentropy, keras.losses.CategoricalCrossentropy
BY_NAME = {"sparse_categorical_crossentropy": SPARSE, "categorical_crossentropy": ONE_HOT}


def cross_entropy_of(model: Any) -> Any:
    """The model's loss, if it is Keras' own cross-entropy."""
    name = model.loss if isinstance(model.loss, str) else getattr(model.loss, "__name__", "")
    if name in BY_NAME and keras.losses.get(name) is keras.losses.get(model.loss):
        return BY_NAME[name]()
    is_one = type(model.loss) in (SPARSE, ONE_HOT) and model.loss._fn_kwargs["axis"] == -1
    return model.loss if is_one else None


def wants_probabilities(loss: Any) -> bool:
    """It is Keras' binary cross-entropy, which clips whatever else it is given."""
    if type(loss) is keras.losses.BinaryCrossentropy:
        return not loss.from_logits
    return loss == "binary_crossentropy" or loss is keras.losses.binary_crossentropy


def pulled_tokens(backend: Backend, y: Any, outputs: tuple[int, ...]) -> np.ndarray:
    """The token that a loss of one's own pushes up at each position, whatever shift it makes."""
    loss = keras.losses.get(backend.model.loss)

    def pull(y: Any) -> tuple[Any, Any]:
        even = ops.full(outputs, 1 / outputs[-1])  # fit for logits and for probabilities
        _, (slopes,) = backend.value_and_grad(lambda given: ops.sum(loss(y, given[0])), [even])
        return ops.argmin(slopes, -1), ops.min(slopes, -1) < 0

    tokens, pulled = map(ops.convert_to_numpy, backend.compiled(pull)(y))
    return np.where(pulled, tokens, IGNORED)
