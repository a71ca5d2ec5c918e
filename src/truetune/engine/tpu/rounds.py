"""A step as rounds of one static shape, in which each slice of the data axis gets one tree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from truetune.data.rows import Row
from truetune.data.sharing import Branch, computed_tokens, walk
from truetune.engine.head import NO_TARGET
from truetune.engine.tree import Indices, Size, Tree, cut

ALIGNMENT = 128
"""The width of a TPU's matrix unit."""
QUANTILES = (0.5, 0.9)
WORTH_COMPILING = 0.8
"""A shape is kept if it is at most this share of the next."""


class Trees(NamedTuple):
    """The arrays of `Tree`, stacked. Each is [trees, nodes]."""

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    sources: np.ndarray
    targets: np.ndarray


def aligned(nodes: int) -> int:
    return -(-nodes // ALIGNMENT) * ALIGNMENT


def choose_shapes(steps: Sequence[Sequence[Row]], width: int, longest: int, most: int) -> list[int]:
    """Up to three node counts, rising to at most `most`. The last holds the `longest` row."""
    needs = [_snug(branches, width, most) for rows in steps if (branches := walk(rows))]
    shapes = [max([aligned(longest), *needs])]
    for nodes in np.quantile(needs or shapes, QUANTILES[::-1], method="higher").tolist():
        if nodes <= WORTH_COMPILING * shapes[0]:
            shapes.insert(0, nodes)
    return shapes


def _snug(branches: Sequence[Branch], width: int, most: int) -> int:
    """The fewest nodes that take no more rounds than `most` would."""
    rounds = _round_count(branches, width, most)
    least = aligned(max(_longest(branches), computed_tokens(branches) // (rounds * width)))
    sizes = range(least, most, ALIGNMENT)
    return next((n for n in sizes if _round_count(branches, width, n) <= rounds), most)


def deal(rows: Sequence[Row], width: int, shapes: list[int]) -> Iterator[tuple[Trees, Indices]]:
    """Each round, with the index of the row behind each of its live targets."""
    if not (branches := walk(rows)):
        return
    longest = _longest(branches)
    fitting = [nodes for nodes in shapes if nodes >= longest] or [aligned(longest)]
    nodes = min(reversed(fitting), key=lambda n: n * _round_count(branches, width, n))
    parts = _cut(branches, nodes)
    for start in range(0, len(parts), width):
        trees = [
            Tree.grow(part).padded(Size(nodes, nodes)) for part in parts[start : start + width]
        ]
        owners = np.concatenate([tree.owners for tree in trees])
        trees += [replace(trees[0], targets=np.full(nodes, NO_TARGET))] * (width - len(trees))
        arrays = (np.array([getattr(t, name) for t in trees], np.int32) for name in Trees._fields)
        yield Trees(*arrays), owners


def _cut(branches: Sequence[Branch], nodes: int) -> list[Sequence[Branch]]:
    return list(cut(branches, Size(nodes, nodes), enough=nodes))


def _round_count(branches: Sequence[Branch], width: int, nodes: int) -> int:
    return -(-len(_cut(branches, nodes)) // width)


def _longest(branches: Sequence[Branch]) -> int:
    return max(len(branch.read) for branch in branches)
