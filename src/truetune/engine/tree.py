"""A micro-batch as a prefix tree: each distinct prefix once, in depth-first order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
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

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> "Size":
        return reduce(cls.with_branch, branches, cls(0, 0, 0, 0))

    def with_branch(self, branch: Branch) -> "Size":
        shared = branch.shared if self.branches else 0
        return Size(
            self.nodes + len(branch.read) - shared,
            self.targets + len(branch.row.target_positions),
            self.reread + shared,
            self.branches + 1,
        )

    def holds(self, other: "Size") -> bool:
        return all(theirs <= ours for theirs, ours in zip(other, self, strict=True))

    def cover(self, other: "Size") -> "Size":
        """The smallest size that holds both."""
        return Size(*map(max, self, other))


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

    def padded(self, size: Size) -> "Tree":
        """Filler nodes are lone copies of the root, so they are finite whenever it is.

        They come first: a model that took a node's index for its position then fails the proof.
        """
        nodes, targets = size.nodes - len(self.tokens), size.targets - len(self.targets)
        return Tree(
            np.pad(self.tokens, (nodes, 0), constant_values=self.tokens[0]),
            np.pad(self.positions, (nodes, 0)),
            np.concatenate([np.arange(nodes) + 1, self.ends + nodes]),
            np.concatenate([self.sources + nodes, np.arange(targets) % size.nodes]),
            np.pad(self.targets, (0, targets), constant_values=NO_TARGET),
            self.owners,
        )


def cut(branches: Sequence[Branch], limit: Size, enough: int) -> Iterator[Sequence[Branch]]:
    """Micro-batches within `limit`. One with `enough` nodes also ends where little is shared."""
    start, size = 0, Size.of([])
    for at, branch in enumerate(branches):
        grown = size.with_branch(branch)
        ripe = grown.nodes > enough and branch.shared * 50 < size.nodes
        if at > start and (ripe or not limit.holds(grown)):
            yield branches[start:at]
            start, grown = at, Size.of([branch])
        size = grown
    if branches:
        yield branches[start:]
