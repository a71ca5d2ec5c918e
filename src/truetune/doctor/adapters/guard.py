"""For adapters that count steps themselves: after a fault they have lost count for good."""

from collections.abc import Iterator
from contextlib import contextmanager

from truetune.doctor.evidence import Unable
from truetune.doctor.session import Watch
from truetune.findings import Stopped


class Guard:
    def __init__(self, watch: Watch, what: str) -> None:
        self._watch, self._what = watch, what
        self.aside = False
        """The adapter watches no more."""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._watch.shield():
            try:
                yield
            except Unable as reason:
                self.aside = True
                self._watch.not_checked(self._what, str(reason))
            except Exception as error:
                self.aside |= not isinstance(error, Stopped)
                raise
