"""A JAX step as the doctor sees it: its setup, its batches, and reruns of its forward pass."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from truetune.doctor.adapters.arrays import MOST_PARKED, precision_of
from truetune.doctor.adapters.jax.fixes import FIXES
from truetune.doctor.adapters.jax.places import Places
from truetune.doctor.adapters.jax.probe import Probe
from truetune.doctor.adapters.tokens import filler_of, is_copying, vocabulary_of
from truetune.doctor.checks.labels import infer_task
from truetune.doctor.checks.loss import ALIKE, SAME
from truetune.doctor.evidence import (
    IGNORED,
    Batch,
    Change,
    Outcome,
    Pull,
    Scores,
    Setup,
    Subject,
    Unable,
)

MOST_SHAPES = 3
"""Each shape of the batch costs a compilation."""
STRAY = 0.05
"""The share of a label's pull that rounding may leave on another class."""


@dataclass(frozen=True)
class Look:
    """A forward pass made beside a step, and what it takes to make it again."""

    probe: Probe
    batch: dict[int, Any]
    seen: dict[str, Any]


class JaxSubject(Subject):
    fixes = FIXES

    def __init__(self, places: Places, leaves: list[Any], tokenizer: Any) -> None:
        self._places = places
        self._probes: dict[Any, Probe] = {}
        self._leaves: list[Any] = []
        self._start: dict[int, tuple[Any, Any]] = {}
        self._guesses_hold = True
        dtypes = {name: precision_of(leaves[at].dtype) for name, at in places.weights.items()}
        self.setup = Setup(
            dtypes=dtypes,
            precision=max(dtypes.values(), key=[*dtypes.values()].count),
            vocabulary=vocabulary_of(tokenizer),
        )

    def follow(self, leaves: list[Any], results: list[Any] | None = None) -> None:
        """Reruns use the latest arguments, or what a step has returned in their place."""
        if self._probes:
            latest = dict(enumerate(leaves))
            if results:
                latest |= {old: results[new] for old, new in self._places.carried.items()}
            used = {place for probe in self._probes.values() for place in probe.used}
            self._leaves = [leaf if place in used else None for place, leaf in latest.items()]

    def look(self, step: Callable[[list[Any]], Any], leaves: list[Any]) -> Look | None:
        """Before the step, which may overwrite its arguments."""
        if "ids" not in self._places.batch:
            raise Unable("the batch has no array of tokens named like input_ids")
        shapes = tuple(np.shape(leaves[place]) for place in self._places.batch.values())
        if shapes not in self._probes:
            if len(self._probes) == MOST_SHAPES:
                return None
            self._probes[shapes] = self._probe_of(step, leaves)
        probe = self._probes[shapes]
        batch = {at: leaves[at].copy() for at in self._places.rows if at in probe.used}
        return Look(probe, batch, probe.look(leaves))

    def batch(self, arrays: dict[str, Any], look: Look | None, loss: float) -> Batch:
        """`loss` is the step's own. A forward pass that gives another was not the step's."""
        given = _batch_of(arrays)
        if look and look.probe.wrong_axis:
            unread = np.full(arrays["ids"].shape, IGNORED)
            return replace(given, pull=Pull(tokens=unread, across="positions"))
        if look:
            seen = jax.device_get(look.seen)
            again = math.isclose(seen["loss"], loss, rel_tol=SAME, abs_tol=1e-3)
            if (again or not math.isfinite(loss)) and (batch := self._as_seen(given, look, seen)):
                return batch
        return given if self._guesses_hold else replace(given, labels=None)

    def rerun(self, batch: Batch, change: Change) -> Outcome:
        """Always the whole batch, so that one compiled program serves."""
        if change.trace or change.float32 or change.steps:
            raise Unable("a compiled step cannot be rerun at another rate or precision")
        if (look := batch.native) is None or batch.labels is None:
            raise Unable("the step's logits were not seen")
        shortened = change.crop is not None and change.crop[1] != slice(None)
        if not look.probe.reads_tokens and (change.ids is not None or shortened):
            raise Unable("only a decoder's tokens can be changed inside a compiled step")
        leaves = dict(enumerate(self._leaves)) | look.batch
        if change.from_start:
            if not self._start:
                raise Unable("the trained weights are too many to keep a copy of")
            leaves |= {at: jax.device_put(*parked) for at, parked in self._start.items()}
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves.values()):
            raise Unable("the step's arguments have been donated")
        length = look.seen["labels"].shape[-1]
        tokens = None if change.ids is None else change.ids[:, :length]
        seen = jax.device_get(look.probe.look(list(leaves.values()), tokens))
        crop = (change.crop or ())[: batch.labels.ndim]
        counted = batch.labels[crop] != IGNORED
        losses = _widened(seen["losses"], batch.labels)[crop][counted]
        outputs = _widened(seen["outputs"], batch.labels)[crop]
        return Outcome(outputs=outputs, losses=[float(losses.mean())] if len(losses) else [])

    def _probe_of(self, step: Callable[[list[Any]], Any], leaves: list[Any]) -> Probe:
        arrays = [at for at, leaf in enumerate(leaves) if hasattr(leaf, "dtype")]
        numbers = [at for at, leaf in enumerate(leaves) if type(leaf) in (int, float)]
        try:
            probe = Probe(step, leaves, arrays + numbers, self._places)
        except (TypeError, ValueError):  # one of the numbers is a static argument
            probe = Probe(step, leaves, arrays, self._places)
        if not self._probes:
            self.setup.precision = probe.precision
            weights = {at: leaves[at] for at in self._places.weights.values()}
            if sum(each.size for each in weights.values()) <= MOST_PARKED:
                self._start = {
                    at: (np.array(each), each.sharding if getattr(each, "committed", 0) else None)
                    for at, each in weights.items()
                }
        return probe

    def _as_seen(self, given: Batch, look: Look, seen: dict[str, Any]) -> Batch | None:
        """With the labels that the loss was seen to use. None if it scores no single classes."""
        assert given.ids is not None
        weights = seen["weights"]
        tokens = None if seen["tokens"] is None else seen["tokens"].reshape(weights.shape)
        counted = np.abs(weights) > 1e-3 * np.abs(weights).max()
        if not counted.any() and not seen["loss"] > 0:
            return None  # the batch has no target
        if not _scores_classes(weights, seen["rest"], counted):
            self.setup.loss, self.setup.task, self._guesses_hold = "custom", "other", False
            return None
        labels = np.where(counted, seen["labels"], IGNORED).astype(np.int64)
        batch = replace(given, labels=labels, native=look)
        if tokens is not None and np.array_equal(tokens, given.ids[:, : tokens.shape[1]]):
            batch = replace(batch, labels=_widened(labels, given.ids, IGNORED), meant=_meant(given))
        elif tokens is not None:  # the step masks or moves them itself
            batch = Batch(ids=tokens, labels=labels, native=look)
        assert batch.labels is not None
        self._guesses_hold &= np.array_equal(batch.labels, given.labels)  # type: ignore[arg-type]
        self._learn_from(batch, given, look.probe)

        def fitted(values: np.ndarray) -> np.ndarray:
            return _widened(np.where(counted, values, 0), batch.labels)

        mistakes = {words: fitted(values) for words, values in seen["mistakes"].items()}
        scores = Scores(losses=fitted(seen["losses"]), weights=fitted(weights), mistakes=mistakes)
        return replace(batch, scores=scores)

    def _learn_from(self, batch: Batch, given: Batch, probe: Probe) -> None:
        assert batch.ids is not None and batch.labels is not None
        setup = self.setup
        setup.classes = probe.classes
        if probe.reads_tokens:
            pad = setup.vocabulary.pad
            if pad is None and batch.attended is None:
                pad = filler_of(batch.ids)
            setup.vocabulary = replace(setup.vocabulary, size=probe.classes, pad=pad)
            meant = batch.ids is given.ids and infer_task(given, setup) == "next-token"
            if setup.task == "unknown" and (meant or is_copying(batch.ids, batch.labels)):
                setup.task = "next-token"


