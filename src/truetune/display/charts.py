"""Where a chart's points and ticks go, in percent of its width and height."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean

MOST_POINTS = 400
MOST_TICKS = 5
LOG_SCALE_FROM = 100
"""The ratio of the highest value to the lowest, above which a linear scale hides the curve."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool = False
    whole: bool = False
    """Ticks fall on whole numbers."""

    def at(self, value: float) -> float:
        scale = math.log if self.log else float
        low, high = scale(self.low), scale(self.high)
        return round(100 * (scale(value) - low) / (high - low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Round values: the place and label of each."""
        if self.log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            powers = range(first, last + 1, (last - first) // MOST_TICKS + 1)
            values = [10.0**power for power in powers]
        else:
            least = max((self.high - self.low) / MOST_TICKS, self.whole)
            unit = 10 ** math.floor(math.log10(least))
            gap = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= least)
            first, last = math.ceil(self.low / gap), math.floor(self.high / gap)
            values = [gap * times for times in range(first, last + 1)]
        return [(self.at(value), _label(value)) for value in values]


@dataclass(frozen=True)
class Point:
    """One step, or the mean and range of several neighbours."""

    x: float
    y: float
    low: float
    high: float


@dataclass(frozen=True)
class Curve:
    x: Axis
    y: Axis
    stretches: list[list[Point]]
    """The line breaks where it has no finite value."""
    flaws: list[float]
    """The places of steps that were skipped or not finite."""
    steps_per_point: int


@dataclass(frozen=True)
class Bar:
    left: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class Histogram:
    x: Axis
    y: Axis
    bars: list[Bar]


def curve(
    values: Mapping[int, float], last_step: int, skipped: Iterable[int] = (), *, log: bool = True
) -> Curve:
    """`values` by step. A long run is thinned, but points keep their range: no spike is lost."""
    x = Axis(0, max(last_step, 1), whole=True)
    y = axis_for([value for value in values.values() if math.isfinite(value)], log)
    steps = sorted(values)
    size = math.ceil(len(steps) / MOST_POINTS) or 1
    points: list[Point | None] = []
    for start in range(0, len(steps), size):
        near = steps[start : start + size]
        if finite := [values[step] for step in near if math.isfinite(values[step])]:
            heights = (y.at(value) for value in (fmean(finite), min(finite), max(finite)))
            points.append(Point(x.at(fmean(near)), *heights))
        else:
            points.append(None)
    stretches = [list(filter(None, run)) for drawn, run in groupby(points, bool) if drawn]
    flawed = {*skipped, *(step for step in steps if not math.isfinite(values[step]))}
    return Curve(x, y, stretches, sorted({round(x.at(step), 1) for step in flawed}), size)


def histogram(edges: Sequence[float], counts: Sequence[int]) -> Histogram:
    x = Axis(edges[0], max(edges[-1], edges[0] + 1), whole=True)
    y = Axis(0, max(*counts, 1), whole=True)
    bars = [
        Bar(x.at(low), x.at(high) - x.at(low), y.at(count), f"{low:,.0f} to {high:,.0f}: {count:,}")
        for (low, high), count in zip(pairwise(edges), counts, strict=True)
        if count
    ]
    return Histogram(x, y, bars)


def axis_for(values: Sequence[float], log_allowed: bool) -> Axis:
    low, high = min(values, default=0), max(values, default=0)
    if log_allowed and 0 < low * LOG_SCALE_FROM < high:
        return Axis(low / 1.5, high * 1.5, log=True)
    return Axis(min(low, 0), high * 1.05 if high > 0 else 1)


def _label(value: float) -> str:
    if value == 0 or 0.01 <= abs(value) < 1e6:
        return f"{value:,g}"
    digits, power = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(power)}"
