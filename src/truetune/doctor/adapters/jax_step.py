"""The adapter for a JAX training step. It reads what goes in and comes out, and alters neither."""

import inspect
import math
import site
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from truetune.doctor.adapters import jax_state
from truetune.doctor.adapters.arrays import LAG, precision_of, sample
from truetune.doctor.adapters.guard import Guard
from truetune.doctor.evidence import Ending, Setup, Step, Subject, Tensors, Unable, Vocabulary
from truetune.doctor.session import Watch

STILL_STEPS = 16
"""A warm-up may hold the weights still at first, but not for this long."""
FIXES = {
    "data-not-shuffled": "Shuffle the whole data set, across its sources, before it is batched: "
    "rows[np.random.default_rng(seed).permutation(len(rows))], or dataset.shuffle(seed=seed).",
    "updates-lost/dtype": "Keep params in jnp.float32, and cast them to bfloat16 inside the loss.",
    "half-precision-weights": "Keep params in jnp.float32, and cast them inside the loss.",
    "weights-not-updated/stuck": "Return optax.apply_updates(params, updates) from the step, and "
    "see that the learning rate is above zero.",
    "optimizer-state-lost": "Call optimizer.init once, and pass the opt_state that the step "
    "returns to its next call.",
    "weights-not-updated/undone": "Pass the params that the step returns to its next call.",
}
NO_STEP = "it does not both return a scalar loss and take and return the weights in one structure"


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


def attach(watch: Watch, *objects: Any, tokenizer: Any = None, **others: Any) -> Any:
    if len(objects) != 1 or not isinstance(objects[0], jax.stages.Wrapped):
        return None
    return WatchedStep(watch, objects[0], tokenizer, certain=True)


def _samples(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: sample(array).astype(jnp.float32).ravel() for name, array in arrays.items()}


_sampled = jax.jit(_samples)


class JaxSubject(Subject):
    fixes = FIXES

    def __init__(self, dtypes: dict[str, str], tokenizer: Any) -> None:
        self.setup = Setup(
            dtypes=dtypes,
            precision=max(dtypes.values(), key=[*dtypes.values()].count),
            vocabulary=Vocabulary(
                start=getattr(tokenizer, "bos_token_id", None),
                stops=[stop] if (stop := getattr(tokenizer, "eos_token_id", None)) else [],
                pad=getattr(tokenizer, "pad_token_id", None),
            ),
        )


@dataclass
class Taken:
    """A step whose figures are still on the device."""

    batch: dict[str, Any]
    started: float
    before: dict[str, Any] | None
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
        self._places: jax_state.Places | None = None
        self._pending: list[Taken] = []
        self._number = 0
        self._moved: set[str] = set()
        self._guard = Guard(watch, "The JAX step")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watch if name in ("findings", "close", "run") else self._step, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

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
            arguments = dict(inspect.signature(self._step).bind(*args, **options).arguments)
        except TypeError:
            return None  # the step itself will say what is wrong
        leaves = jax.tree.leaves(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return None  # inside another transformation
        if self._places is None:
            self._begin(arguments, leaves, lambda: self._step.eval_shape(*args, **options))
        if (places := self._places) is None:
            return None
        # Not after the step, whose results `Stopped` would throw away.
        if self._pending and (self._pending[-1].before or len(self._pending) >= LAG):
            self._report()
        # The step may be given these arrays to overwrite.
        batch = {role: leaves[place].copy() for role, place in places.batch.items()}
        detailed = self._doctor.wants_detail(self._number + len(self._pending) + 1)
        before = _sampled(_at(places.weights, leaves)) if detailed else None
        return Taken(batch, time.perf_counter(), before)

    def _begin(
        self, arguments: dict[str, Any], leaves: list[Any], shapes: Callable[[], Any]
    ) -> None:
        has_optimizer = any(
            jax_state.is_optax_state(part) for _, part in jax_state.parts(arguments)
        )
        places = jax_state.find(arguments, shapes()) if self._certain or has_optimizer else None
        if places is None:
            self._guard.aside = True
            if self._certain:
                raise Unable(NO_STEP)
            return
        if jax.process_count() > 1:
            raise Unable("its arrays are spread over several hosts")
        dtypes = {name: precision_of(w.dtype) for name, w in _at(places.weights, leaves).items()}
        self._places, self._subject = places, JaxSubject(dtypes, self._tokenizer)
        self._doctor = self._watch.examine(self._subject)
        self._watch.on_close(self._finish)
        self._watch.not_checked("The loss's value", "the logits stay inside the compiled step")

    def _after(self, taken: Taken, results: Any) -> None:
        places = self._places
        assert places is not None
        leaves = jax.tree.leaves(results)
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
            batch = jax_state.batch_of(taken.batch)
            self._number += 1
            assert loss is not None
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
