"""A loss curve in Braille dots, for a terminal."""

import math
from collections.abc import Mapping

import numpy as np
from rich.text import Text

from truetune.display.charts import Axis, axis_for

ROWS = 12
WIDEST = 100
DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
"""The bit of each dot in a Braille cell, by row and column."""
BLANK = 0x2800
LARGEST = 1e300
"""A loss beyond this, or NaN, is marked and not drawn: the axis would overflow."""


def plot(
    losses: Mapping[float, float],
    eval_losses: Mapping[float, float],
    unit: str,
    width: int,
    *,
    ascii_only: bool = False,
) -> list[Text]:
    """A column spans the lowest and highest loss of its steps, so that no spike is lost."""
    trained, evaluated = _points(losses), _points(eval_losses)
    places, values = np.hstack([trained, evaluated])
    first, last = float(places.min()), float(places.max())
    x = Axis(first, last if last > first else first + 1)
    finite = values[~np.isnan(values)]
    y = axis_for([float(finite.min()), float(finite.max())] if finite.size else [], True)
    labels = {int(_cell(100 - up, ROWS)): label for up, label in y.ticks()} if finite.size else {}
    margin = max(map(len, labels.values()), default=0)
    columns = max(min(width, WIDEST) - margin - 2, 20)

    cells = [[(" ", "")] * columns for _ in range(ROWS)]
    for (row, column), bits in np.ndenumerate(_line(trained, x, y, columns)):
        if bits:
            cells[row][column] = ("*" if ascii_only else chr(BLANK + bits), "")
    legend = {"- training loss": ""} if losses else {}
    drawn, flawed = evaluated[:, ~np.isnan(evaluated[1])], places[np.isnan(values)]
    for mark, name, style, across, down in (
        ("o", "evaluation loss", "yellow", drawn[0], 1 - _share(y, drawn[1])),
        ("x", "not finite", "red", flawed, np.zeros_like(flawed)),
    ):
        marked = np.zeros((ROWS, columns), bool)
        marked[_cell(100 * down, ROWS), _cell(100 * _share(x, across), columns)] = True
        for row, column in np.argwhere(marked):
            cells[row][column] = (mark, style)
            legend[f"{mark} {name}"] = style

    side, corner, floor = "|+-" if ascii_only else "│└─"
    lines = [
        Text.assemble((f"{labels.get(row, ''):>{margin}} {side}", "dim"), *marks)
        for row, marks in enumerate(cells)
    ]
    for line in lines:
        line.rstrip()
    indent, start, end = " " * (margin + 1), f"{unit} {first:,.10g}", f"{last:,.10g}"
    return [
        *lines,
        Text(indent + corner + floor * columns, "dim"),
        Text(f"{indent} {start}{end:>{max(columns - len(start), len(end) + 1)}}", "dim"),
        Text(indent + " ") + Text("   ").join(Text(*entry) for entry in legend.items()),
    ]


def _points(losses: Mapping[float, float]) -> np.ndarray:
    """Their places and their values, with NaN for each that cannot be drawn."""
    places, values = (np.fromiter(each, float, len(losses)) for each in (losses, losses.values()))
    return np.stack([places, np.where(np.abs(values) < LARGEST, values, math.nan)])


def _share(axis: Axis, values: np.ndarray) -> np.ndarray:
    scale = np.log if axis.log else np.asarray
    return (scale(values) - scale(axis.low)) / (scale(axis.high) - scale(axis.low))


def _cell(percent: np.ndarray | float, count: int) -> np.ndarray:
    """Rounded as `Axis.at` rounds, so that a value lies in the row of its tick."""
    return np.minimum(np.round(percent, 2) / 100 * count, count - 1).astype(int)


def _line(points: np.ndarray, x: Axis, y: Axis, columns: int) -> np.ndarray:
    """The bits of each cell. The line breaks where the loss is not finite."""
    dots = np.zeros((4 * ROWS, 2 * columns), bool)
    if points.size:
        depths = (1 - _share(y, points[1])) * (4 * ROWS - 1)
        across = _share(x, points[0]) * (2 * columns - 1)
        edges = np.interp(np.arange(2 * columns + 1) - 0.5, across, depths, math.nan, math.nan)
        top, bottom = np.fmin(edges[:-1], edges[1:]), np.fmax(edges[:-1], edges[1:])
        np.fmin.at(top, across.round().astype(int), depths)
        np.fmax.at(bottom, across.round().astype(int), depths)
        rows = np.arange(4 * ROWS)[:, None]
        dots = (rows >= top.round()) & (rows <= bottom.round())
    return np.einsum("rycx,yx->rc", dots.reshape(ROWS, 4, columns, 2), DOTS)
