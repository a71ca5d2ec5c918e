"""A log's entries, whatever their columns are called, as a few series on one axis."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

Entry = Mapping[str, Any]

_TRAIN = r"(?:(?:train|training|trn|lm|avg|average|mean|total|running|batch|epoch|step)_){0,2}"
_EVAL = r"(?:eval|evaluation|val|valid|validation|dev|test)_"
ROLES = {
    "loss": _TRAIN + r"loss(?:_train|_step|_epoch)?",
    "eval_loss": rf"(?:avg_|average_)?{_EVAL}(?:[a-z0-9]+_)?loss(?:_epoch)?|loss_{_EVAL[:-1]}",
    "lr": _TRAIN + r"(?:lr|learning_rate)(?:_adamw?|_sgd)?",
    "grad_norm": _TRAIN + r"(?:grad_norm|gradient_norm|gnorm)",
    "loss_scale": _TRAIN + r"loss_scale",
    "reward": _TRAIN + r"(?:rewards?|objective_rlhf_reward|ppo_mean_scores)",
    "step": r"(?:train_|trainer_)?(?:global_|current_)?(?:steps?|iter|iteration)|batch",
    "bar": r"bar",
    "epoch": r"(?:train_)?epoch",
    "skipped": r"skipped",
    "planned": r"max_steps|total_steps",
}
"""What columns are called, in lower case, with one underscore for any punctuation."""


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


NOTHING = Series(np.empty(0), np.empty(0))


@dataclass(frozen=True, kw_only=True)
class History:
    unit: str = "step"
    """What the axis counts: "step", "epoch", or "entry" where the log has neither."""
    loss: Series = NOTHING
    eval_loss: Series = NOTHING
    lr: Series = NOTHING
    grad_norm: Series = NOTHING
    loss_scale: Series = NOTHING
    reward: Series = NOTHING
    """Present in reinforcement learning, whose loss is near zero by design."""
    planned: float | None = None
    """The number of steps that the run was to take."""
    replaced: int = 0
    """Losses left out because the run went back and took their steps again."""


def gather(entries: Iterable[Entry]) -> History:
    rows = _by_role(entries)
    planned = max((row["planned"] for row in rows if "planned" in row), default=None)
    rows = [row for row in rows if row.keys() - {"planned", "step", "bar", "epoch"}]
    for row in rows:  # `watch` writes NaN where a framework keeps its gradients to itself
        if row.get("skipped") == 0 and np.isnan(row.get("grad_norm", 0)):
            del row["grad_norm"]
    unit, placed = _placed(rows)

    def series(role: str) -> Series:
        points: dict[float, float] = {}
        for place, row in placed:  # of several processes' values, one that is not finite stays
            if role in row and np.isfinite(points.get(place, 0)):
                points[place] = row[role]
        return Series(np.array(list(points), float), np.array(list(points.values()), float))

    names = ("loss", "eval_loss", "lr", "grad_norm", "loss_scale", "reward")
    replaced = sum("loss" in row for row in rows) - sum("loss" in row for _, row in placed)
    return History(
        unit=unit, planned=planned, replaced=replaced, **{name: series(name) for name in names}
    )


@cache
def role_of(column: str) -> str | None:
    name = re.sub(r"[\W_]+", "_", column.lower()).strip("_")
    return next((role for role, names in ROLES.items() if re.fullmatch(names, name)), None)


def _by_role(entries: Iterable[Entry]) -> list[dict[str, float]]:
    """Of several columns for one role the fullest serves, so a closing mean is not a step's."""
    rows = [
        {
            column: number
            for column, value in entry.items()
            if role_of(column) and (number := _number(value)) is not None
        }
        for entry in entries
    ]
    counts = Counter(column for row in rows for column in row)
    best = {role_of(c): c for c in sorted(counts, key=lambda c: (counts[c], -len(c)))}
    return [
        {role: row[column] for role, column in best.items() if role and column in row}
        for row in rows
    ]


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


Placed = list[tuple[float, dict[str, float]]]


def _placed(rows: list[dict[str, float]]) -> tuple[str, Placed]:
    """The first counter that tells most of the losses apart is the axis."""
    role = "loss" if any("loss" in row for row in rows) else "eval_loss"
    losses = [row for row in rows if role in row]
    for counter, unit in (("step", "step"), ("bar", "step"), ("epoch", "epoch")):
        marks = [row[counter] for row in losses if np.isfinite(row.get(counter, np.nan))]
        moves = sum(before != after for before, after in pairwise(marks))
        share = 0.1 if counter == "step" else 0.3 if counter == "bar" else 0.9
        if marks and len(marks) >= len(losses) - 1 and moves >= share * (len(losses) - 1):
            return unit, _along(rows, counter, role)
    ordinals = np.cumsum([role in row for row in rows]).tolist()
    return "entry", list(zip(ordinals, rows, strict=True))


def _along(rows: list[dict[str, float]], counter: str, role: str) -> Placed:
    """A counter goes back where it counts within an epoch, or where the run was taken up again."""
    placed: Placed = []
    losses: list[dict[str, float]] = []
    offset = place = 0.0
    for row in rows:
        if np.isfinite(mark := row.get(counter, np.nan)):
            if role in row and offset + mark < place and losses:
                if _carries_on(losses, row, counter, role):
                    offset = place + (mark == 0)
                else:
                    placed = [(at, kept) for at, kept in placed if at < offset + mark]
                    losses = [kept for _, kept in placed if role in kept]
                place = offset + mark
            place = max(place, offset + mark)
        placed.append((place, row))
        if role in row:
            losses.append(row)
    return placed


def _carries_on(
    losses: list[dict[str, float]], row: dict[str, float], counter: str, role: str
) -> bool:
    first, last = losses[0], losses[-1]
    if "epoch" in row and "epoch" in last:
        return row["epoch"] > last["epoch"]
    from_the_top = row[counter] <= first.get(counter, 0)
    return from_the_top and not abs(row[role] - first[role]) < abs(row[role] - last[role]) / 4
