"""A prefix tree as runs of queries, each with the keys that any of them sees."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A GPU wants few launches, and a CPU little masked-out work.
QUERIES_ON_A_CPU, QUERIES_ELSEWHERE = 256, 1024
SCORES_ON_A_CPU, FEWEST_QUERIES = 2**19, 64
KEYS_IN_A_TILE = 2048
GRANULE = 32
"""oneDNN builds a kernel for each shape, so sizes are multiples of this where they can be."""


@dataclass(frozen=True)
class Tile:
    """A block's queries with some of its keys, few enough for their scores to stay in cache.

    The heads that share a key head count as more queries, side by side for each node.
    """

    queries: slice
    keys: Tensor
    seen: Tensor
    """[the last keys, queries], as ones and zeros."""

    @property
    def masked(self) -> slice:
        return slice(len(self.keys) - len(self.seen), None)


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor
    """First those that every query sees."""
    hidden: Tensor
    """[queries, the last keys]. Masks of all keys would grow with the square of a row's length."""

    def seen(self) -> Tensor:
        return F.pad(~self.hidden, (len(self.keys) - self.hidden.shape[1], 0), value=True)

    def tiles(self, group: int, dtype: torch.dtype) -> Iterator[Tile]:
        queries = slice(group * self.queries.start, group * self.queries.stop)
        seen = (~self.hidden).repeat_interleave(group, 0).T.contiguous().to(dtype)
        unmasked = len(self.keys) - len(seen)
        for start in range(0, len(self.keys), KEYS_IN_A_TILE):
            stop = start + KEYS_IN_A_TILE
            own = slice(max(0, start - unmasked), max(0, stop - unmasked))
            yield Tile(queries, self.keys[start:stop], seen[own])


@dataclass(frozen=True)
class Chain:
    """A branch that is nearly all its own, and so needs no mask but the causal one."""

    queries: slice
    keys: Tensor
    """From the root to the branch's end."""


@dataclass(frozen=True)
class Blocks:
    ends: Tensor
    positions: Tensor
    may_use_onednn: bool = True
    _made: dict[tuple[Any, ...], list[Any]] = field(default_factory=dict)

    def within(self, window: int, chains: bool) -> list[Any]:
        """A `Block` or, if asked, a `Chain` for each run, last first. A window of 0 is none."""
        if (window, chains) not in self._made:
            most = QUERIES_ELSEWHERE
            if self.ends.is_cpu:
                deepest = int(self.positions.max()) + 1
                most = min(QUERIES_ON_A_CPU, max(FEWEST_QUERIES, SCORES_ON_A_CPU // deepest))
            self._made[window, chains] = list(self._parts_from_the_end(window, most, chains))
        return self._made[window, chains]

    def tiles(self, window: int, group: int, dtype: torch.dtype) -> list[Tile]:
        if (kind := (window, group, dtype)) not in self._made:
            blocks = self._parts_from_the_end(window, QUERIES_ON_A_CPU, chains=False)
            self._made[kind] = [tile for block in blocks for tile in block.tiles(group, dtype)]
        return self._made[kind]

    def _parts_from_the_end(self, window: int, most: int, chains: bool) -> Iterator[Any]:
        """Later queries see more, so the memory that they free serves the rest."""
        # A run ends with a long branch, whose keys the next branch would have to mask out.
        cuts = (self.positions.diff() < -most // 3).nonzero()[:, 0] + 1
        for end, start in pairwise(reversed([0, *cuts.tolist(), len(self.ends)])):
            if chains and (chain := self._chain(start, end, window)):
                yield chain
                continue
            count = -(-(end - start) // most)
            each = -(-(end - start) // (count * GRANULE)) * GRANULE
            edges = (end, *reversed(range(start, end, each)))
            yield from (self._block(slice(first, last), window) for last, first in pairwise(edges))

    def _chain(self, start: int, end: int, window: int) -> Chain | None:
        keys = (self.ends[:end] >= end).nonzero()[:, 0]
        shared = len(keys) - (end - start)
        unbranched = bool((self.ends[start:end] >= end).all())
        fits = 4 * shared <= end - start and len(keys) <= (window or len(keys))
        return Chain(slice(start, end), keys) if unbranched and fits else None

    def _block(self, run: slice, window: int) -> Block:
        # An earlier node that any of a run sees is an ancestor of the run's first node.
        keys = (self.ends[: run.stop] > run.start).nonzero()[:, 0]
        queries = keys[keys >= run.start, None]
        seen = (keys <= queries) & (queries < self.ends[keys])
        if window:
            seen &= self.positions[queries] - self.positions[keys] < window
        by_all = seen.all(0)
        by_some = seen.any(0) & ~by_all
        keys = torch.cat([keys[by_all], keys[by_some]])
        spare = -len(keys) % GRANULE
        hidden = F.pad(~seen[:, by_some], (0, spare), value=True)
        return Block(run, torch.cat([keys, keys[-1:].expand(spare)]), hidden)
