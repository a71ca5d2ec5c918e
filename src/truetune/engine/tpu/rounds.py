"""A step as rounds of a few static shapes. Each slice of the data axis gets part of each round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from truetune.data.rows import Row
from truetune.data.sharing import Branch, computed_tokens, walk
from truetune.engine.head import NO_TARGET
from truetune.engine.tree import Indices, Size, Tree, cut

ALIGNMENT = 128
"""The width of a TPU's matrix unit."""
QUANTILES = (0.9, 0.5)
WORTH_COMPILING = 0.8
"""A shape is kept if it is at most this share of the next."""

Steps = Sequence[Sequence[Row]]


class Trees(NamedTuple):
    """The arrays of `Tree`, stacked. Each is [trees, nodes]."""

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    sources: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class Dealer:
    width: int
    """The trees in a round."""
    shapes: list[int]
    """The nodes that a tree may be padded to, rising."""
    shares: bool = True
    """Otherwise each tree is one row, padded at its end, as the unmodified model takes it."""

    @classmethod
    def sharing(cls, steps: Steps, slices: int, longest: int, most: int) -> Self:
        """One tree for each slice, of at most `most` nodes."""
        dealer = cls(slices, [most])
        return dealer._fitted([dealer._snug(walk(rows)) for rows in steps], longest)

    @classmethod
    def apart(cls, steps: Steps, slices: int, longest: int, most: int, context: int) -> Self:
        """As many rows for each slice as `most` tokens hold, padded to no more than `context`."""
        longest = min(longest, context)
        each = min(most // longest, -(-max(map(len, steps)) // slices))
        needs = [min(longest, aligned(_longest(walk(rows)))) for rows in steps]
        return cls(slices * each, [], shares=False)._fitted(needs, longest)

    def _fitted(self, needs: list[int], longest: int) -> Self:
        shapes = [max(longest, *needs)]
        for nodes in np.quantile(needs, QUANTILES, method="higher").tolist():
            if nodes <= WORTH_COMPILING * shapes[0]:
                shapes.insert(0, nodes)
        return replace(self, shapes=shapes)

    def _snug(self, branches: Sequence[Branch]) -> int:
        """The fewest nodes that take no more rounds than the largest shape would."""
        rounds = self._rounds(branches, most := self.shapes[-1])
        least = max(_longest(branches), computed_tokens(branches) // (rounds * self.width))
        sizes = range(aligned(least), most, ALIGNMENT)
        return next((nodes for nodes in sizes if self._rounds(branches, nodes) <= rounds), most)

    def deal(self, rows: Sequence[Row]) -> Iterator[tuple[Trees, Indices]]:
        """Each round, with the index of the row behind each of its targets."""
        if not (branches := walk(rows)):
            return
        nodes = min(self._fitting(branches)[::-1], key=lambda n: n * self._rounds(branches, n))
        parts = self._cut(branches, nodes)
        for start in range(0, len(parts), self.width):
            trees = [self._padded(Tree.grow(part), nodes) for part in parts[start:][: self.width]]
            owners = np.concatenate([tree.owners for tree in trees])
            idle = replace(trees[0], targets=np.full(nodes, NO_TARGET))
            trees += [idle] * (self.width - len(trees))
            stacks = ([getattr(tree, name) for tree in trees] for name in Trees._fields)
            yield Trees(*(np.array(stack, np.int32) for stack in stacks)), owners

    def dealt_every_way(self, rows: Sequence[Row]) -> tuple[list[Trees], int]:
        """The rows in each shape that holds them, from each end of the mesh; and how many times."""
        shapes = self._fitting(walk(rows))
        rounds = [trees for n in shapes for trees, _ in replace(self, shapes=[n]).deal(rows)]
        return [*rounds, *(Trees(*(x[::-1] for x in trees)) for trees in rounds)], 2 * len(shapes)

    def _fitting(self, branches: Sequence[Branch]) -> list[int]:
        longest = _longest(branches)
        return [nodes for nodes in self.shapes if nodes >= longest] or [aligned(longest)]

    def _cut(self, branches: Sequence[Branch], nodes: int) -> list[Sequence[Branch]]:
        if self.shares:
            return [part for part, _ in cut(branches, Size(nodes, nodes), enough=nodes)]
        return [[branch] for branch in branches]

    def _rounds(self, branches: Sequence[Branch], nodes: int) -> int:
        return -(-len(self._cut(branches, nodes)) // self.width)

    def _padded(self, tree: Tree, nodes: int) -> Tree:
        if self.shares:
            return tree.padded(Size(nodes, nodes))
        arrays = tree.tokens, tree.positions, tree.ends, tree.sources
        tokens, positions, ends, sources = (np.pad(x, (0, nodes - len(x))) for x in arrays)
        targets = np.pad(tree.targets, (0, nodes - len(tree.targets)), constant_values=NO_TARGET)
        return Tree(tokens, positions, ends, sources, targets, tree.owners)


def aligned(nodes: int) -> int:
    return -(-nodes // ALIGNMENT) * ALIGNMENT


def _longest(branches: Sequence[Branch]) -> int:
    return max(len(branch.read) for branch in branches)
