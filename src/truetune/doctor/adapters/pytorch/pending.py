"""The step under way: the calls, passes and clippings since the last update."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from truetune.doctor.adapters.pytorch.calls import Call
from truetune.doctor.adapters.pytorch.outbox import Taken
from truetune.doctor.adapters.pytorch.samples import Update
from truetune.doctor.evidence import Step, Tensors

MOST_CALLS = 4096
MEASURING = 1e3
"""Clipping to a norm this high only measures it."""


@dataclass
class Pending:
    detail: bool
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=MOST_CALLS))
    losses: list[torch.Tensor] = field(default_factory=list)
    passes: int = 0
    discarded: int = 0
    """Earlier passes, whose gradient was cleared with no update."""
    update: Update | None = None
    grad_norm: torch.Tensor | None = None
    """As the run's clipping found it, or else as the optimiser did."""
    fresh_norm: torch.Tensor | None = None
    """Straight after the backward pass, where the run may clip in a way that is not seen."""
    optimizers: list[Optimizer] = field(default_factory=list)
    lr: float = math.nan
    backward_late: bool = False
    updating: bool = False
    """Inside an optimiser's step, which may run the model again."""
    clips: list[bool] = field(default_factory=list)
    """Whether each clipping came in time, and found a gradient."""
    dropout: float | None = None
    restarted: bool = False

    @property
    def trained_on(self) -> list[Call]:
        return [call for call in self.calls if call.reached or not self.passes]

    def count_pass(self, first_step: bool) -> None:
        self.passes += 1
        if self.update and self.update.before_backward():
            # Cleared on purpose: a batch was tried out before training, or is scored a second time.
            again = all(call.repeats(self.calls[-1]) for call in self.calls)
            if again or first_step:
                self.calls = deque((call for call in self.calls if not call.reached), MOST_CALLS)
                self.discarded += self.passes - 1
                self.losses, self.update, self.passes = [], None, 1

    def clipped(self, norm: torch.Tensor, limit: Any) -> None:
        if self.detail and limit < MEASURING:
            late = self.optimizers and math.isclose(norm, self.grad_norm or 0, rel_tol=1e-3)
            self.clips.append(bool(norm) and not late)
        if not self.optimizers:
            self.grad_norm, self.fresh_norm = norm, None

    def stepped_by(self, optimizer: Optimizer) -> None:
        rates = [float(g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None]
        self.lr = max(rates if math.isnan(self.lr) else [self.lr, *rates], default=math.nan)
        self.optimizers.append(optimizer)

    def taken(self, number: int, seconds: float, tensors: Tensors | None) -> Taken:
        calls = self.trained_on
        step = Step(
            number=number,
            batches=(),
            loss=math.nan,
            lr=self.lr,
            seconds=seconds,
            tensors=tensors,
            unused=self._unused() if tensors and calls and self.passes else 0,
            backward_late=self.backward_late,
            idle_clipping=bool(self.clips) and not any(self.clips),
            dropout=self.dropout,
            restarted=self.restarted,
        )
        losses = self.losses or [call.loss for call in calls if call.loss is not None]
        norm = self.grad_norm if self.fresh_norm is None else self.fresh_norm
        return Taken(step, calls, losses, norm)

    def _unused(self) -> int:
        """Batches before the one that had a backward pass."""
        if (used := [call for call in self.calls if call.reached]) != [self.calls[-1]]:
            return 0
        idle = (call for call in self.calls if call.training and call.returned and not call.reached)
        return sum(call.ids is not None and not any(map(call.repeats, used)) for call in idle)
