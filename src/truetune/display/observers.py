"""Who hears of a job's progress."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from truetune.display.terminal import Terminal
from truetune.progress import Observer


@contextmanager
def watching(observer: Observer | None) -> Iterator[Observer]:
    """The caller's observer, or else the terminal."""
    with Terminal() if observer is None else nullcontext(observer) as shown:
        yield shown
