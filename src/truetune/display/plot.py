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
    places = [*losses, *eval_losses]
    first, last = min(places), max(places)
    x = Axis(first, last if last > first else first + 1)
    finite = [v for v in (*losses.values(), *eval_losses.values()) if abs(v) < LARGEST]
    y = axis_for(finite, True)
    labels = {_row(height): label for height, label in y.ticks()} if finite else {}
    margin = max(map(len, labels.values()), default=0)
    columns = max(min(width, WIDEST) - margin - 2, 20)

    cells = [[(" ", "")] * columns for _ in range(ROWS)]
    for (row, column), bits in np.ndenumerate(_line(losses, x, y, columns)):
        if bits:
            cells[row][column] = ("*" if ascii_only else chr(BLANK + bits), "")
    legend = {"- training loss": ""} if losses else {}
    for place, loss in eval_losses.items():
        if abs(loss) < LARGEST:
            cells[_row(y.at(loss))][_column(x, place, columns)] = ("o", "yellow")
            legend["o evaluation loss"] = "yellow"
    for place, loss in (*losses.items(), *eval_losses.items()):
        if not abs(loss) < LARGEST:
            cells[0][_column(x, place, columns)] = ("x", "red")
            legend["x not finite"] = "red"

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


def _row(height: float) -> int:
    return min(int((100 - height) / 100 * ROWS), ROWS - 1)


def _column(x: Axis, place: float, columns: int) -> int:
    return min(int(x.at(place) / 100 * columns), columns - 1)


def _line(losses: Mapping[float, float], x: Axis, y: Axis, columns: int) -> np.ndarray:
    """The bits of each cell. The line breaks where the loss is not finite."""
    dots = np.zeros((4 * ROWS, 2 * columns), bool)
    if losses:
        places, values = (np.fromiter(each, float) for each in (losses, losses.values()))
        scale = np.log if y.log else np.asarray
        values[~(np.abs(values) < LARGEST)] = math.nan
        depths = (scale(y.high) - scale(values)) / (scale(y.high) - scale(y.low)) * (4 * ROWS - 1)
        across = (places - x.low) / (x.high - x.low) * (2 * columns - 1)
        edges = np.interp(np.arange(2 * columns + 1) - 0.5, across, depths, math.nan, math.nan)
        top, bottom = np.fmin(edges[:-1], edges[1:]), np.fmax(edges[:-1], edges[1:])
        np.fmin.at(top, across.round().astype(int), depths)
        np.fmax.at(bottom, across.round().astype(int), depths)
        rows = np.arange(4 * ROWS)[:, None]
        dots = (rows >= top.round()) & (rows <= bottom.round())
    return np.einsum("rycx,yx->rc", dots.reshape(ROWS, 4, columns, 2), DOTS)
