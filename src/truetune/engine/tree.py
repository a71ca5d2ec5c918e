"""A micro-batch as a prefix tree: each distinct prefix once, in depth-first order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from truetune.data.sharing import Branch, computed_tokens
from truetune.engine.head import NO_TARGET

Indices = NDArray[np.int64]


UNLIMITED = 2**62


class Size(NamedTuple):
    """Of a tree, or the most that a tree may have."""

    nodes: int
    targets: int = UNLIMITED
    reread: int = UNLIMITED
    """The keys that branches read from the prefix that they share."""
    branches: int = UNLIMITED

    def holds(self, other: "Size") -> bool:
        return all(theirs <= ours for theirs, ours in zip(other, self, strict=True))

    def cover(self, other: "Size") -> "Size":
        """The smallest size that holds both."""
        return Size(*map(max, self, other))


def growth(branches: Sequence[Branch], trunk_apart: bool = False) -> Iterator[Size]:
    """The size of the first branch's tree, then of the first two's, and so on."""
    nodes = targets = reread = 0
    trunk = UNLIMITED if trunk_apart else 0
    for before, branch in enumerate(branches):
        nodes += len(branch.read)
        targets += len(branch.row.target_positions)
        if before:
            nodes, reread = nodes - branch.shared, reread + branch.shared
            trunk = min(trunk, branch.shared)
        yield Size(nodes, targets, reread - before * trunk, before + 1)


@dataclass(frozen=True, eq=False)
class Tree:
    tokens: Indices
    positions: Indices
    ends: Indices
    """Node j's descendants are the nodes after it and before ends[j]."""
    sources: Indices
    """For each target, the node that predicts it."""
    targets: Indices
    owners: Indices
    """For each target, the index of its row in the step."""

    @classmethod
    def grow(cls, branches: Sequence[Branch]) -> Self:
        """From neighbouring branches of a walk."""
        count = computed_tokens(branches)
        tokens, positions, ends = np.empty((3, count), np.int64)
        sources, targets, owners = [], [], []
        path, grown = np.empty(0, np.int64), 0
        for branch in branches:
            shared = min(branch.shared, len(path))
            ends[path[shared:]] = grown
            new = np.arange(grown, grown + len(branch.read) - shared)
            tokens[new], positions[new] = branch.read[shared:], new - grown + shared
            path, grown = np.concatenate([path[:shared], new]), grown + len(new)
            at = branch.row.target_positions
            sources.append(path[at - 1])
            targets.append(branch.row.ids[at].astype(np.int64))
            owners.append(np.full(len(at), branch.index))
        ends[path] = count
        return cls(tokens, positions, ends, *map(np.concatenate, (sources, targets, owners)))

    @property
    def trunk(self) -> int:
        """How many nodes come before the first fork; none, if there is no fork."""
        return int(np.argmin(self.ends == len(self.ends)))

    def padded(self, size: Size, places: Indices | None = None) -> "Tree":
        """Filler nodes are lone copies of the root, so they are finite whenever it is.

        They come first, unless the tree's own nodes are given `places`. A model that took a node's
        index for its position then fails the proof.
        """
        places = np.arange(size.nodes - len(self.tokens), size.nodes) if places is None else places
        tokens, positions = np.full(size.nodes, self.tokens[0]), np.zeros(size.nodes, np.int64)
        ends, spare = np.arange(size.nodes) + 1, size.targets - len(self.targets)
        tokens[places], positions[places] = self.tokens, self.positions
        ends[places] = places[self.ends - 1] + 1
        sources = np.concatenate([places[self.sources], np.arange(spare) % size.nodes])
        targets = np.pad(self.targets, (0, spare), constant_values=NO_TARGET)
        return Tree(tokens, positions, ends, sources, targets, self.owners)


def cut(
    branches: Sequence[Branch],
    limit: Size,
    enough: int,
    growth: Callable[[Sequence[Branch]], Iterator[Size]] = growth,
) -> Iterator[tuple[Sequence[Branch], Size]]:
    """Micro-batches within `limit`. One with `enough` nodes also ends where little is shared."""
    while branches:
        sizes = growth(branches)
        size = next(sizes)
        for grown in sizes:
            ripe = grown.nodes > enough and branches[size.branches].shared * 50 < size.nodes
            if ripe or not limit.holds(grown):
                break
            size = grown
        yield branches[: size.branches], size
        branches = branches[size.branches :]
