"""One call of the model: what it was given, and what the loss made of its logits."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from truetune.doctor.adapters.pytorch import logits as scoring
from truetune.doctor.adapters.pytorch.detours import ends_in_a_relu, few
from truetune.doctor.adapters.pytorch.kept import Kept
from truetune.doctor.evidence import IGNORED, Batch, Scores, Task

FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "fused_lm_head", "skip_logits")
"""Without these, a transformers model returns its logits and no loss."""


class Call:
    def __init__(
        self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """`names` are those of the model's positional parameters."""
        self.positional = [names[n] if n < len(names) else str(n) for n in range(len(args))]
        given = dict(zip(self.positional, args, strict=True)) | dict(kwargs)
        self.inputs = {name: _kept(value) for name, value in given.items()}
        first = next(iter(given), "")
        self.ids_name = "input_ids" if "input_ids" in given else first
        ids = given.get(self.ids_name)
        tokens = isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point()
        self.ids: torch.Tensor | None = self.inputs[self.ids_name] if tokens else None
        self.autocast: torch.dtype | None = None
        self.training = self.reached = self.returned = False
        self.loss: torch.Tensor | None = None
        self.width: int | None = None
        self._logits: Callable[[], Kept | None] | None = None
        """The graph holds them, so that they go with it if no backward pass comes."""
        self._weight: float | None = None
        """That of the model's own loss, in the loss that is minimised."""
        self._seen, self._detour = scoring.Reading(), ""

    @property
    def labelled(self) -> bool:
        return any(self.inputs.get(name) is not None for name in ("labels", "shift_labels"))

    def repeats(self, other: "Call") -> bool:
        return self.ids is not None and other.ids is not None and self.ids.equal(other.ids)

    def follow(self, output: Any, task: Task, detail: bool, scale: Any) -> None:
        """Note which outputs the backward pass reaches. `scale()` gives the loss scale."""
        self.returned = True
        logits, loss = logits_of(output), _field(output, "loss")
        if isinstance(loss, torch.Tensor) and loss.ndim == 0:
            self.loss = loss.detach().clone()  # the Trainer scales it in place
        self.width = None if logits is None else logits.shape[-1]
        if not torch.is_grad_enabled():
            return
        for tensor in _tensors(output):
            _on_gradient(tensor, lambda gradient: setattr(self, "reached", True))
        if not detail or task == "other":
            return
        chosen = _field(output, "log_probs")  # of the targets alone, from TRL's fused head
        if logits is not None and logits.requires_grad:
            self._await_gradient(task, logits, loss, scale)
        elif isinstance(chosen, torch.Tensor) and self.labelled:
            values = chosen.detach()
            _on_gradient(chosen, lambda gradient: self._read(task, values, gradient, scale()))

    def lighten(self, roots: Sequence[Any]) -> None:
        if kept := self._logits and self._logits():
            kept.lighten(roots)

    def score(self, task: Task, gradient: torch.Tensor | None = None, scale: float = 1.0) -> None:
        kept, self._logits = self._logits and self._logits(), None
        logits = kept.take() if kept else None
        if logits is not None and self.ids is not None:
            fitting = logits.shape[:-1] == (
                self.ids.shape[:1] if logits.ndim == 2 else self.ids.shape
            )
            if fitting and logits.shape[-1] > 1:
                self._seen = scoring.read(logits, gradient, scale, self._declared(task), self.ids)
                self._detour = scoring.read_detour(logits, gradient)
                if gradient is None:
                    self._weigh(logits)

    def batch(self, task: Task, trusted: bool = True) -> Batch:
        """`trusted`: the labels that the model is given have been seen to be the loss's."""
        declared = self._declared(task)
        meant = None if declared is None else as_array(declared)
        used, scores, pull = self._seen
        mask, positions = self.inputs.get("attention_mask"), self.inputs.get("position_ids")
        read = self.inputs.get("decoder_input_ids")
        shape = None if self.ids is None else self.ids.shape
        mean = self.loss is not None and self.inputs.get("num_items_in_batch") is None
        differs = used is not None and meant is not None and not np.array_equal(used, meant)
        return Batch(
            ids=None if self.ids is None else as_array(self.ids),
            attended=as_array(mask != 0) if getattr(mask, "shape", 0) == shape else None,
            positions=as_array(positions) if getattr(positions, "shape", 0) == shape else None,
            labels=used if used is not None else meant if trusted else None,
            decoder_ids=as_array(read) if isinstance(read, torch.Tensor) else None,
            meant=meant if differs else None,
            scores=scores,
            pull=pull,
            detour=self._detour,
            loss=float(self.loss) if mean and self.loss is not None and trusted else None,
            native=self,
        )

    def _await_gradient(self, task: Task, logits: torch.Tensor, loss: Any, scale: Any) -> None:
        kept = Kept(logits)
        self._logits = weakref.ref(kept)
        # One compiled graph gave both, so the loss's gradient at the logits stays inside it.
        sealed = self.loss is not None and _source(loss)[0] is _source(logits)[0]

        def at_loss(gradient: torch.Tensor, held: Kept = kept) -> None:
            self._weight = float(gradient) / scale()

        def at_logits(gradient: torch.Tensor | None, held: Kept = kept) -> None:
            self.score(task, None if sealed and self._weight else gradient, scale())

        if self.loss is not None:
            _on_gradient(loss, at_loss)
        _on_gradient(logits, at_logits)

    def _weigh(self, logits: torch.Tensor) -> None:
        """The targets' weights, where only the gradient at the model's own loss was seen."""
        labels, scores, _ = self._seen
        if self._weight and scores and self.loss is not None:
            trained, total, loss = labels != IGNORED, scores.losses.sum(), float(self.loss)
            counts = np.sum(trained), self.inputs.get("num_items_in_batch") or 0
            count = min((max(float(n), 1) for n in counts), key=lambda n: abs(total / n - loss))
            scores = replace(scores, weights=np.where(trained, self._weight / count, 0))
            self._seen = self._seen._replace(scores=scores)
            values = logits.flatten(0, -2)[few(torch.as_tensor(trained), logits.shape[-1])]
            plain = len(values) and np.isclose(total / count, loss, 0.01)
            if plain and ends_in_a_relu(values.float()):
                self._detour = "relu"

    def _declared(self, task: Task) -> torch.Tensor | None:
        """The labels that the model was given, in the doctor's alignment."""
        labels = self.inputs.get("labels")
        if isinstance(shifted := self.inputs.get("shift_labels"), torch.Tensor):
            return shifted
        if not isinstance(labels, torch.Tensor) or task == "unknown":
            return None
        return aligned(labels, task)

    def _read(self, task: Task, values: torch.Tensor, gradient: Any, scale: float) -> None:
        labels = self._declared(task)
        if labels is None or gradient is None or not 0 <= labels.shape[1] - values.shape[1] <= 1:
            return
        room = (0, labels.shape[1] - values.shape[1])
        losses, weights = (
            as_array(torch.nn.functional.pad(-each.float(), room) * (labels != IGNORED))
            for each in (values, gradient / scale)
        )
        self._seen = scoring.Reading(scores=Scores(losses=losses, weights=weights))


