"""Follows a model through `fit`. A callback sees no batch, so this one wraps the step function."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from truetune.doctor.adapters.arrays import LAG
from truetune.doctor.adapters.guard import Guard
from truetune.doctor.adapters.keras.backends import Backend, backend_of
from truetune.doctor.adapters.keras.fixes import RAW_SCORES, diluted
from truetune.doctor.adapters.keras.subject import KerasSubject
from truetune.doctor.adapters.keras.updates import Samples, Updates
from truetune.doctor.checks.labels import targets_in
from truetune.doctor.evidence import Batch, Ending, Step
from truetune.doctor.session import Watch

MOST_TESTED = 256
"""Batches of an evaluation whose rows are compared with the training rows."""
NOTABLE_DILUTION = 1.25


@dataclass
class Taken:
    """A batch that went through a step. Its figures are still on the device."""

    data: Any
    clock: tuple[Any, Any]
    started: float
    scored: Any = None
    before: Samples | None = None
    after: Samples | None = None
    summed_loss: Any = None


class Fit(keras.callbacks.Callback):
    """One model with one optimiser, through any number of calls of `fit`."""

    def __init__(self, watch: Watch, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self._watch, self._watched, self._tokenizer = watch, model, tokenizer
        self._optimizer = model.optimizer
        self._undo = ExitStack()
        self._backend: Backend | None = None
        self._subject: KerasSubject | None = None
        self._pending: list[Taken] = []
        self._tested: list[Any] = []
        self._number = len(watch.run.metrics)
        """Of the last step that the doctor has heard of."""
        self._guard = Guard(watch, "The Keras model")
        self.running = self._shuffled = self._whole = self._told = False

    def carries_on(self, model: Any) -> bool:
        return model is self._watched and model.optimizer is self._optimizer

    @contextmanager
    def watching(self, shuffled: bool) -> Iterator[None]:
        self.running, self._shuffled, self._whole = True, shuffled, False
        try:
            with self._undo:
                yield
            self._whole = not self._watched.stop_training
        finally:
            self.running = False
            try:
                self.finish(last=False)
            finally:
                self._watch.report()

    def finish(self, last: bool) -> None:
        """The schedule is judged last, since `fit` may be called again."""
        with self._guard():
            if self._subject and not self._guard.aside:
                self._report()
                left = [self._subject.batch(taken.data) for taken in self._pending]
                self._doctor.finish(Ending(complete=last and self._whole, unfinished=left))

    def on_train_begin(self, logs: Any = None) -> None:
        with self._guard():
            self._backend = self._backend or backend_of(self._watched)
            self._wrap("train_function", self._backend.watched_training)

    def on_test_begin(self, logs: Any = None) -> None:
        with self._guard():
            if self._backend and self._subject and not self._guard.aside:
                self._report()
                self._wrap("test_function", self._backend.watched_testing)

    def on_test_end(self, logs: Any = None) -> None:
        tested, self._tested = self._tested, []
        with self._guard():
            if self._subject and tested and not self._guard.aside:
                batches = [self._subject.batch(data) for data in tested]
                dilution = _mean_over_targets([*map(self._subject.dilution, batches)], batches)
                self._doctor.evaluated(batches, float(logs["loss"]) * dilution)

    def before(self, data: Any) -> None:
        with self._guard():
            if self._guard.aside or not self._backend:
                return
            if self._subject is None:
                self._updates = Updates(self._backend)
                self._subject = KerasSubject(self._backend, data, self._tokenizer, self._shuffled)
                self._doctor = self._watch.examine(self._subject)
            each = self._updates.batches_per_step
            # Not after the step: on JAX, `Stopped` would then leave the model without weights.
            if self._pending and (self._pending[-1].after or len(self._pending) >= LAG * each):
                self._report()
            taken = Taken(data, self._updates.clock(), time.perf_counter())
            steps, place = divmod(len(self._pending), each)
            if self._doctor.wants_detail(self._number + steps + 1):
                taken.scored = self._subject.score(data)
                if self._subject.clips_scores(data):
                    self._watch.found(RAW_SCORES)
                taken.before = self._pending[-1].before if place else self._updates.samples()
            self._pending.append(taken)

    def after(self, summed_loss: Any) -> None:
        with self._guard():
            if not self._guard.aside:
                if self._subject and self._subject.failure:
                    raise self._subject.failure
                taken = self._pending[-1]
                taken.summed_loss = summed_loss
                if taken.before and not len(self._pending) % self._updates.batches_per_step:
                    taken.after = self._updates.samples()

    def tested(self, data: Any) -> Any:
        if len(self._tested) < MOST_TESTED:
            self._tested.append(data)
        return data

    def _wrap(self, name: str, wrap: Callable[[Any, "Fit"], Any]) -> None:
        """Until `fit` returns."""
        model = self._watched
        original = getattr(model, name)
        if getattr(original, "watched_by", None) is self:
            return
        wrapped = wrap(original, self)
        wrapped.watched_by = self
        setattr(model, name, wrapped)

        @self._undo.callback
        def unwrap() -> None:
            if getattr(model, name) is wrapped:  # or else the model was compiled anew
                setattr(model, name, original)

    def _report(self) -> None:
        each = self._updates.batches_per_step
        while len(self._pending) >= each and self._pending[each - 1].summed_loss is not None:
            group, self._pending = self._pending[:each], self._pending[each:]
            self._number += 1
            self._doctor.stepped(self._step(group))

    def _step(self, group: list[Taken]) -> Step:
        assert self._subject is not None
        batches = [self._subject.batch(taken.data, taken.scored) for taken in group]
        dilutions = [self._subject.dilution(batch) for batch in batches]
        rows = [next(len(x) for x in keras.tree.flatten(t.data) if x is not None) for t in group]
        losses = [
            float(t.summed_loss) / n * d for t, n, d in zip(group, rows, dilutions, strict=True)
        ]
        if max(dilutions) > NOTABLE_DILUTION and not self._told:
            self._told = True
            self._watch.found(diluted(max(dilutions)))
        last = group[-1]
        lr, taken_before = float(last.clock[0]), int(last.clock[1])
        following = self._pending[0] if self._pending else None
        taken = int((following.clock if following else self._updates.clock())[1])
        skipped = self._subject.setup.loss_scaling and taken == taken_before
        tensors = None
        if last.before and last.after and not skipped:
            tensors = self._updates.tensors(last.before, last.after, lr, taken)
        return Step(
            number=self._number,
            batches=batches,
            loss=_mean_over_targets(losses, batches),
            lr=lr,
            seconds=(following.started if following else time.perf_counter()) - group[0].started,
            skipped=skipped,
            tensors=tensors,
        )


def _mean_over_targets(values: list[float], batches: list[Batch]) -> float:
    targets = [targets_in(batch) for batch in batches]
    return float(np.average(values, weights=targets if any(targets) else None))
