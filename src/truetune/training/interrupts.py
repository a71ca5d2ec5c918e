"""Ctrl-C and SIGTERM, held back until the run can be saved."""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from typing import NoReturn, Self


class Interrupts:
    """Within this, a first signal is only noted. It takes effect in `obey`, or on the way out."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other hears signals
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._heard) or signal.SIG_DFL
                self._handlers.callback(signal.signal, number, before)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._handlers.close()
        if self.received and error is None:
            self.obey()

    def obey(self) -> NoReturn:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _heard(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received = number
            # Not through the observer: this handler may have cut into its very write.
            with suppress(OSError):
                os.write(2, b"\nSaving, then stopping. Ctrl-C again quits at once.\n")
        elif number == signal.SIGINT:  # schedulers repeat SIGTERM, and mean no more by it
            raise KeyboardInterrupt