def _batch_of(arrays: Mapping[str, Any]) -> Batch:
    """What the batch means, if the step's loss shifts its labels and obeys its masks rightly."""
    if not arrays:
        return Batch()
    found = {role: np.asarray(array) for role, array in arrays.items()}
    ids, labels = found["ids"], found.get("labels")
    attended = found["attended"] != 0 if "attended" in found else None
    positions = found.get("positions")
    if labels is None and "counted" in found:
        labels = ids
    if labels is None or labels.shape != ids.shape:
        return Batch(ids=ids, attended=attended, positions=positions, labels=labels)
    counted = (labels >= 0) & (found.get("counted", found.get("attended", 1)) != 0)
    labels = np.where(counted, labels.astype(np.int64), IGNORED)
    if (labels == ids)[counted].all():
        labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
    elif attended is not None and "counted" not in found:
        labels[:, :-1][~attended[:, 1:]] = IGNORED
    if attended is not None:  # padding on the left predicts nothing
        labels[~attended] = IGNORED
    return Batch(ids=ids, attended=attended, positions=positions, labels=labels)


def _scores_classes(weights: np.ndarray, rest: np.ndarray, counted: np.ndarray) -> bool:
    """Unlike soft targets, and preferences or advantages, which weigh whole rows up and down."""
    pulls = weights[counted]
    if not len(pulls) or (rest[counted] > STRAY * np.abs(pulls)).any():
        return False
    every_row = counted.reshape(len(counted), -1).any(1).all()
    is_even = np.ptp(pulls) <= ALIKE * np.abs(pulls).max()
    return bool(is_even or (every_row and pulls.min() > 0))


def _meant(given: Batch) -> np.ndarray | None:
    """A mask may be aligned with the tokens or with the labels, so its edges are left in."""
    if given.ids is None or given.labels is None or given.labels.shape != given.ids.shape:
        return None
    return np.maximum.reduce([np.roll(given.labels, by, 1) for by in (-1, 0, 1)])


def _widened(values: np.ndarray, like: Any, filler: int = 0) -> np.ndarray:
    """A model that is not given a row's last token has no output for it."""
    if like.ndim < 2:
        return values
    widths = [(0, 0)] * values.ndim
    widths[1] = (0, like.shape[1] - values.shape[1])
    return np.pad(values, widths, constant_values=filler)
