"""Tensors that are cut between devices, and how each is made whole, one at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from truetune.engine.layout import Arrays


@dataclass(frozen=True)
class Cut:
    """A tensor of this shape is cut along `dim` between the devices of one axis."""

    axis: DeviceMesh
    dim: int
    shape: torch.Size

    def part(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, *self._span(self.axis.get_local_rank()))

    def joined(self, part: Tensor) -> Tensor:
        """The whole, on each device of the axis.

        Not by DTensor's `full_tensor`, which is a coalesced collective. gloo's two threads note
        each finished collective's name in one string, with no lock. A coalesced one's name is long
        enough to be on the heap, and now and then both threads free it.
        """
        lengths = [self._span(rank)[1] for rank in range(self.axis.size())]
        shape = [*self.shape[: self.dim], lengths[0], *self.shape[self.dim + 1 :]]
        padded = [part.new_zeros(shape) for _ in lengths]
        own = padded[self.axis.get_local_rank()]
        own.narrow(self.dim, 0, part.shape[self.dim]).copy_(part)
        dist.all_gather(padded, own, group=self.axis.get_group())
        parts = [each.narrow(self.dim, 0, n) for each, n in zip(padded, lengths, strict=True)]
        return torch.cat(parts, self.dim)

    def _span(self, rank: int) -> tuple[int, int]:
        """Where a device's part starts, and its length. The last may be short, or empty."""
        total = self.shape[self.dim]
        size = -(-total // self.axis.size())
        start = min(rank * size, total)
        return start, min(size, total - start)

    def distributed(self, part: Tensor) -> DTensor:
        stride = torch.empty(self.shape, device="meta").stride()
        placements = [Shard(self.dim)]
        return DTensor.from_local(part, self.axis, placements, shape=self.shape, stride=stride)


@dataclass(frozen=True)
class Piece:
    """This device's share of a tensor. With no cuts, that is a copy of all of it."""

    local: Tensor
    cuts: list[Cut]
    """In the order in which they were made."""

    @property
    def shape(self) -> torch.Size:
        return self.cuts[0].shape if self.cuts else self.local.shape

    def gathered(self) -> Tensor:
        tensor = self.local.detach()
        for cut in reversed(self.cuts):
            tensor = cut.joined(tensor)
        return tensor

    def scatter(self, whole: Tensor | None) -> None:
        """The first rank gives the values."""
        whole = self.local.new_empty(self.shape) if whole is None else whole.to(self.local.device)
        dist.broadcast(whole, 0)
        for cut in self.cuts:
            whole = cut.part(whole)
        self.local.detach().copy_(whole)


class Spread:
    """How each of a model's parameters is cut. Its gradient and its moments are cut alike."""

    def __init__(self) -> None:
        self.cuts: dict[str, list[Cut]] = defaultdict(list)

    def summarised(self, summarise: Callable[[Any], Arrays], local: Mapping[str, Any]) -> Arrays:
        """What `summarise` would give for the whole tensors."""
        summaries: Arrays = {}
        for name, tensor in local.items():
            summaries |= summarise({name: Piece(tensor, self.cuts[name]).gathered()})
        return summaries

    def pieces(self, local: Mapping[str, Tensor]) -> dict[str, Piece]:
        """Of parameters, or of the optimiser's state, whose names add a word to theirs."""

        def cuts(name: str, tensor: Tensor) -> list[Cut]:
            owner = name if name in self.cuts else name.rpartition(".")[0]
            return self.cuts.get(owner, []) if tensor.dim() else []

        return {name: Piece(tensor, cuts(name, tensor)) for name, tensor in local.items()}


class Whole:
    """What the first rank sees of a tensor while it reads or writes files. It is fetched on use."""

    def __init__(self, name: str, piece: Piece) -> None:
        self._name, self._piece = name, piece
        self.shape, self.dtype = piece.shape, piece.local.dtype
        self.nbytes = self.shape.numel() * self.dtype.itemsize

    def detach(self) -> Tensor:
        if self._piece.cuts:
            _relayed((self._name, "gather"))
        return self._piece.gathered()

    def copy_(self, values: Tensor) -> None:
        _relayed((self._name, "scatter"))
        self._piece.scatter(values)


def on_first_rank(pieces: Mapping[str, Piece], work: Callable[[dict[str, Any]], None]) -> None:
    """`work` gets each tensor as a `Whole`. The others serve it until it ends, in whatever way."""
    if dist.get_rank() == 0:
        try:
            work({name: Whole(name, piece) for name, piece in pieces.items()})
        finally:
            _relayed(None)
        return
    while request := _relayed(None):
        name, action = request
        if action == "gather":
            pieces[name].gathered()
        else:
            pieces[name].scatter(None)


def _relayed(request: tuple[str, str] | None) -> tuple[str, str] | None:
    """The first rank's request, on every rank."""
    requests = [request]
    dist.broadcast_object_list(requests, 0, device=torch.device("cpu"))
    return requests[0]
