"""Which tokens of a step's rows are the same work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from truetune.data.rows import Row


@dataclass(frozen=True, slots=True, eq=False)
class Branch:
    """A row's place in the depth-first walk of its step's prefix tree."""

    index: int
    """Of the row in its step."""
    row: Row
    read: NDArray[np.int32]
    """The tokens that some target depends on: all before the last target."""
    shared: int
    """How many of them the branch before has too."""


def walk(rows: Sequence[Row]) -> list[Branch]:
    """Rows that have targets, trimmed and then sorted, so that neighbours share the most."""
    targets = (row.target_positions for row in rows)
    reads = {i: rows[i].ids[: at[-1]] for i, at in enumerate(targets) if len(at)}
    branches = []
    before = np.empty(0, np.int32)
    for index in sorted(reads, key=lambda i: reads[i].astype(">u4").tobytes()):
        branches.append(
            Branch(index, rows[index], reads[index], common_prefix(before, reads[index]))
        )
        before = reads[index]
    return branches


def common_prefix(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def computed_tokens(branches: Sequence[Branch]) -> int:
    """Of neighbouring branches run together. The first has nothing before it to share with."""
    return sum(len(branch.read) - branch.shared for branch in branches) + branches[0].shared


def share_saved(steps: Iterable[Sequence[Row]]) -> float:
    """The share of the steps' tokens that the fast path never computes."""
    tokens = computed = 0
    for rows in steps:
        tokens += sum(row.tokens for row in rows)
        computed += computed_tokens(branches) if (branches := walk(rows)) else 0
    return 1 - computed / tokens if tokens else 0.0
