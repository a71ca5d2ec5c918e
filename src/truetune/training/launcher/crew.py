"""The processes that hold a job's devices, and the loop's line to each of them."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from truetune.engine.mesh.meeting import Reply, Seat
from truetune.findings import Finding, Stopped

SECONDS_TO_AGREE = 30
"""After one rank's refusal. Others that take longer are waiting for it in a collective."""
SECONDS_TO_NOTICE_A_DEATH = 0.2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Crew:
    """Any failure that leaves the ranks out of step ends them all."""

    def __init__(self) -> None:
        self.lines: dict[int, Connection] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._cleanup = ExitStack()

    @classmethod
    def on_this_machine(cls, count: int) -> Self:
        crew = cls()
        folder = crew._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="truetune-"))
        local = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        for rank in range(count):
            crew.start(Seat(rank, count, rank, count, str(Path(folder, "store"))), local)
        return crew

    def start(self, seat: Seat, env: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._processes[seat.rank] = spawn(theirs.fileno(), {**os.environ, **env})
        self.lines[seat.rank] = Connection(ours.detach())
        self.lines[seat.rank].send(seat)

    def call(self, method: str, *args: Any) -> Any:
        """On every rank. Gives the first rank's result, or raises the first refusal."""
        try:
            replies = self._replies(pickle.dumps((method, args)))
        except BaseException:
            self.end()
            raise
        for _, reply in sorted(replies.items()):
            if reply.refusal:
                raise reply.refusal
        return replies[0].value

    def _replies(self, call: bytes) -> dict[int, Reply]:
        for line in self.lines.values():
            with suppress(OSError):  # reading from it will tell
                line.send_bytes(call)
        waiting = {line: rank for rank, line in self.lines.items()}
        replies: dict[int, Reply] = {}
        deadline = float("inf")
        while waiting and (left := deadline - time.monotonic()) > 0:
            for ready in wait(list(waiting), min(left, 3600)):
                assert isinstance(ready, Connection)
                rank = waiting.pop(ready)
                replies[rank] = reply = self._read(rank)
                if reply.crash or reply.refusal:
                    # A rank's death shows first as a crash in those that were talking to it.
                    grace = SECONDS_TO_NOTICE_A_DEATH if reply.crash else SECONDS_TO_AGREE
                    deadline = min(deadline, time.monotonic() + grace)
        if waiting or any(reply.crash for reply in replies.values()):
            rank, first = next(item for item in replies.items() if item[1].crash or item[1].refusal)
            where = {"raised_in": first.where} if first.where else {}
            raise _failure(rank, f"failed: {first.crash or first.refusal}", **where)
        return replies

    def _read(self, rank: int) -> Reply:
        try:
            reply: Reply = self.lines[rank].recv()
        except (EOFError, OSError):
            raise _failure(rank, self._how_it_ended(rank)) from None
        return reply

    def _how_it_ended(self, rank: int) -> str:
        if rank not in self._processes:
            return "has ended, or cannot be reached."
        status = self._processes[rank].wait()
        if status >= 0:
            return f"ended with status {status}."
        hint = ", as happens when the host runs out of memory" if status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}."

    def end(self) -> None:
        while self.lines:
            self.lines.popitem()[1].close()
        for process in self._processes.values():
            process.kill()  # none has anything left to write, and one may be stuck in a collective
        while self._processes:
            self._processes.popitem()[1].wait()
        self._cleanup.close()


def spawn(descriptor: int, env: dict[str, str]) -> subprocess.Popen[bytes]:
    """A new interpreter that imports none of the caller's code, so a notebook can start it too."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "truetune.engine.mesh", str(descriptor)],
        env=env | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,  # Ctrl-C is for the loop
    )


def _failure(rank: int, what: str, **evidence: str) -> Stopped:
    return Stopped(
        Finding(
            code="device-failed",
            severity="error",
            message=f"All devices have stopped, since the process of device {rank} {what}",
            evidence={"rank": rank, **evidence},
            fix="Mend the cause, and carry on from the last checkpoint with --resume --out RUN. "
            "If a device ran out of memory, add a lower --max-memory or --shard on.",
        )
    )
