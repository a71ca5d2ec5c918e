"""Under torchrun the first rank runs the loop, and the others dial it and serve it."""

import atexit
import os
import secrets
import socket
from contextlib import suppress
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from truetune.engine.mesh.meeting import PATIENCE, Seat, launchers_store
from truetune.findings import UsageError
from truetune.training.launcher.crew import Crew

KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 35_000}
"""A machine that vanishes without a word is given up after 35 seconds."""


@cache
def joined() -> Crew | None:
    """None if no launcher started this process. Only the first rank returns."""
    if (seat := Seat.given()) is None:
        return None
    address = os.environ["MASTER_ADDR"]
    try:
        if seat.rank:
            port, key = launchers_store(hosting=False).get("line").split()
            line = _line(socket.create_connection((address, int(port))))
            answer_challenge(line, key)
            deliver_challenge(line, key)
            line.send(seat.rank)
        else:
            return _gather(seat, address)
    except (OSError, EOFError, RuntimeError) as error:
        raise UsageError(
            f"Rank {seat.rank} of {seat.world} could not meet the others at {address}: "
            f"{str(error).splitlines()[0] if str(error) else 'the line was closed'}. Check that "
            "all have started, and that each machine can reach any port of that one."
        ) from None
    from truetune.engine.mesh.worker import serve  # one device never needs FSDP

    return serve(line, seat)


def _gather(seat: Seat, address: str) -> Crew:
    crew, key = Crew(), secrets.token_hex().encode()
    atexit.register(crew.end)
    # A machine's own name may stand for its loopback, which the others cannot reach.
    host = address if address in ("localhost", "127.0.0.1", "::1") else ""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=seat.world) as server:
        server.settimeout(PATIENCE.total_seconds())
        launchers_store(hosting=True).set("line", f"{server.getsockname()[1]} {key.decode()}")
        crew.start(seat, {})
        while len(crew.lines) < seat.world:
            line = _line(server.accept()[0])
            with suppress(AuthenticationError, EOFError, OSError):  # it is none of ours
                deliver_challenge(line, key)
                answer_challenge(line, key)
                crew.lines[line.recv()] = line
    return crew


def _line(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in KEEP_ALIVE.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())
