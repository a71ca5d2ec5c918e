"""The memory plan: the micro-batch's size first, and activation checkpointing only then."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from truetune.findings import Finding, Stopped

GIB = 2**30
SMALLEST_HEAD_CHUNK = 64


@dataclass(frozen=True)
class Costs:
    """Bytes that a path needs."""

    fixed: int
    """Weights, gradients, the optimiser's state, and casts of weights."""
    layers: int
    layer: float
    """Kept by one layer for the backward pass, for each token."""
    layer_input: float
    """Kept by a checkpointed layer, for each token."""
    token: float
    """For each token, outside the layers."""
    head: float
    """For each target in a chunk of the head."""

    def peak(self, tokens: int, checkpointed: int, head_chunk: int) -> int:
        kept = (self.layers - checkpointed) * self.layer + checkpointed * self.layer_input
        # The head is done before the backward pass, which works on one layer at a time.
        passing = max(head_chunk * self.head, tokens * self.layer * (2 if checkpointed else 1))
        return int(self.fixed + tokens * (kept + self.token) + passing)


@dataclass(frozen=True)
class Plan:
    tokens: int
    """The most that a micro-batch computes."""
    checkpointed: int = 0
    """How many layers are run again in the backward pass rather than kept."""
    head_chunk: int = 256
    peak: int = 0


def plan(costs: Costs, budget: int, longest: int, wanted: int, head_chunk: int) -> Plan:
    """A micro-batch holds at least the `longest` row, and as many as `wanted` tokens."""
    while head_chunk > SMALLEST_HEAD_CHUNK and head_chunk * costs.head > (budget - costs.fixed) / 6:
        head_chunk //= 2
    for checkpointed in range(costs.layers + 1):
        if costs.peak(longest, checkpointed, head_chunk) <= budget:
            low, high = longest, max(longest, wanted)
            while low < high:
                middle = (low + high + 1) // 2
                fits = costs.peak(middle, checkpointed, head_chunk) <= budget
                low, high = (middle, high) if fits else (low, middle - 1)
            return Plan(low, checkpointed, head_chunk, costs.peak(low, checkpointed, head_chunk))
    raise does_not_fit(costs.peak(longest, costs.layers, head_chunk), budget, longest)


def does_not_fit(needed: int | None, budget: int, longest: int) -> Stopped:
    """`needed` is None where the device ran out of memory, and so gave no figure."""
    figure = f" It needs at least {needed / GIB:.3g} GiB." if needed else ""
    return Stopped(
        Finding(
            code="out-of-memory",
            severity="error",
            message=f"This job does not fit in {budget / GIB:.3g} GiB.{figure}",
            evidence={"needed_bytes": needed, "available_bytes": budget, "longest_row": longest},
            fix="Raise --max-memory or free the device; or need less, with --method lora, "
            "--quantize 4bit or, for --method full, --optimizer adamw-8bit (both need "
            "bitsandbytes), a smaller model, or a lower --max-length with --overlong drop.",
        )
    )


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Views of one storage count once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def empty(tensors: Iterable[Tensor]) -> None:
    """Frees their memory, whoever still refers to them: a notebook keeps its last traceback."""
    for tensor in tensors:
        for each in (tensor, tensor._base):
            # A sharded one cannot change its size.
            if each is not None and type(each.data) is Tensor:
                each.data = each.data.new_empty(0)


def kept_for_backward(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """What autograd would hold after `forward`, other than `weights`. None of it is held here."""
    alive: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
    sizes: list[int] = []

    def note(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in alive:
            alive[storage] = len(sizes)
            sizes.append(storage.nbytes())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        forward()
    known = {weight.untyped_storage().data_ptr() for weight in weights}
    for storage, index in alive.items():  # FSDP has emptied the weights that it gathered
        sizes[index] = 0 if storage.data_ptr() in known else storage.nbytes()
    return sum(sizes)
