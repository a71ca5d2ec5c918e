"""However many points share a column of the terminal's plot, none that matters is lost."""

import math
import sys

import pytest

from truetune.display.plot import ROWS, plot

POINTS = 200_000


def curve(count=POINTS):
    return dict.fromkeys(range(count), 1.0)


def marks(lines, mark):
    """Their rows and columns."""
    rows = [line.plain.partition("|")[2] for line in lines[:ROWS]]
    return {(y, x) for y, row in enumerate(rows) for x, cell in enumerate(row) if cell == mark}


def test_one_spike_and_one_dip_among_many_evaluations_are_drawn():
    lines = plot({}, curve() | {51_000: 9.0, 151_000: 0.1}, "step", 43, ascii_only=True)
    assert marks(lines, "o") == {(0, 10), (11, 30), *((10, column) for column in range(40))}
    assert lines[-1].plain.strip() == "o evaluation loss"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e308])
@pytest.mark.parametrize("evaluated", [False, True])
def test_one_value_that_cannot_be_drawn_is_marked_over_all_else(value, evaluated):
    curves = [curve() | {101_000: value}, curve()]
    lines = plot(*curves[:: -1 if evaluated else 1], "step", 45, ascii_only=True)
    assert marks(lines, "x") == {(0, 20)}
    assert lines[-1].plain.endswith("x not finite")


def test_no_python_runs_for_each_point():
    def calls(count):
        flawed, seen = dict.fromkeys(range(count), math.nan), []
        sys.setprofile(lambda *event: seen.append(None))
        try:
            plot(flawed, curve(count), "step", 80)
        finally:
            sys.setprofile(None)
        return len(seen)

    assert calls(2_000) >= calls(POINTS)
