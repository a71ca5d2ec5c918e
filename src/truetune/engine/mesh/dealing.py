"""Deals a step's rows to devices, so that the busiest computes as few tokens as may be."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from truetune.data.rows import Row
from truetune.data.sharing import Branch, walk

Deal = tuple[int, list[list[int]]]
"""The busiest hand's computed tokens, and each hand's rows."""


def deal(rows: Sequence[Row], hands: int) -> list[list[int]]:
    """Each hand's rows, by index. A hand may be empty, and rows without targets are in none."""
    branches = walk(rows)
    return min(_in_runs(branches, hands), _longest_first(branches, hands), key=lambda d: d[0])[1]


def _in_runs(branches: list[Branch], hands: int) -> Deal:
    """Cuts the walk of the prefix tree, which parts the fewest prefixes."""

    def runs(limit: int) -> list[list[int]]:
        cut: list[list[int]] = []
        load = limit + 1
        for branch in branches:
            if (load := load + len(branch.read) - branch.shared) > limit:
                cut.append([])
                load = len(branch.read)
            cut[-1].append(branch.index)
        return cut

    lengths = [len(branch.read) for branch in branches]
    limits = range(max(lengths, default=0), sum(lengths) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= hands)]
    cut = runs(limit)
    return limit, cut + [[] for _ in range(hands - len(cut))]


def _longest_first(branches: list[Branch], hands: int) -> Deal:
    """Gives each row to the hand that it leaves lightest, which suits rows that share little."""
    shared = np.array([branch.shared for branch in branches], np.int64)
    loads, held = np.zeros(hands, np.int64), np.zeros((hands, len(branches)), np.int64)
    dealt: list[list[int]] = [[] for _ in range(hands)]
    for at in sorted(range(len(branches)), key=lambda at: -len(branches[at].read)):
        after = loads + len(branches[at].read) - held[:, at]
        hand = int(after.argmin())
        loads[hand] = after[hand]
        dealt[hand].append(branches[at].index)
        # Two rows share the least of what the neighbours between them share.
        earlier = np.minimum.accumulate(shared[at:0:-1])[::-1]
        later = np.minimum.accumulate(shared[at + 1 :])
        held[hand] = np.maximum(held[hand], np.concatenate([earlier, [0], later]))
    return int(loads.max()), dealt
