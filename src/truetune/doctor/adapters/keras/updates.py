"""A Keras optimiser's step as evidence: its rate, and the change that it asks of each weight."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from truetune.doctor.adapters.arrays import sample
from truetune.doctor.adapters.keras.backends import Backend
from truetune.doctor.evidence import Tensors

Samples = dict[str, dict[str, Any]]


def inner(optimizer: Any) -> Any:
    """The optimiser itself, inside the loss scaler that `mixed_float16` adds."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def names_of(variables: list[Any]) -> dict[str, Any]:
    """Two variables may have one path."""
    named: dict[str, Any] = {}
    for index, variable in enumerate(variables):
        named[variable.path + f"#{index}" * (variable.path in named)] = variable
    return named


class Updates:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._optimizer = inner(backend.model.optimizer)
        self._trained = names_of(backend.model.trainable_variables)
        self._is_adam = (
            type(self._optimizer).update_step is keras.optimizers.Adam.update_step
            and not self._optimizer.amsgrad
        )
        self._samples = backend.pure(self._sample)
        # The clock is read at every step, so it is handed the few variables that it can need.
        self._scalars = [at for at, each in enumerate(backend.variables) if not each.shape]
        scalars = [backend.variables[at] for at in self._scalars]
        self._clock = backend.compiled(backend.stateless(self._read_clock, scalars))
        self.batches_per_step = self._optimizer.gradient_accumulation_steps or 1

    def clock(self) -> tuple[Any, Any]:
        """The rate of the coming step, and how many batches the optimiser has taken."""
        return self._clock([self._backend.value(at) for at in self._scalars])

    def samples(self) -> Samples:
        return self._samples(self._backend.values())

    def tensors(self, before: Samples, after: Samples, lr: float, taken: int) -> Tensors:
        """`taken` counts this step's batches too."""
        old, new = (keras.tree.map_structure(_flat, each) for each in (before, after))
        if not self._is_adam:
            return Tensors(before=old["weights"], after=new["weights"])
        steps = taken // self.batches_per_step
        asked = {
            name: self._asked(variable, old["weights"][name], new, name, lr, steps)
            for name, variable in self._trained.items()
            if variable.constraint is None and not self._optimizer.ema_overwrite_frequency
        }
        # The gradient stays inside the step. Its running mean is zero only where it always was.
        norms = {name: float(norm[0]) for name, norm in new["norms"].items()}
        return Tensors(
            before=old["weights"],
            after=new["weights"],
            asked=asked,
            applied=new["means"],
            norms=norms,
        )

    def _asked(
        self, variable: Any, weights: np.ndarray, new: Samples, name: str, lr: float, steps: int
    ) -> np.ndarray:
        """Adam's rule from its own moments, in float32 whatever the weights' type."""
        adam = self._optimizer
        rate = lr * (1 - adam.beta_2**steps) ** 0.5 / (1 - adam.beta_1**steps)
        decay = adam.weight_decay if adam.weight_decay and adam._use_weight_decay(variable) else 0
        move = new["means"][name] / (np.sqrt(new["squares"][name]) + adam.epsilon)
        return -rate * move - lr * decay * weights

    def _read_clock(self) -> tuple[Any, Any]:
        optimizer = self._optimizer
        return ops.cast(optimizer.learning_rate, "float32") * 1, optimizer._iterations + 0

    def _sample(self) -> Samples:
        found: Samples = {"weights": {}, "means": {}, "squares": {}, "norms": {}}
        for name, variable in self._trained.items():
            found["weights"][name] = ops.cast(sample(variable.value), "float32")
            if self._is_adam:
                index = self._optimizer._get_variable_index(variable)
                mean = ops.cast(self._optimizer._momentums[index], "float32")
                square = self._optimizer._velocities[index].value
                found["means"][name], found["norms"][name] = sample(mean), ops.max(ops.abs(mean))
                found["squares"][name] = ops.cast(sample(square), "float32")
        return found


class Trial:
    """A few steps on one batch by a fresh optimiser like the run's, on copies of the weights."""

    def __init__(self, backend: Backend, loss: Callable[..., Any]) -> None:
        self._backend, self._loss = backend, backend.stateless(loss)
        self._trained = backend.model.trainable_variables
        own = inner(backend.model.optimizer)
        config = backend.stateless(own.get_config)(backend.values())
        config |= {"learning_rate": 0.0, "gradient_accumulation_steps": None}
        self._optimizer = type(own).from_config(config)
        self._optimizer.build(self._trained)
        self._step = backend.compiled(self._take_step)

    def losses(self, values: list[Any], data: Any, steps: int, lr: float) -> list[float]:
        self._optimizer.learning_rate = lr
        count = len(self._trained)
        weights, state = values[:count], [ops.copy(v.value) for v in self._optimizer.variables]
        losses = []
        for _ in range(steps + 1):
            loss, weights, state = self._step(weights, state, values[count:], data)
            losses.append(float(loss))
        return losses

    def _take_step(self, weights: list[Any], state: list[Any], rest: list[Any], data: Any) -> Any:
        loss, gradients = self._backend.value_and_grad(
            lambda tried: self._loss([*tried, *rest], *data), weights
        )
        variables = [*self._trained, *self._optimizer.variables]
        with keras.StatelessScope(list(zip(variables, [*weights, *state], strict=True))) as scope:
            self._optimizer.apply(list(gradients), self._trained)
        changed = [scope.get_current_value(variable) for variable in variables]
        return loss, changed[: len(weights)], changed[len(weights) :]


def _flat(tensor: Any) -> np.ndarray:
    return ops.convert_to_numpy(tensor).ravel()
