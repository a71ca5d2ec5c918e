"""The little that differs between Keras on JAX and on torch: how a step is run, and rerun."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import keras

from truetune.doctor.evidence import Unable

if TYPE_CHECKING:
    from truetune.doctor.adapters.keras.fit import Fit

OWN_STEP = ("train_step", "metrics")


class Backend:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.variables = [
            *model.trainable_variables,
            *model.non_trainable_variables,
            *model.optimizer.variables,
        ]

    def values(self) -> list[Any]:
        """Of `variables`, as they are now."""
        return [self.value(place) for place in range(len(self.variables))]

    def value(self, place: int) -> Any:
        return self.variables[place].value

    def pure(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.compiled(self.stateless(function))

    def stateless(
        self, function: Callable[..., Any], only: list[Any] | None = None
    ) -> Callable[..., Any]:
        """`function` with `values` for the variables as a first argument. It can change none."""

        def run(values: Sequence[Any], *args: Any) -> Any:
            given = zip(only or self.variables, values, strict=True)
            with keras.StatelessScope(list(given), collect_losses=True):
                return function(*args)

        return run

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError

    def value_and_grad(self, function: Callable[..., Any], weights: list[Any]) -> tuple[Any, Any]:
        raise NotImplementedError

    def park(self, value: Any) -> Callable[[], Any]:
        """Copies a value to the host. The result makes a copy on the device again."""
        raise NotImplementedError

    def watched_training(self, original: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
        raise NotImplementedError

    def watched_testing(self, original: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
        raise NotImplementedError


class Jax(Backend):
    def __init__(self, model: Any) -> None:
        import jax

        if model.steps_per_execution > 1:
            raise Unable("steps_per_execution hides single steps: set it to 1 for a trial run")
        if jax.process_count() > 1:
            raise Unable("its batches are spread over several hosts")
        super().__init__(model)
        self._jax = jax
        self._held: list[Any] | None = None

    def value(self, place: int) -> Any:
        """While `fit` runs, the variables are empty, and their values pass from step to step."""
        return super().value(place) if self._held is None else self._held[place]

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        traced = self.model.jit_compile and not self.model.run_eagerly
        return self._jax.jit(function) if traced else function

    def value_and_grad(self, function: Callable[..., Any], weights: list[Any]) -> tuple[Any, Any]:
        return self._jax.value_and_grad(function)(weights)

    def park(self, value: Any) -> Callable[[], Any]:
        copy, sharding = self._jax.device_get(value).copy(), value.sharding
        return lambda: self._jax.device_put(copy, sharding)

    def watched_training(self, original: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
        """The step starts from an empty loss tracker, so that it gives its own loss."""
        tracker, tracked = self.model._loss_tracker, [*map(id, self.model.metrics_variables)]
        total, count = tracked.index(id(tracker.total)), tracked.index(id(tracker.count))

        @self._jax.jit
        def merged(earlier: Any, own: Any, rows: Any) -> tuple[Any, Any]:
            return earlier + own, keras.ops.divide_no_nan(earlier + own, rows)

        def train(state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
            data = next(iterator)
            with self._holding(state):
                fit.before(data)
            metrics = list(state[3])
            earlier, metrics[total] = metrics[total], self._jax.numpy.zeros_like(metrics[total])
            logs, state = original((*state[:3], metrics), iter([data]))
            metrics = list(state[3])
            own = metrics[total]
            metrics[total], logs["loss"] = merged(earlier, own, metrics[count])
            with self._holding(state):
                fit.after(own)
            return logs, (*state[:3], metrics)

        return train

    def watched_testing(self, original: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
        return lambda state, iterator: original(state, map(fit.tested, iterator))

    @contextmanager
    def _holding(self, state: Any) -> Iterator[None]:
        self._held = [*state[0], *state[1], *state[2]]
        try:
            yield
        finally:
            self._held = None


class Torch(Backend):
    def __init__(self, model: Any) -> None:
        import torch

        if any(
            isinstance(each, keras.layers.TorchModuleWrapper) for each in model._flatten_layers()
        ):
            raise Unable("the model holds torch modules, which Keras cannot run without effect")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise Unable("it is spread over several processes")
        super().__init__(model)
        self._torch = torch

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch = self._torch
        cards = {each.device for each in self.values() if each.is_cuda}

        def run(*args: Any) -> Any:
            with torch.no_grad(), torch.random.fork_rng(cards):
                # A view of a weight would follow it through the next update.
                return keras.tree.map_structure(
                    lambda each: each.clone() if torch.is_tensor(each) else each, function(*args)
                )

        return run

    def value_and_grad(self, function: Callable[..., Any], weights: list[Any]) -> tuple[Any, Any]:
        with self._torch.enable_grad():
            weights = [weight.detach().requires_grad_() for weight in weights]
            loss = function(weights)
            return loss.detach(), self._torch.autograd.grad(loss, weights, materialize_grads=True)

    def park(self, value: Any) -> Callable[[], Any]:
        copy, device = value.detach().to("cpu", copy=True), value.device
        return lambda: copy.to(device, copy=True)

    def watched_training(self, original: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
        """Each step starts from an empty loss tracker, so that it gives its own loss."""
        tracker = self.model._loss_tracker

        def train(batches: Sequence[Any]) -> Any:
            logs = {}
            for data in batches:
                fit.before(data)
                earlier = tracker.total.value.detach().clone()
                tracker.total.assign(self._torch.zeros_like(earlier))
                logs = original([data])
                own = tracker.total.value.detach().clone()
                tracker.total.assign(earlier + own)
                logs["loss"] = tracker.result()
                fit.after(own)
            return logs

        return train

    def watched_testing(self, original: Callable[..., Any], fit: "Fit") -> Callable[..., Any]:
        return lambda batches: original([fit.tested(data) for data in batches])


def backend_of(model: Any) -> Backend:
    name = keras.backend.backend()
    if name not in ("jax", "torch"):
        raise Unable(f"its back end is {name}, not jax or torch")
    if any(getattr(type(model), own) is not getattr(keras.Model, own) for own in OWN_STEP):
        raise Unable("it has a train_step or a loss tracker of its own")
    return Jax(model) if name == "jax" else Torch(model)
