"""What a bare array of tokens gives away, in frameworks whose models do not describe themselves."""

import numpy as np

from truetune.doctor.evidence import IGNORED


def filler_of(ids: np.ndarray) -> int | None:
    """The token that fills the end of rows, or their start, and stands within none."""
    for rows in (ids, ids[:, ::-1]):
        # Keras' text tools pad with 0, so that token needs less evidence.
        zeros = (rows[:, -2:] == 0).all(1).any()
        ends = rows[(rows[:, -3:] == rows[:, -1:]).all(1), -1]
        if zeros or (len(ends) > 1 and (ends == ends[0]).all()):
            filled = rows == (token := 0 if zeros else int(ends[0]))
            if not (filled[:, :-1] & ~filled[:, 1:]).any():
                return token
    return None


def is_copying(ids: np.ndarray, labels: np.ndarray) -> bool:
    """However few the targets are, no masked model is asked for the very tokens that it reads."""
    if labels.shape != ids.shape:
        return False
    telling = (labels != IGNORED) & (ids != np.roll(ids, 1, 1))  # unlike padding
    return bool(telling.any() and (labels == ids)[telling].mean() > 0.95)
