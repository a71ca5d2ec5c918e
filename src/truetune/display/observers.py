"""Who hears of a job's progress."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from truetune.display.report import write_report
from truetune.display.terminal import Terminal
from truetune.progress import Observer, Run


class Reporting(Observer):
    """Passes everything on to `observer`, and writes the run's report before it hears the end."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        for event in vars(Observer).keys() - vars(Reporting).keys():
            if not event.startswith("_"):
                setattr(self, event, getattr(observer, event))

    def ended(self, run: Run) -> None:
        write_report(run)
        self._observer.ended(run)


@contextmanager
def watching(observer: Observer | None) -> Iterator[Observer]:
    """The observer for a job: the caller's, or else the terminal, with report.html added."""
    with Terminal() if observer is None else nullcontext(observer) as shown:
        yield Reporting(shown)
