"""A whole micro-batch as one CUDA graph, in a few padded shapes."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from truetune.engine.tree import Size

MAX_SHAPES = 8
ALIGNMENT = Size(nodes=16, targets=16, reread=256, branches=1)
Work = Callable[[Tensor, Size, Tensor], Tensor]
"""From a packed tree, its size and the loss's weight, to each target's loss."""


def aligned(size: Size) -> Size:
    return Size(*(count + -count % to for count, to in zip(size, ALIGNMENT, strict=True)))


def choose_shapes(sizes: Sequence[Size], least: Size) -> list[Size]:
    """The shapes that pad `sizes` least, smallest first. The last also holds `least`."""
    ordered = sorted(aligned(size) for size in sizes)
    nodes, counts = np.unique([size.nodes for size in ordered], return_counts=True)
    below = np.append(0, counts.cumsum())
    # cost[i, j]: the nodes computed when the node counts from i to j all take the shape of j.
    cost = (below[None, 1:] - below[:-1, None]) * nodes.astype(float)
    cost[np.tril_indices(len(nodes), -1)] = np.inf
    best, starts = np.append(0, np.full(len(nodes), np.inf)), []
    for _ in range(min(MAX_SHAPES - 1, len(nodes))):
        totals = best[:-1, None] + cost
        starts.append(totals.argmin(0))
        best = np.append(0, totals.min(0))
    covers = list(accumulate(ordered, Size.cover))
    shapes, end = [], len(nodes)
    while end:
        shapes.append(covers[below[end] - 1])
        end = starts.pop()[end - 1]
    return sorted({*shapes, aligned(shapes[0].cover(least))})


def waits_for_host(work: Callable[[], object]) -> bool:
    """Work that reads from the device, as routing to experts may, cannot be captured."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def record(work: Callable[[], Tensor], pool: tuple[int, int] | None) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    # A failed capture would leave its own stream current.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool=pool):  # type: ignore[arg-type]
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result.clone()

    return replay


class Graphs:
    """Gradients add into the parameters' own, and the loss's weight is an input."""

    def __init__(self, work: Work, examples: dict[Size, Tensor]) -> None:
        """`examples` has a packed tree on the device for each shape. They become the inputs."""
        device = next(iter(examples.values())).device
        self._inputs, self._weight = examples, torch.zeros((), device=device)
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # The smaller shapes reuse the memory of the largest only if it comes first.
        self._replays = {
            shape: record(partial(work, examples[shape], shape, self._weight), pool)
            for shape in sorted(examples, reverse=True)
        }

    def replay(self, packed: Tensor, shape: Size, weight: Tensor) -> Tensor:
        self._inputs[shape].copy_(packed, non_blocking=True)
        self._weight.copy_(weight)
        return self._replays[shape]()