def aligned(labels: torch.Tensor, task: Task) -> torch.Tensor:
    """Labels as a transformers model takes them, in the doctor's alignment."""
    if task == "next-token" and labels.ndim == 2 and labels.shape[1] > 1:
        return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels.squeeze(1) if task == "classify" and labels.shape[1:] == (1,) else labels


def logits_of(output: Any) -> torch.Tensor | None:
    if isinstance(output, Mapping) or hasattr(output, "logits"):
        return _field(output, "logits")
    return next((t for t in _tensors(output) if t.ndim in (2, 3) and t.is_floating_point()), None)


def as_array(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _kept(value: Any) -> Any:
    """Loops refill their token buffers. Embeddings and images are too large to keep."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach() if value.ndim > 2 else value.detach().clone()


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _tensors(output: Any) -> list[torch.Tensor]:
    if isinstance(output, Mapping):
        output = list(output.values())
    elif not isinstance(output, tuple | list):
        output = [output, _field(output, "logits"), _field(output, "loss")]
    return [each for each in output if isinstance(each, torch.Tensor)]


def _source(tensor: torch.Tensor) -> tuple[Any, int]:
    node, place = tensor.grad_fn, tensor.output_nr
    if node is not None and node.name() == "ToCopyBackward0":
        node, place = node.next_functions[0]  # accelerate returns a copy that the loss never read
    return node, place


def _on_gradient(tensor: torch.Tensor, action: Any) -> None:
    node, place = _source(tensor)

    def hook(gradients: Any) -> None:
        # An error here would end the user's backward pass. The call just stays unscored.
        with suppress(Exception):
            action(gradients[place])

    if node is not None:
        node.register_prehook(hook)
