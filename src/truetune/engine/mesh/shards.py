"""Each device holds a share of the model: by FSDP2, by tensor parallelism, or by both."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from truetune.data.rows import Row
from truetune.engine import heap, loading, memory, paths, suspects, trainable
from truetune.engine.fast import FastPath
from truetune.engine.layout import Arrays, Route
from truetune.engine.mesh.grid import most
from truetune.engine.mesh.replicas import Replicas, pooled_gradients
from truetune.engine.mesh.sharding import shard
from truetune.engine.mesh.shelf import Shelf, layers_of
from truetune.engine.mesh.spread import Piece, Spread
from truetune.engine.optimizer import AdamW, Optimizer
from truetune.engine.paths import Losses, Workload
from truetune.engine.plain import PlainPath
from truetune.engine.samples import projections, samples
from truetune.engine.subject import Needs, Subject, load_subject

LAYERS_IN_FLIGHT = 3
"""FSDP holds the layer at work, the buffer that it came in, and the next one's."""


class Shards(Replicas):
    _tries_to_fit = 1  # a rank that tried again on its own would be out of step with the rest

    @property
    def _by_fsdp(self) -> bool:
        return self._options.shard == "on"

    def _load(self, name: str, needs: Needs) -> Subject:
        options, grid, shelf = self._options, self._grid, Shelf(self._options.quantize)
        shares = grid.seat.world if self._by_fsdp else grid.tensor.size()
        room = self._budget * shares
        subject = load_subject(name, needs, options, self.machine, room, shelf.reader)
        subject.found.groups = []  # LoRA folds only into whole weights that stay in place
        self._stock_class = type(loading.unwrapped(subject.model))
        self._reuses_heap = not self._by_fsdp
        if self.machine.device.type == "cpu":
            self._cleanup.enter_context(heap.returned())
        self._spread, self._partly = shard(subject.model, shelf, options, self.machine, grid)
        return subject

    def _new_optimizer(self, **settings: Any) -> Optimizer:
        """It sees plain tensors: this device's shares, in the memory that the model uses."""
        trained = trainable.trained(self._subject.model)
        local = {
            name: nn.Parameter(_local(p)) if isinstance(p, DTensor) else p
            for name, p in trained.items()
        }
        optimizer = _SpreadAdamW(local, **settings)
        optimizer.spread = self._spread
        axes = self._grid.data, self._grid.tensor
        firsts = [
            all(
                axis.get_local_rank() == 0 or any(c.axis is axis for c in self._spread.cuts[name])
                for axis in axes
            )
            for name in local
        ]
        optimizer.counted = torch.tensor(firsts, device=self.machine.device)
        return optimizer

    def _join(self) -> None:
        local = self._optimizer.parameters
        self._partial_buffers = pooled_gradients(p for n, p in local.items() if n in self._partly)
        whole_buffers = pooled_gradients(p for n, p in local.items() if n not in self._partly)
        if not self._by_fsdp:
            self._buffers = self._partial_buffers + whole_buffers
            return
        for name, parameter in trainable.trained(self._subject.model).items():
            gradient = local[name].grad
            assert gradient is not None
            parameter.grad = self._spread.cuts[name][-1].distributed(gradient)  # FSDP adds into it

    def _sum_gradients(self) -> None:
        super()._sum_gradients()
        for buffer in self._partial_buffers:
            dist.all_reduce(buffer, group=self._grid.tensor.get_group())

    def _state_bytes(self) -> int:
        held = memory.bytes_of([*map(_local, self._model.parameters()), *self._optimizer.tensors()])
        return most(held + (gathered_bytes(self._model) if self._by_fsdp else 0))

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        """Collectives run inside the layers, and so cannot be kept out of a graph."""
        return iter(())

    def _take(self, path: paths.Path, workload: Workload) -> None:
        # The memory plan tells weights from activations by their storage, and a DTensor has none.
        shares = list(map(_local, self._model.parameters()))
        vars(self._model)["parameters"] = partial(iter, shares)
        try:
            with self._resharding():
                super()._take(path, workload)
        finally:
            del vars(self._model)["parameters"]

    def _run(self, path: paths.Path, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        """FSDP gathers and reduces in every pass, so all ranks make as many as the busiest."""
        assert isinstance(path, FastPath | PlainPath)
        passes = path.passes(rows)
        with self._resharding():
            fillers = most(passes) - passes if self._by_fsdp else 0
            losses = path.losses(rows, weight)
            for _ in range(fillers):
                path.losses([self._filler], None if weight is None else torch.zeros_like(weight))
        return losses

    def _losses(self, path: paths.Path, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        # It reads a token that a row starts with, and so is finite whenever the step is.
        self._filler = Row(np.array([rows[0].ids[0], 0], np.int32), np.ones(2, bool))
        return super()._losses(path, rows, weight)

    @contextmanager
    def _resharding(self) -> Iterator[None]:
        """A pass that has no backward half leaves the outer weights gathered, soon to be stale."""
        yield
        if self._by_fsdp:
            self._model.reshard()

    def _projected_gradients(self) -> Arrays:
        gradients = {name: p.grad for name, p in self._optimizer.parameters.items()}
        return self._spread.summarised(projections, gradients)

    def weights(self) -> Arrays:
        return self._spread.summarised(samples, self._optimizer.parameters)

    def blame(self, rows: Sequence[Row]) -> tuple[str, list[int]]:
        """Row by row, since ranks see different shares and must agree on when to stop."""
        blamed: dict[int, str] = {}
        for row in rows:
            opinions: list[Any] = [None] * self._grid.seat.world
            with self._resharding():
                dist.all_gather_object(opinions, super().blame([row])[0])
            if module := next(filter(None, opinions), ""):
                blamed[row.number] = module
            if len(blamed) == suspects.MOST_ROWS_NAMED:
                break
        return next(iter(blamed.values()), ""), list(blamed)

    def widen(self, module: str) -> bool:
        """A shard's dtype is fixed once it is made."""
        return False

    def save_model(self, folder: Path, stop_token_ids: list[int]) -> None:
        """The first rank's host holds what is saved: the adapter, or all weights."""
        model, full = self._subject.model, self._options.method == "full"
        within = {p for layer in layers_of(model) for p in layer.parameters()}
        wholes: dict[Tensor, Any] = {}
        for name, parameter in model.named_parameters():
            if full or parameter.requires_grad or parameter not in within:
                whole = Piece(_local(parameter), self._spread.cuts[name]).gathered()
                wholes[parameter] = whole.cpu() if self._grid.leads else None
        if not self._grid.leads:
            return
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
        kept = {name: wholes.get(tensor, tensor) for name, tensor in named}
        state = {name: kept[name] for name in model.state_dict() if name in kept}
        # The files record the class, and FSDP has given the model one of its own.
        sharded_class, self._model.__class__ = type(self._model), self._stock_class
        try:
            loading.save(model, folder, stop_token_ids, self._subject.resized, state)
        finally:
            self._model.__class__ = sharded_class

    def _load_saved(
        self, folder: Path, dtype: torch.dtype, attention: str
    ) -> tuple[Any, dict[str, Tensor]]:
        """Neither sharded nor split: whole layers pass through one device in turn."""
        shelf, trusted = Shelf(self._options.quantize), self._options.trust_remote_code
        device = self.machine.device
        model = loading.load_saved(folder, device, dtype, attention, "none", trusted, shelf.reader)
        for layer in layers_of(model):
            layer.forward = partial(shelf.run, layer)
        return model, {n: shelf.stored.get(p, p).cpu() for n, p in model.named_parameters()}

    def close(self) -> None:
        self._partial_buffers = []
        super().close()


class _SpreadAdamW(AdamW):
    spread: Spread
    counted: Tensor
    """For each parameter, whether this is the first device to hold these values of it."""

    def _overall(self, norms: Tensor) -> Tensor:
        total = (norms.square() * self.counted).sum()
        dist.all_reduce(total)
        return total.sqrt()

    def _samples(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        return self.spread.summarised(samples, tensors)


def gathered_bytes(model: nn.Module) -> int:
    """Of whole weights and gradients, which FSDP holds for a while beside its shards."""
    layers = [set(layer.parameters()) for layer in layers_of(model)]
    outer = {p for _, p in model.named_parameters()}.difference(*layers)
    largest = max(sum(p.nbytes * (1 + p.requires_grad) for p in layer) for layer in layers)
    return LAYERS_IN_FLIGHT * largest + sum(p.nbytes * (1 + 2 * p.requires_grad) for p in outer)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
