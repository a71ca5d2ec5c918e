"""A compiled Keras model as the doctor sees it: its setup, its batches, and reruns of it."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.backend.common.masking import get_keras_mask

from truetune.doctor.adapters.arrays import FEW_OUTPUTS, MOST_PARKED, precision_of
from truetune.doctor.adapters.keras.backends import Backend
from truetune.doctor.adapters.keras.fixes import FIXES
from truetune.doctor.adapters.keras.losses import (
    ONE_HOT,
    SPARSE,
    cross_entropy_of,
    pulled_tokens,
    wants_probabilities,
)
from truetune.doctor.adapters.keras.updates import Trial, inner, names_of
from truetune.doctor.adapters.slips import SOFTMAX_TWICE
from truetune.doctor.adapters.tokens import filler_of, is_copying, vocabulary_of
from truetune.doctor.checks.labels import infer_task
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


class KerasSubject(Subject):
    fixes = FIXES

    def __init__(self, backend: Backend, data: Any, tokenizer: Any, shuffled: bool) -> None:
        """`data` is the first batch, which shows what kind of model this is."""
        self._backend = backend
        self._model = model = backend.model
        self._loss = cross_entropy_of(model)
        self._forward = backend.pure(self._scored)
        self._extent = backend.pure(lambda x: _extent(self._called(x)))
        self._is_plain = self._masks_zeros = False
        self._start = None
        if sum(math.prod(each.shape) for each in model.trainable_variables) <= MOST_PARKED:
            trained = backend.values()[: len(model.trainable_variables)]
            self._start = [backend.park(value) for value in trained]
        self._trial: Any = None
        self.setup = self._setup_of(tokenizer, shuffled)
        self._pull: Pull | None = None
        self.failure: Exception | None = None
        """Of the first call. If the step fails too, the rows and the setup may still say why."""
        try:
            if (labels := self.batch(data).labels) is not None:
                self._learn_from(data, labels)
            else:
                self._learn_from_another_loss(data)
        except Exception as error:
            self.failure = error

    def batch(self, data: Any, scored: Any = None) -> Batch:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        ids = attended = labels = scores = None
        if self.setup.vocabulary.size and (place := _place_of_ids(x)) is not None:
            ids = ops.convert_to_numpy(keras.tree.flatten(x)[place])
            mask = x.get("padding_mask", x.get("attention_mask")) if isinstance(x, dict) else None
            attended = None if mask is None else ops.convert_to_numpy(mask).astype(bool)
            if attended is None and self._masks_zeros:
                attended = ids != 0
        if self._loss is not None and hasattr(y, "shape"):
            labels = ops.convert_to_numpy(self._classes(y)).astype(np.int64)
            counted = self._counted(labels, ids) & (_spread(weights, labels) != 0)
            labels = np.where(counted, labels, IGNORED)
            if scored is not None and self._is_plain and _is_mask(weights):
                losses = {k: ops.convert_to_numpy(v) * counted for k, v in scored["losses"].items()}
                scores = Scores(losses=losses.pop(""), mistakes=losses)
        pull, self._pull = self._pull, None  # it is the first batch's
        return Batch(
            ids=ids, attended=attended, labels=labels, scores=scores, pull=pull, native=data
        )

    def score(self, data: Any) -> Any:
        """With the weights and the dropout of the coming step. The result stays on the device."""
        if not self._is_plain:
            return None
        return self._forward(
            self._backend.values(), *keras.utils.unpack_x_y_sample_weight(data)[:2]
        )

    def clips_scores(self, data: Any) -> bool:
        """The loss wants probabilities, and the coming step's outputs are none."""
        if self.failure or not wants_probabilities(self._model.loss):
            return False
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        extent = self._extent(self._backend.values(), x)
        return bool(extent["low"] < -1e-3 or extent["high"] > 1.01)

    def dilution(self, batch: Batch) -> float:
        """By default Keras divides by the positions that `sample_weight` leaves out, too."""
        if not self._is_plain or batch.labels is None:
            return 1.0
        targets = (batch.labels != IGNORED).sum()
        if not targets or self._loss.reduction == "mean_with_sample_weight":
            return 1.0
        labels = ops.convert_to_numpy(self._classes(batch.native[1]))
        return float(self._counted(labels, batch.ids).sum() / targets)

    def rerun(self, batch: Batch, change: Change) -> Outcome:
        """Always the whole batch, with dropout, so that one compiled program serves."""
        if change.trace or (change.float32 and not self._is_as_sound_as_float32()):
            raise Unable("a Keras model cannot be rerun in another precision")
        if batch.labels is None or self.setup.classes is None:
            raise Unable("the model's loss is no cross-entropy")
        shortened = change.crop is not None and change.crop[1] != slice(None)
        if self.setup.task == "classify" and (shortened or change.ids is not None):
            raise Unable("a Keras classifier may pool its positions in any way")
        x, y, _ = keras.utils.unpack_x_y_sample_weight(batch.native)
        if change.ids is not None:
            leaves, place = keras.tree.flatten(x), _place_of_ids(x)
            dtype = ops.convert_to_tensor(leaves[place]).dtype  # JAX narrows numpy's int64
            leaves[place] = ops.convert_to_tensor(change.ids, dtype)
            x = keras.tree.pack_sequence_as(x, leaves)
        values = self._backend.values()
        if change.from_start or change.steps:
            if self._start is None:
                raise Unable("the trained weights are too many to keep a copy of")
            values[: len(self._start)] = [fetch() for fetch in self._start]
        crop = (change.crop or ())[: batch.labels.ndim]
        counted = np.zeros(batch.labels.shape, "float32")
        counted[crop] = batch.labels[crop] != IGNORED
        shares = counted / max(counted.sum(), 1)
        scored = self._forward(values, x, y)
        losses = [
            float(ops.convert_to_numpy(scored["losses"][""])[shares > 0] @ shares[shares > 0])
        ]
        if change.steps and not self._start:  # nothing trains
            losses *= change.steps + 1
        elif change.steps:
            losses = self._try_steps(values, (x, y, ops.convert_to_tensor(shares)), change)
        return Outcome(outputs=ops.convert_to_numpy(scored["outputs"])[crop], losses=losses)

    def _is_as_sound_as_float32(self) -> bool:
        """Nothing overflows in bf16 arithmetic, and no update is lost in float32 weights."""
        return self.setup.precision != "fp16" and {*(self.setup.dtypes or {}).values()} <= {"fp32"}

    def _setup_of(self, tokenizer: Any, shuffled: bool) -> Setup:
        model, layers = self._model, self._model._flatten_layers()
        tables = [each.input_dim for each in layers if isinstance(each, keras.layers.Embedding)]
        precisions = Counter(precision_of(each.compute_dtype) for each in layers if each.weights)
        preprocessor = getattr(model, "preprocessor", None)
        is_causal = any(kind.__name__ == "CausalLM" for kind in type(model).__mro__)
        return Setup(
            task="other" if self._loss is None else "next-token" if is_causal else "unknown",
            loss="custom",
            vocabulary=replace(
                vocabulary_of(tokenizer or getattr(preprocessor, "tokenizer", None)),
                size=max(tables, default=None),
            ),
            precision=max(precisions, key=precisions.__getitem__, default="fp32"),
            dtypes={
                name: precision_of(variable.dtype)
                for name, variable in names_of(model.trainable_variables).items()
            },
            coarse_optimizer=True,
            loss_scaling=inner(model.optimizer) is not model.optimizer,
            max_length=getattr(preprocessor, "sequence_length", None),
            closes_cut_rows=is_causal and getattr(preprocessor, "add_end_token", False),
            shuffled=shuffled,
        )

    def _learn_from(self, data: Any, labels: np.ndarray) -> None:
        """Whether the loss means the mean cross-entropy, which only a call of the model shows."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        scored = self._forward(self._backend.values(), x, y)
        self.setup.classes = int(scored["classes"])
        if labels.ndim == 1 and self.setup.task == "unknown":
            self.setup.task = "classify"
        if masked := "mask" in scored:
            ids, mask = self.batch(data).ids, ops.convert_to_numpy(scored["mask"])
            self._masks_zeros = ids is not None and np.array_equal(mask, ids != 0)
        if (ids := self.batch(data).ids) is not None:
            if self.setup.vocabulary.pad is None:
                self.setup.vocabulary = replace(self.setup.vocabulary, pad=filler_of(ids))
            if (labels == IGNORED).all():  # those that are left out still show the task
                labels = ops.convert_to_numpy(self._classes(y))
            if self.setup.task == "unknown" and _is_next_token(ids, labels, self.setup):
                self.setup.task = "next-token"
        self._is_plain = (
            type(self._model).compute_loss is keras.Model.compute_loss
            and not (self._loss._fn_kwargs.get("label_smoothing") or scored["penalties"])
            and self._loss.reduction in ("sum_over_batch_size", "mean", "mean_with_sample_weight")
            and self._model._compile_loss._user_loss_weights is None
            and _is_mask(weights)
            and masked == self._masks_zeros
        )
        self.setup.loss = "plain" if self._is_plain else "custom"

    def _learn_from_another_loss(self, data: Any) -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        loss, ids = self._model.loss, self.batch(data).ids
        if ids is None or not callable(loss) or getattr(y, "shape", None) != ids.shape:
            return
        shape = tuple(map(int, self._extent(self._backend.values(), x)["shape"]))
        if shape == (*ids.shape, self.setup.vocabulary.size):
            tokens = pulled_tokens(self._backend, y, shape)
            tokens = np.where(_spread(weights, tokens) != 0, tokens, IGNORED)
            if _is_next_token(ids, tokens, replace(self.setup, classes=shape[-1])):
                self.setup.task, self._pull = "next-token", Pull(tokens=tokens)

    def _classes(self, y: Any) -> Any:
        if type(self._loss) is ONE_HOT:
            return ops.argmax(y, -1)
        return ops.squeeze(y, -1) if len(y.shape) > 1 and y.shape[-1] == 1 else y

    def _counted(self, labels: np.ndarray, ids: np.ndarray | None) -> np.ndarray:
        """The positions that Keras' own masks leave in."""
        counted = labels != self._loss._fn_kwargs.get("ignore_class")
        return counted & (ids != 0) if self._masks_zeros else counted

    def _called(self, x: Any) -> Any:
        return (
            self._model(x, training=True) if self._model._call_has_training_arg else self._model(x)
        )

    def _scored(self, x: Any, y: Any) -> dict[str, Any]:
        """Each position's cross-entropy under "", and what it would be after some slips."""
        outputs = self._called(x)
        mask, outputs = get_keras_mask(outputs), ops.cast(outputs, "float32")
        classes = self._classes(y)
        logits = _logits(outputs)
        losses = {"": _cross_entropy(classes, logits)}
        if self._loss._fn_kwargs["from_logits"]:
            losses[SOFTMAX_TWICE] = _cross_entropy(classes, outputs)
        else:
            slip = ops.sparse_categorical_crossentropy(classes, outputs)
            losses["takes raw scores for probabilities"] = slip
        if precision_of(self._loss.dtype) != "fp32" and type(self._loss) is SPARSE:
            rounded = ops.cast(ops.cast(classes, self._loss.dtype), "int32")
            losses["rounds its labels to 16 bits, and so scores other tokens"] = _cross_entropy(
                rounded, logits
            )
        return {
            "outputs": outputs[..., :FEW_OUTPUTS],
            "losses": losses,
            "classes": outputs.shape[-1],
            "penalties": len(self._model.losses),
            **({} if mask is None else {"mask": mask}),
        }

    def _try_steps(self, values: list[Any], data: Any, change: Change) -> list[float]:
        if self._trial is None:
            self._trial = Trial(self._backend, self._mean_loss)
        return self._trial.losses(values, data, change.steps, change.lr)

    def _mean_loss(self, x: Any, y: Any, shares: Any) -> Any:
        losses = _cross_entropy(self._classes(y), _logits(ops.cast(self._called(x), "float32")))
        return ops.sum(ops.where(shares > 0, losses * shares, 0))


