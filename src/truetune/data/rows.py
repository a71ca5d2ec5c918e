"""Token rows: what the data package hands to the engine."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One token sequence. A target is predicted from the tokens before it."""

    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    number: int = 0
    """The data's row that it came from, from 1."""
    labelled: bool = False
    """The last id is no token, but the index of the text's class."""

    @property
    def tokens(self) -> int:
        return len(self.ids) - self.labelled

    @property
    def target_positions(self) -> NDArray[np.intp]:
        """Position 0 has no context, so it is never a target."""
        return np.flatnonzero(self.is_target[1:]) + 1
