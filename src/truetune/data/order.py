"""Which rows each step takes: a uniform seeded shuffle each epoch."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def step_indices(rows: int, batch_size: int, seed: int, steps: int) -> Iterator[NDArray[np.int64]]:
    """The last step of an epoch is short rather than left out or filled with repeats."""
    orders = (np.random.default_rng([seed, epoch]).permutation(rows) for epoch in count())
    starts = range(0, rows, batch_size)
    return islice((order[at : at + batch_size] for order in orders for at in starts), steps)
