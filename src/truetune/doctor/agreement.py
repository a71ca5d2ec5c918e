"""Do two ways of computing the same thing agree? Evidence is plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

Arrays = Mapping[str, np.ndarray]
NOISE_MARGIN = 3.0


@dataclass(frozen=True)
class Gap:
    """How far one measurement is from a reference. NaN counts as infinitely far."""

    loss: float
    """The largest difference in a target's loss, in nats, relative where the loss is over 1."""
    gradient: float = 0.0
    """Relative, over all tensors."""
    tensor: float = 0.0
    """Relative, in the worst tensor."""
    worst: str = ""

    @classmethod
    def between(
        cls, losses: np.ndarray, gradients: Arrays, true_losses: np.ndarray, true_gradients: Arrays
    ) -> Self:
        loss = loss_gap(losses, true_losses)
        if not true_gradients:
            return cls(loss)
        sizes = np.array([np.linalg.norm(true) for true in true_gradients.values()])
        errors = np.array([np.linalg.norm(gradients[n] - g) for n, g in true_gradients.items()])
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        # A gradient that is zero in theory, such as a key bias's, is all rounding.
        relative = errors / (sizes + 0.05 * np.median(sizes) + 1e-30)
        overall = np.linalg.norm(errors) / (np.linalg.norm(sizes) + 1e-30)
        worst = list(true_gradients)[relative.argmax()]
        return cls(loss, float(overall), float(relative.max()), worst)


# Rounding alone stays well inside these, even where two batchings happen to round alike.
FLOORS = {"fp32": Gap(1e-3, 1e-3, 1e-2), "fp16": Gap(0.02, 0.01, 0.05), "bf16": Gap(0.1, 0.04, 0.2)}


def tolerance(precision: str, noise: Gap | None) -> Gap:
    """`noise` is the gap between two batchings of the reference itself."""
    floor = FLOORS[precision]
    if noise is None or not np.isfinite([noise.loss, noise.gradient]).all():
        return floor
    return Gap(
        max(floor.loss, NOISE_MARGIN * noise.loss),
        max(floor.gradient, NOISE_MARGIN * noise.gradient),
        max(floor.tensor, NOISE_MARGIN * noise.tensor),
    )


def loss_gap(losses: np.ndarray, true: np.ndarray) -> float:
    if losses.shape != true.shape:
        return np.inf
    gaps = np.abs(losses - true) / np.maximum(1, np.abs(true))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
