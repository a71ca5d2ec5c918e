"""The process of one device. It decides nothing and says nothing: it does as the loop asks."""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

from truetune.data.rows import Row
from truetune.engine.layout import Layout, Misfit, Outcome, Route, Unfit
from truetune.engine.machine import choose_machine
from truetune.engine.mesh.grid import Grid
from truetune.engine.mesh.meeting import Reply, Seat
from truetune.engine.mesh.replicas import Replicas
from truetune.engine.mesh.shards import Shards
from truetune.engine.paths import Workload
from truetune.engine.subject import Needs
from truetune.findings import TruetuneError
from truetune.options import Options

SECONDS_FOR_LAST_WORDS = 2
"""torchrun ends every process as soon as one fails, and the first has yet to say why."""


class _Desk:
    """The calls of `Layout` whose results cannot leave the process. The rest go to `layout`."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.is_open = seat, False
        self.layout: Layout
        self._routes: dict[tuple[str, str], Route] = {}
        self._steps: deque[Callable[[], Outcome]] = deque()
        self._contexts: list[ExitStack] = []

    def load(self, name: str, needs: Needs, options: Options) -> None:
        """All that `options` left to the job is settled by now."""
        self.is_open = True
        grid = Grid(self.seat, options.device or "cpu", options.tensor_parallel)
        split = options.shard == "on" or options.tensor_parallel > 1
        machine = choose_machine(options, width=0)[0]
        self.layout = (Shards if split else Replicas)(name, needs, options, machine, grid)

    def read(self, *names: str) -> list[Any]:
        return [getattr(self.layout, name) for name in names]

    def list_routes(self, kind: str, workload: Workload) -> list[str]:
        offered = getattr(self.layout, kind)(workload)
        routes = [offered] if isinstance(offered, Route) else list(offered)
        self._routes |= {(kind, route.name): route for route in routes}
        return [route.name for route in routes]

    def take(self, kind: str, name: str) -> None:
        self._routes[kind, name].take()

    def step(self, rows: Sequence[Row], lr: float) -> None:
        self._steps.append(self.layout.step(rows, lr))

    def outcome(self) -> Outcome:
        return self._steps.popleft()()

    def enter(self, context: str) -> None:
        self._contexts.append(stack := ExitStack())
        stack.enter_context(getattr(self.layout, context)())

    def leave(self) -> None:
        self._contexts.pop().close()

    def reload(self, *args: Any) -> Any:
        self._routes.clear()  # they hold on to the model
        return self.layout.reload(*args)

    def close(self) -> None:
        self._routes.clear()
        self._steps.clear()
        if layout := vars(self).pop("layout", None):
            layout.close()
        self.is_open = False

    def answer(self, method: str, args: Sequence[Any]) -> Reply:
        try:
            value = getattr(self if hasattr(self, method) else self.layout, method)(*args)
        except (TruetuneError, Unfit, Misfit, OSError) as error:
            return Reply(refusal=error.with_traceback(None))
        except Exception as error:  # a card, a driver or a network can fail in any way
            frame = traceback.extract_tb(error.__traceback__)[-1]
            said = " ".join(str(error).split())[:400]
            where = f"{frame.filename}, line {frame.lineno}"
            return Reply(crash=f"{type(error).__name__}: {said}", where=where)
        return Reply(value if self.seat.rank == 0 else None)


def serve(line: Connection, seat: Seat) -> NoReturn:
    """Ends this process when the line does, even in the middle of a collective."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the loop hears them too, and saves first
        signal.signal(number, signal.SIG_IGN)
    sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo greets there, among a command's results
    if seat.rank:
        warnings.simplefilter("ignore")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // seat.local_world))
    desk = _Desk(seat)
    calls: SimpleQueue[tuple[str, Sequence[Any]]] = SimpleQueue()

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    calls.put(line.recv())
            time.sleep(SECONDS_FOR_LAST_WORDS if desk.is_open else 0)
        finally:
            os._exit(desk.is_open)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        reply = desk.answer(*calls.get())
        with suppress(OSError):
            line.send(reply)


def main(descriptor: int) -> NoReturn:
    line = Connection(descriptor)
    try:
        seat = line.recv()
    except (EOFError, OSError):
        os._exit(1)
    serve(line, seat)
