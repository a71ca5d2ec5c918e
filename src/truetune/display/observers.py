"""Who hears of a job's progress."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from truetune.display.report import write_report
from truetune.display.terminal import Terminal
from truetune.display.trackers import Tracking
from truetune.progress import Observer, Run


class Reporting(Observer):
    """Passes everything on to `observers`, and writes the run's report before they hear the end."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers
        for event in vars(Observer).keys() - vars(Reporting).keys():
            if not event.startswith("_"):
                setattr(self, event, partial(self._tell, event))

    def _tell(self, event: str, *args: object) -> None:
        for observer in self._observers:
            getattr(observer, event)(*args)

    def ended(self, run: Run) -> None:
        write_report(run)
        self._tell("ended", run)


@contextmanager
def watching(observer: Observer | None) -> Iterator[Observer]:
    """The observer for a job: the caller's, or else the terminal, with report.html added."""
    with (
        Terminal() if observer is None else nullcontext(observer) as shown,
        Tracking(shown) as tracking,
    ):
        yield Reporting(shown, tracking)
