"""Stands in for a jitted step. It reads what goes in and comes out, and alters neither."""

import inspect
import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from truetune.doctor.adapters.arrays import LAG, sample
from truetune.doctor.adapters.guard import Guard
from truetune.doctor.adapters.jax.places import Places, find_places, is_optax_state, parts
from truetune.doctor.adapters.jax.subject import JaxSubject, Look
from truetune.doctor.evidence import Ending, Step, Tensors, Unable
from truetune.doctor.session import Watch

STILL_STEPS = 16
"""A warm-up may hold the weights still at first, but not for this long."""
LOSS = "The loss's value"
NO_STEP = "it does not both return a scalar loss and take and return the weights in one structure"


def _samples(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: sample(array).astype(jnp.float32).ravel() for name, array in arrays.items()}


_compiled_samples = jax.jit(_samples)


def _sampled(arrays: dict[str, Any]) -> dict[str, Any]:
    """Alone on the devices: on a CPU, two programs' collectives can wait for each other."""
    return jax.block_until_ready(_compiled_samples(jax.block_until_ready(arrays)))


@dataclass
class Taken:
    """A step whose figures are still on the device."""

    batch: dict[str, Any]
    started: float
    leaves: list[Any]
    """The step's arguments, until it has returned."""
    before: dict[str, Any] | None
    look: Look | None
    after: dict[str, Any] | None = None
    means: dict[str, Any] | None = None
    updates: Any = None
    figures: tuple[Any, ...] = ()


class WatchedStep:
    """Stands in for the jitted function. `findings` and `close` are the watch's."""

    def __init__(self, watch: Watch, step: Any, tokenizer: Any, certain: bool) -> None:
        """`certain`: the user named this function as a training step."""
        update_wrapper(self, step, updated=())
        self._watch, self._step, self._tokenizer, self._certain = watch, step, tokenizer, certain
        self._places: Places | None = None
        self._pending: list[Taken] = []
        self._number = 0
        self._looks = True
        self._moved: set[str] = set()
        self._guard = Guard(watch, "The JAX step")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watch if name in ("findings", "close", "run") else self._step, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> "WatchedStep":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the step alone, and so loads without truetune."""
        return operator.getitem, ((self._step,), 0)

    def __enter__(self) -> "WatchedStep":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._watch.close(error)

    def __call__(self, *args: Any, **options: Any) -> Any:
        taken = None
        with self._guard():
            taken = None if self._guard.aside else self._before(args, options)
        results = self._step(*args, **options)
        if taken:
            with self._guard():
                self._after(taken, results)
        return results

    def _before(self, args: tuple[Any, ...], options: dict[str, Any]) -> Taken | None:
        try:
            call = inspect.signature(self._step).bind(*args, **options)
        except TypeError:
            return None  # the step itself will say what is wrong
        arguments = dict(call.arguments)
        leaves, structure = jax.tree.flatten(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return None  # inside another transformation
        if self._places is None:
            self._begin(arguments, leaves, lambda: self._step.eval_shape(*args, **options))
        if (places := self._places) is None:
            return None
        self._subject.follow(leaves)
        # Not after the step, whose results `Stopped` would throw away.
        if self._pending and (self._pending[-1].before or len(self._pending) >= LAG):
            self._report()
        # The step may be given these arrays to overwrite.
        batch = {role: leaves[place].copy() for role, place in places.batch.items()}
        detailed = self._doctor.wants_detail(self._number + len(self._pending) + 1)
        before = _sampled(_at(places.weights, leaves)) if detailed else None

        def step(others: list[Any]) -> Any:
            given = jax.tree.unflatten(structure, others)
            call.arguments.update(given)
            named = {name: call.arguments[name] for name in options if name in call.arguments}
            return self._step(*call.args[: len(args)], **call.kwargs | named)

        look = self._look(step, leaves) if detailed and self._looks else None
        return Taken(batch, time.perf_counter(), leaves, before, look)

    def _look(self, step: Callable[[list[Any]], Any], leaves: list[Any]) -> Look | None:
        """The other checks go on without it."""
        try:
            return self._subject.look(step, leaves)
        except Unable as reason:
            self._watch.not_checked(LOSS, str(reason))
        except Exception as error:  # out of memory, or an operation that cannot be run apart
            self._watch.failed(LOSS, error)
        self._looks = False
        return None

    def _begin(
        self, arguments: dict[str, Any], leaves: list[Any], shapes: Callable[[], Any]
    ) -> None:
        has_optimizer = any(is_optax_state(part) for _, part in parts(arguments))
        places = find_places(arguments, shapes()) if self._certain or has_optimizer else None
        if places is None:
            self._guard.aside = True
            if self._certain:
                raise Unable(NO_STEP)
            return
        if jax.process_count() > 1:
            raise Unable("its arrays are spread over several hosts")
        self._places, self._subject = places, JaxSubject(places, leaves, self._tokenizer)
        self._doctor = self._watch.examine(self._subject)
        self._watch.on_close(self._finish)
        self._watch.not_checked("The gradient", "it stays inside the compiled step")

    def _after(self, taken: Taken, results: Any) -> None:
        places = self._places
        assert places is not None
        leaves = jax.tree.leaves(results)
        self._subject.follow(taken.leaves, leaves)
        taken.leaves = []
        wanted = (places.loss, places.lr, places.grad_norm)
        taken.figures = tuple(None if place is None else leaves[place].copy() for place in wanted)
        if taken.before:
            taken.after = _sampled(_at(places.new_weights, leaves))
            taken.means = _sampled(_at(places.new_means, leaves))
            taken.updates = None if places.updates is None else leaves[places.updates].copy()
        self._pending.append(taken)

    def _report(self) -> None:
        while self._pending:
            taken = self._pending.pop(0)
            loss, lr, norm = (None if each is None else float(each) for each in taken.figures)
            ended = self._pending[0].started if self._pending else time.perf_counter()
            assert loss is not None
            batch = self._subject.batch(taken.batch, taken.look, loss)
            if self._subject.setup.loss == "custom":
                self._watch.not_checked(LOSS, "the run has a loss of its own")
            self._number += 1
            self._doctor.stepped(
                Step(
                    number=self._number,
                    batches=[batch],
                    loss=loss,
                    lr=math.nan if lr is None else lr,
                    grad_norm=norm,
                    seconds=ended - taken.started,
                    tensors=self._tensors(taken),
                )
            )

    def _tensors(self, taken: Taken) -> Tensors | None:
        """Of the tensors that have ever moved: the others may be frozen on purpose."""
        if not (taken.before and taken.after):
            return None
        before, after, means = jax.device_get((taken.before, taken.after, taken.means))
        moved = {name for name in before if (before[name] != after[name]).any()}
        self._moved |= moved
        assert self._places is not None
        if not moved and (self._moved or self._places.accumulates or self._number < STILL_STEPS):
            return None
        names = self._moved or before.keys()
        return Tensors(
            before={name: before[name] for name in before if name in names},
            after={name: after[name] for name in before if name in names},
            applied=means,
            updates=None if taken.updates is None else int(taken.updates),
        )

    def _finish(self) -> None:
        if not self._guard.aside:
            self._report()
            self._guard.aside = True
            self._doctor.finish(Ending(complete=self._watch.error is None))


def _at(places: dict[str, int], leaves: list[Any]) -> dict[str, Any]:
    return {name: leaves[place] for name, place in places.items()}
