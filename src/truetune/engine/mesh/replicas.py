"""Every device holds the whole model, and takes its share of each step's rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from truetune.data.rows import Row
from truetune.engine import paths, randomness, state_files
from truetune.engine.layout import Arrays, Measurement, Reading, Route
from truetune.engine.machine import Machine
from truetune.engine.mesh.dealing import deal
from truetune.engine.mesh.grid import Grid, least
from truetune.engine.mesh.spread import Spread, on_first_rank
from truetune.engine.one_device import OneDevice
from truetune.engine.paths import Losses, Workload
from truetune.engine.subject import Needs
from truetune.options import Options

HANDS_LOOKED_AT = 400
ALIGNMENT = 64
"""Of each gradient in its buffer, in elements, so that vectorised kernels still apply."""


class Replicas(OneDevice):
    """One rank's part. All ranks get the same calls, and the first one's results are the job's."""

    def __init__(
        self, name: str, needs: Needs, options: Options, machine: Machine, grid: Grid
    ) -> None:
        self._grid, self._spread, self._proving = grid, Spread(), False
        self._buffers: list[Tensor] = []
        super().__init__(name, needs, options, machine)
        self._join()

    def _join(self) -> None:
        parameters = self._optimizer.parameters.values()
        self._buffers = pooled_gradients(parameters)
        for parameter in parameters:  # unlike cards draw unlike numbers from one seed
            dist.broadcast(parameter.data, group=self._grid.data.get_group(), group_src=0)

    def _free_memory(self) -> int:
        sharers = self._grid.seat.local_world if self.machine.device.type == "cpu" else 1
        return least(super()._free_memory() // sharers)

    def fast_routes(self, workload: Workload) -> Iterator[Route]:
        return super().fast_routes(self._dealt(workload))

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        return super().tuned_routes(self._dealt(workload))

    def plain_route(self, workload: Workload) -> Route:
        return super().plain_route(self._dealt(workload))

    def _dealt(self, workload: Workload) -> Workload:
        """All ranks plan for every rank's hands, and so make the same plan."""
        hands = self._grid.data.size()
        steps = workload.steps[: -(-HANDS_LOOKED_AT // hands)]
        dealt = [[rows[i] for i in hand] for rows in steps for hand in deal(rows, hands) if hand]
        return replace(workload, steps=dealt)

    def evaluate(self, rows: Sequence[Row]) -> np.ndarray:
        return super().measure(rows, "chosen", gradients=False).losses

    def measure(self, rows: Sequence[Row], reading: Reading, gradients: bool) -> Measurement:
        """Every rank runs all the rows, since dealing would part the prefixes that are on trial."""
        self._proving = True
        try:
            return super().measure(rows, reading, gradients)
        finally:
            self._proving = False

    def _losses(self, path: paths.Path, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        """Those of all the rows, and the gradient of all of them, on every rank."""
        data = self._grid.data
        if self._proving:
            hand, share = list(range(len(rows))), 1 / data.size()
        else:
            hand, share = deal(rows, data.size())[data.get_local_rank()], 1
        with self._own_dropout():
            mine = [rows[index] for index in hand]
            own = self._run(path, mine, None if weight is None else weight * share)
        if weight is not None:
            self._sum_gradients()

        counts = np.array([len(row.target_positions) for row in rows])
        owners = np.repeat(np.arange(len(rows)), counts)
        places = np.empty(len(own.owners), np.int64)
        order = np.argsort(np.array(hand, np.int64)[own.owners], kind="stable")
        places[order] = np.flatnonzero(np.isin(owners, hand))
        values = own.values.new_zeros(len(owners))
        values[torch.from_numpy(places).to(values.device, non_blocking=True)] = own.values * share
        dist.all_reduce(values, group=data.get_group())
        return Losses(values, owners)

    def _overflow_in_a_step(self, error: Exception) -> Exception:
        return error  # the other ranks are waiting for this one, and its crash ends them at once

    def _run(self, path: paths.Path, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        return path.losses(rows, weight)

    def _sum_gradients(self) -> None:
        for buffer in self._buffers:
            dist.all_reduce(buffer, group=self._grid.data.get_group())

    @contextmanager
    def _own_dropout(self) -> Iterator[None]:
        """Each hand has masks of its own. Outside this, all ranks' random streams are the same."""
        if not (self._subject.found.random and self._model.training):
            yield
            return
        seed, device = int(torch.randint(2**62, ())), self.machine.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed + self._grid.data.get_local_rank())
            yield

    def save(self, folder: Path, weights_only: bool = False) -> None:
        """In the files of one device, so that any number of devices can carry on from them."""
        self._with_state(lambda state: state_files.save(folder, state, self.machine, weights_only))

    def restore(self, folder: Path, weights_only: bool = False) -> None:
        try:
            self._with_state(lambda s: state_files.restore(folder, s, self.machine, weights_only))
        finally:  # only the first rank hears of a misfit
            self._share_streams()

    def _share_streams(self) -> None:
        dist.broadcast(self._optimizer.loss_scale, 0)
        for device in randomness.drawn_on(self.machine.device):
            dist.broadcast(stream := randomness.state_of(device), 0)
            randomness.restore(stream, device)

    def _with_state(self, work: Callable[[Any], None]) -> None:
        """`work` runs on the first rank, with a stand-in for an optimiser of whole tensors."""
        weights, state = self._optimizer.parameters, self._optimizer.state()

        def with_wholes(wholes: dict[str, Any]) -> None:
            stand_in = SimpleNamespace(
                parameters={name: wholes[name] for name in weights},
                state=lambda: {name: wholes[name] for name in state},
                loss_scale=self._optimizer.loss_scale,
            )
            work(stand_in)

        on_first_rank(self._spread.pieces({**weights, **state}), with_wholes)

    def save_model(self, folder: Path, stop_token_ids: list[int]) -> None:
        if self._grid.leads:
            super().save_model(folder, stop_token_ids)

    def reload(self, folder: Path, rows: Sequence[Row]) -> tuple[np.ndarray, Arrays]:
        if self._grid.leads:
            return super().reload(folder, rows)
        self.close()
        return np.empty(0), {}

    def close(self) -> None:
        self._buffers = []
        super().close()


def pooled_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Moves gradients, all still zero, into one buffer for each dtype, which one call can sum."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, torch.Size]]] = defaultdict(list)
    for parameter in parameters:
        assert parameter.grad is not None
        by_dtype[parameter.dtype].append((parameter.grad, parameter.shape))
        parameter.grad.data = parameter.new_empty(0)  # or there would be two of each for a moment
    buffers = []
    for gradients in by_dtype.values():
        sizes = [shape.numel() + -shape.numel() % ALIGNMENT for _, shape in gradients]
        buffers.append(gradients[0][0].new_zeros(sum(sizes)))
        for (gradient, shape), slot in zip(gradients, buffers[-1].split(sizes), strict=True):
            gradient.data = slot[: shape.numel()].view(shape)
    return buffers