def _place_of_ids(x: Any) -> int | None:
    """Among the flattened inputs: the one named like token ids, or else the only one."""
    leaves = keras.tree.flatten_with_path(x)
    for place, (path, leaf) in enumerate(leaves):
        is_named = len(leaves) == 1 or (path and path[-1] in ("token_ids", "input_ids"))
        if is_named and len(leaf.shape) == 2 and keras.backend.is_int_dtype(leaf.dtype):
            return place
    return None


def _is_next_token(ids: np.ndarray, labels: np.ndarray, setup: Setup) -> bool:
    copies = setup.classes == setup.vocabulary.size and is_copying(ids, labels)
    return copies or infer_task(Batch(ids=ids, labels=labels), setup) == "next-token"


def _extent(outputs: Any) -> dict[str, Any]:
    """Of a model with one output."""
    only = ops.cast(outputs, "float32") if hasattr(outputs, "shape") else ops.zeros(())
    return {"shape": tuple(only.shape), "low": ops.min(only), "high": ops.max(only)}


def _spread(weights: Any, labels: np.ndarray) -> np.ndarray:
    """A weight for each label, from one for each label or each row."""
    if weights is None:
        return np.ones(labels.shape)
    given = ops.convert_to_numpy(weights)
    return given.reshape(given.shape[: labels.ndim] + (1,) * (labels.ndim - given.ndim))


def _is_mask(weights: Any) -> bool:
    return weights is None or bool(np.isin(ops.convert_to_numpy(weights), (0, 1)).all())


def _logits(outputs: Any) -> Any:
    """Whether the outputs are probabilities is read from them, not from what the loss was told."""
    are_shares = ops.all(outputs >= 0) & ops.all(ops.abs(ops.sum(outputs, -1) - 1) < 0.02)
    return ops.where(are_shares, ops.log(ops.maximum(outputs, keras.config.epsilon())), outputs)


def _cross_entropy(classes: Any, logits: Any) -> Any:
    inside = ops.clip(ops.cast(classes, "int32"), 0, logits.shape[-1] - 1)
    return ops.logsumexp(logits, -1) - ops.take_along_axis(logits, inside[..., None], -1)[..., 0]
