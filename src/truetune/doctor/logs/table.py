"""A log's numbers by column, and the role that each column's name gives it."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, TypeVar

import numpy as np

Entry = Mapping[str, Any]
Key = TypeVar("Key", bound=Hashable)

_TRAIN = r"(?:(?:train|training|trn|lm|avg|average|mean|total|running|batch|epoch|step)_){0,2}"
_EVAL = r"(?:eval|evaluation|val|valid|validation|dev|test)_"
_NO_CURVE = r"(?:eval|evaluation|val|valid|validation|dev|test|best|min|max|scale|scaler|weight)"
ROLES = {
    "loss": _TRAIN + r"loss(?:_train|_step|_epoch)?",
    "eval_loss": rf"(?:avg_|average_|epoch_)?{_EVAL}(?:[a-z0-9]+_)?loss(?:_epoch)?"
    rf"|loss_{_EVAL[:-1]}",
    "lr": _TRAIN + r"(?:lr|learning_rate)(?:_adamw?|_sgd)?",
    "grad_norm": _TRAIN + r"(?:grad_norm|gradient_norm|gnorm)",
    "loss_scale": _TRAIN + r"loss_scale",
    "reward": _TRAIN + r"(?:rewards?|objective_rlhf_reward|ppo_mean_scores)",
    "step": r"(?:train_|trainer_)?(?:global_|current_)?(?:steps?|iter|iteration)|batch",
    "bar": r"bar",
    "epoch": r"(?:train_)?epoch",
    "skipped": r"skipped",
    "planned": r"max_steps|total_steps",
    "other_loss": rf"(?!(?:\w*_)?{_NO_CURVE}(?:_|$))(?:\w+_)?loss(?:_step|_epoch)?",
}
"""What columns are called, in lower case, with one underscore for any punctuation. An
"other_loss", such as `mlm_loss`, is the loss of a log that has no plainer one."""
_ROLE = re.compile("|".join(f"(?P<{role}>{names})" for role, names in ROLES.items()))
LOSSES = {"loss", "eval_loss", "other_loss"}
LONGEST_NAME, MOST_COLUMNS = 80, 64


@dataclass(frozen=True, eq=False)
class Series:
    at: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.at)

    def __getitem__(self, which: slice | np.ndarray) -> "Series":
        return Series(self.at[which], self.values[which])

    def place(self, index: int) -> float:
        """Where a point is, as a whole number if it is one."""
        place = float(self.at[index])
        return int(place) if place.is_integer() else place

    def since(self, place: float) -> "Series":
        return self[self.at >= place]

    def finite(self) -> "Series":
        return self[np.isfinite(self.values)]

    def on(self, places: np.ndarray) -> np.ndarray:
        """The value at each place, or NaN."""
        if not self:
            return np.full(len(places), np.nan)
        nearest = np.searchsorted(self.at, places, "right") - 1
        return np.where(self.at[nearest] == places, self.values[nearest], np.nan)


NOTHING = Series(np.empty(0), np.empty(0))
Table = dict[str, Series]
"""By column. `at` is the row, in rising order."""


@cache
def role_of(column: str) -> str | None:
    if len(column) > LONGEST_NAME:
        return None
    name = re.sub(r"[\W_]+", "_", column.lower()).strip("_")
    return match.lastgroup if (match := _ROLE.fullmatch(name)) else None


def of_entries(entries: Sequence[Entry]) -> Table:
    names = [name for name, _ in Counter(chain.from_iterable(entries)).most_common()]
    wanted = list(filter(role_of, names))[:MOST_COLUMNS]
    return {name: column([entry.get(name) for entry in entries]) for name in wanted}


def column(cells: Sequence[Any]) -> Series:
    """The cells that hold a number."""
    with suppress(TypeError, ValueError, OverflowError):
        return Series(np.arange(len(cells)), np.fromiter(map(float, cells), float))
    rows, values = [], []
    for row, cell in enumerate(cells):
        if cell is not None and cell != "":
            try:
                values.append(float(cell))
            except (TypeError, ValueError, OverflowError):
                continue
            rows.append(row)
    return Series(np.array(rows, int), np.array(values))


def joined(parts: Iterable[Series]) -> Series:
    """In the order of their rows."""
    parts = [NOTHING, *parts]
    at = np.concatenate([part.at for part in parts]).astype(int)
    return Series(at, np.concatenate([part.values for part in parts]))[at.argsort(kind="stable")]


def rows_by(keys: Iterable[Key]) -> dict[Key, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows
