"""The seeded share of the rows that is held out for evaluation."""

import numpy as np
from numpy.typing import NDArray

SHARE, MOST, FEWEST_ROWS = 0.05, 200, 50


def default_share(rows: int) -> float | None:
    """None where every row is needed for training."""
    return float(f"{min(SHARE, MOST / rows):.2g}") if rows >= FEWEST_ROWS else None


def held_out(keys: NDArray[np.int64], share: float, seed: int) -> NDArray[np.bool_]:
    """Rows with equal keys stay together, and some row is always left to train on."""
    _, firsts, groups, sizes = np.unique(keys, True, True, True)
    room = min(max(1, round(share * len(keys))), len(keys) - 1)
    chosen = np.zeros(len(firsts), bool)
    # By place and not by key, so that the same rows are held out whatever the tokenizer.
    for group in np.random.default_rng(seed).permutation(np.argsort(firsts)):
        if sizes[group] <= room:
            chosen[group] = True
            room -= int(sizes[group])
        if not room:
            break
    return chosen[groups]
