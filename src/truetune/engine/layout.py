"""What the training loop asks of a device layout. Nothing that crosses this line is a tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from truetune.data.rows import Row
from truetune.engine.paths import Workload
from truetune.options import Precision
from truetune.progress import Choice

Arrays = dict[str, np.ndarray]
Reading = Literal["chosen", "plain", "plain-otherwise"]
"""The path in use; the reference; or the reference batched and rounded another way."""


@dataclass(frozen=True)
class Outcome:
    """Of one step."""

    loss: float
    grad_norm: float
    skipped: bool
    row_losses: np.ndarray
    """The summed loss of each row's targets."""


@dataclass(frozen=True)
class Measurement:
    losses: np.ndarray
    """Of each target, in the rows' order."""
    gradients: Arrays
    """A fixed random projection of each trained tensor's gradient, so no copy of it is needed."""


@dataclass(frozen=True)
class Movement:
    """Samples of each trained tensor around one step."""

    before: Arrays
    after: Arrays
    asked: Arrays
    spacing: float
    """Between the values that a weight can take, relative to its size."""


@dataclass(frozen=True)
class Route:
    """A path to try. `take` makes it the one in use, and raises `Unfit` if it cannot run."""

    name: str
    take: Callable[[], None]


class Unfit(Exception):
    """A fast path cannot run this model."""


class Misfit(Exception):
    """A checkpoint's tensors are not those of this job."""


class Layout(Protocol):
    """Owns the weights and the optimiser's state."""

    precision: Precision
    rounding: Precision
    """The precision whose noise the results have."""
    widened: list[str]
    """The modules that run in float32 in spite of fp16."""
    runs_ahead: bool
    """The device works on while the host goes ahead."""
    obstacle: str
    """Why the fast path is ruled out before any proof; empty if it is not."""

    def choices(self) -> list[Choice]: ...

    def fast_routes(self, workload: Workload) -> Iterator[Route]: ...

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        """Quicker forms of the route in use."""

    def plain_route(self, workload: Workload) -> Route: ...

    def step(self, rows: Sequence[Row], lr: float) -> Callable[[], Outcome]:
        """Starts a step. Only calling the result waits for the device."""

    def watched_step(self, rows: Sequence[Row], lr: float) -> tuple[Outcome, Movement | None]:
        """A step, and how it moved the weights unless it was skipped."""

    def evaluate(self, rows: Sequence[Row]) -> np.ndarray:
        """Each target's loss, without dropout."""

    def measure(self, rows: Sequence[Row], reading: Reading, gradients: bool) -> Measurement: ...

    def perturbed(self) -> AbstractContextManager[None]:
        """Within this, every trained tensor should get a gradient."""

    def trial(self) -> AbstractContextManager[None]:
        """Steps taken within this, before the first real one, are undone."""

    def blame(self, rows: Sequence[Row]) -> tuple[str, list[int]]:
        """The first module with a non-finite result, and the numbers of rows that cause it."""

    def widen(self, module: str) -> bool:
        """Moves more of the model around `module` to float32, if any more can be."""

    def weights(self) -> Arrays:
        """A sample of each trained tensor."""

    def memory_plan(self) -> dict[str, int]:
        """What `follow` needs to make this plan again."""

    def follow(self, plan: dict[str, int]) -> None:
        """Routes taken after this cut micro-batches as an earlier run did, if that still fits."""

    def save(self, folder: Path, weights_only: bool = False) -> None:
        """The trained weights, the optimiser's state and the random streams."""

    def restore(self, folder: Path, weights_only: bool = False) -> None:
        """Raises `Misfit` if the tensors are not this job's."""

    def save_model(self, folder: Path, stop_token_ids: list[int]) -> None: ...

    def reload(self, folder: Path, rows: Sequence[Row]) -> tuple[np.ndarray, Arrays]:
        """Closes this layout; then gives `folder`'s plain losses, and its samples of `weights`."""

    def close(self) -> None: ...
