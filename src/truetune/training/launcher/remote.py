"""The layout that the loop is given for several devices. Each call is made on every rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.rows import Row
from truetune.engine.layout import Arrays, Measurement, Movement, Outcome, Reading, Route
from truetune.engine.paths import Workload
from truetune.engine.subject import Needs
from truetune.findings import UsageError
from truetune.options import Options
from truetune.progress import Choice
from truetune.training.launcher import torchrun
from truetune.training.launcher.crew import Crew


class Remote:
    def __init__(self, name: str, needs: Needs, options: Options) -> None:
        self._crew = torchrun.joined() or Crew.on_this_machine(options.devices or 1)
        self._is_open = True
        try:
            self._call("load", name, needs, options)
            facts = self._call("read", "precision", "rounding", "runs_ahead", "obstacle", "widened")
        except BaseException:
            self.close()
            raise
        self.precision, self.rounding, self.runs_ahead, self.obstacle, self.widened = facts

    def _call(self, method: str, *args: Any) -> Any:
        if not self._crew.lines:
            raise UsageError("The devices' processes have ended. Start the job again.")
        return self._crew.call(method, *args)

    def choices(self) -> list[Choice]:
        return self._call("choices")

    def fast_routes(self, workload: Workload) -> Iterator[Route]:
        return self._routes("fast_routes", workload)

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        return self._routes("tuned_routes", workload)

    def plain_route(self, workload: Workload) -> Route:
        return next(self._routes("plain_route", workload))

    def _routes(self, kind: str, workload: Workload) -> Iterator[Route]:
        for name in self._call("list_routes", kind, workload):
            yield Route(name, partial(self._call, "take", kind, name))

    def step(self, rows: Sequence[Row], lr: float) -> Callable[[], Outcome]:
        self._call("step", rows, lr)
        return cache(partial(self._call, "outcome"))

    def watched_step(self, rows: Sequence[Row], lr: float) -> tuple[Outcome, Movement | None]:
        return self._call("watched_step", rows, lr)

    def evaluate(self, rows: Sequence[Row]) -> np.ndarray:
        return self._call("evaluate", rows)

    def measure(self, rows: Sequence[Row], reading: Reading, gradients: bool) -> Measurement:
        return self._call("measure", rows, reading, gradients)

    def perturbed(self) -> AbstractContextManager[None]:
        return self._within("perturbed")

    def trial(self) -> AbstractContextManager[None]:
        return self._within("trial")

    @contextmanager
    def _within(self, context: str) -> Iterator[None]:
        self._call("enter", context)
        try:
            yield
        finally:
            if self._crew.lines:
                self._call("leave")

    def blame(self, rows: Sequence[Row]) -> tuple[str, list[int]]:
        return self._call("blame", rows)

    def widen(self, module: str) -> bool:
        widens: bool = self._call("widen", module)
        (self.widened,) = self._call("read", "widened")
        return widens

    def weights(self) -> Arrays:
        return self._call("weights")

    def memory_plan(self) -> dict[str, int]:
        return self._call("memory_plan")

    def follow(self, plan: dict[str, int]) -> None:
        self._call("follow", plan)

    def save(self, folder: Path, weights_only: bool = False) -> None:
        self._call("save", folder.absolute(), weights_only)

    def restore(self, folder: Path, weights_only: bool = False) -> None:
        self._call("restore", folder.absolute(), weights_only)

    def save_model(self, folder: Path, stop_token_ids: list[int]) -> None:
        self._call("save_model", folder.absolute(), stop_token_ids)

    def reload(self, folder: Path, rows: Sequence[Row]) -> tuple[np.ndarray, Arrays]:
        try:
            return self._call("reload", folder.absolute(), rows)
        finally:
            self.close()

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if self._crew is not torchrun.joined():
            self._crew.end()
        elif was_open and self._crew.lines:  # torchrun's processes stay for the next job
            self._call("close")
