"""Training's progress as a bar on a terminal, a plot in a notebook, or occasional lines."""

import logging
import math
import sys
import time
from typing import TextIO

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from truetune.display import charts
from truetune.display.meter import Meter
from truetune.display.pages import render
from truetune.display.screen import Screen, text
from truetune.progress import StepMetrics


class Lines:
    """Draws the first step, the last, and one every `interval` seconds between them."""

    interval = 10.0

    def __init__(self, screen: Screen, meter: Meter) -> None:
        self.screen = screen
        self.meter = meter
        self._drawn_step = meter.done
        self._drawn_at = -math.inf

    def stepped(self, metrics: StepMetrics) -> None:
        self.meter.record(metrics)
        if (now := time.monotonic()) - self._drawn_at >= self.interval:
            self._drawn_step, self._drawn_at = metrics.step, now
            self.draw()

    def draw(self) -> None:
        self.screen.say(text(self.meter))

    def close(self) -> None:
        if self._drawn_step != self.meter.done:
            self.draw()


class Cell(Lines):
    """Redraws one output of a notebook's cell."""

    interval = 2.0

    def __init__(self, screen: Screen, meter: Meter) -> None:
        from IPython.display import display

        super().__init__(screen, meter)
        self._losses: dict[int, float] = {}
        self._skipped: list[int] = []
        self._output = display(self._picture(), raw=True, display_id=True)

    def stepped(self, metrics: StepMetrics) -> None:
        self._losses[metrics.step] = metrics.loss
        if metrics.skipped:
            self._skipped.append(metrics.step)
        super().stepped(metrics)

    def draw(self) -> None:
        self._output.update(self._picture(), raw=True)

    def _picture(self) -> dict[str, str]:
        loss = charts.curve(self._losses, self.meter.steps, self._skipped)
        page = render("cell.html", meter=self.meter, loss=loss)
        return {"text/plain": str(self.meter), "text/html": page}


class Bar:
    """Redraws itself from a thread. What others write meanwhile goes above it."""

    def __init__(self, screen: Screen, meter: Meter) -> None:
        self.meter = meter
        self._stderr = sys.stderr
        self._live = Live(
            console=screen,
            get_renderable=self._picture,
            refresh_per_second=4,
            redirect_stdout=Screen().is_terminal,
        )
        self._live.start(refresh=True)
        screen.show_cursor()  # or a killed run would leave it hidden
        _move_logging(self._stderr, sys.stderr)

    def stepped(self, metrics: StepMetrics) -> None:
        self.meter.record(metrics)

    def close(self) -> None:
        _move_logging(sys.stderr, self._stderr)
        self._live.stop()

    def _picture(self) -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_column()
        line.add_column(no_wrap=True, overflow="crop")
        line.add_row(ProgressBar(self.meter.steps, self.meter.done, width=20), text(self.meter))
        return line


def gauge_for(screen: Screen, meter: Meter) -> Bar | Lines:
    if screen.is_jupyter:
        return Cell(screen, meter)
    return Bar(screen, meter) if screen.is_interactive else Lines(screen, meter)


def _move_logging(old: TextIO, new: TextIO) -> None:
    """Libraries' log handlers keep the stream that they were made with, and would cut the bar."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)
