"""What the plain path and the fast path have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.rows import Row
from truetune.engine.machine import Machine
from truetune.engine.memory import Costs, Plan, kept_for_backward
from truetune.engine.survey import Survey
from truetune.engine.tree import Indices
from truetune.progress import Choice


@dataclass(frozen=True)
class Workload:
    """What a run will ask of a path, as far as it is known before step 1."""

    steps: Sequence[Sequence[Row]]
    """The run's first steps; all of them, if it is short."""
    step_count: int
    longest: int
    """The most tokens in any row, evaluation rows included."""


@dataclass(frozen=True)
class Losses:
    """Each target's loss, still on the device, and the index of the row that it belongs to."""

    values: Tensor
    owners: Indices

    @classmethod
    def join(cls, parts: Sequence[tuple[Tensor, Indices]], device: torch.device) -> "Losses":
        values = torch.cat([torch.empty(0, device=device), *(values for values, _ in parts)])
        return cls(values, np.concatenate([np.empty(0, np.int64), *(own for _, own in parts)]))

    def in_row_order(self) -> np.ndarray:
        return self.values.cpu().double().numpy()[np.argsort(self.owners, kind="stable")]


class Path(ABC):
    """A way from rows to their losses and the gradient."""

    def __init__(self, model: Any, found: Survey, machine: Machine) -> None:
        self.model, self.found, self.machine = model, found, machine
        self.layers = [model.get_submodule(name) for name in found.layers]
        self.plan = Plan(tokens=1024)

    @abstractmethod
    def losses(self, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        """Given a weight, adds the gradient of the weighted sum to the parameters' own."""

    @abstractmethod
    def prepare(self, workload: Workload, budget: int, state_bytes: int) -> None:
        """Makes the memory plan. `state_bytes` are the weights, gradients and optimiser state."""

    @abstractmethod
    def choices(self) -> list[Choice]: ...

    @abstractmethod
    def _forward_only(self, tokens: int) -> object:
        """Runs a row of this length up to the output head, as training would."""

    def release(self) -> None:  # noqa: B027
        """Gives back any memory that is held between steps."""

    def _costs(self, state_bytes: int, *, token: float, head: float, scores: float = 0) -> Costs:
        """Measures what the layers keep at two lengths: the slope is a token's share."""
        self.plan = Plan(tokens=1024)
        weights = list(self.model.parameters())
        span = max(16, self.found.chunk)
        short, long = (
            kept_for_backward(partial(self._forward_only, n), weights) for n in (span, 2 * span)
        )
        each_token, layers = (long - short) / span, max(1, len(self.layers))
        embeddings = self.model.get_input_embeddings().weight
        layer_input = embeddings.shape[1] * embeddings.element_size()
        return Costs(
            fixed=state_bytes + max(0, 2 * short - long),
            layers=len(self.layers),
            layer=each_token / layers + scores,
            layer_input=layer_input,
            token=token + 4 * layer_input + (0 if self.layers else each_token),
            head=head,
        )


def filler_row(tokens: int) -> Row:
    """Reads `tokens` tokens, each of which predicts a target. The last is a valid class too."""
    return Row(np.array([3] * tokens + [0], np.int32), np.ones(tokens + 1, bool))
