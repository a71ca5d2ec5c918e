"""Where a process sits among a job's, how they find each other, and what it tells the loop."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist

from truetune.findings import UsageError

PATIENCE = timedelta(minutes=30)
"""For the other processes to start, and for the slowest to have loaded its weights."""


@dataclass(frozen=True)
class Seat:
    rank: int
    world: int
    local_rank: int
    local_world: int
    """The processes on this machine."""
    store_file: str | None = None
    """None under torchrun."""

    @classmethod
    def given(cls) -> Self | None:
        """By torchrun, or by any launcher that sets the same variables."""
        env = os.environ
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            return None
        if (world := _number("WORLD_SIZE", 0)) <= 1:
            return None
        _number("MASTER_PORT", 1, 2**16 - 1)
        rank, local_rank = (_number(name, 0, world - 1) for name in ("RANK", "LOCAL_RANK"))
        return cls(rank, world, local_rank, _number("LOCAL_WORLD_SIZE", 1, world))

    def store(self) -> dist.Store:
        if self.store_file:
            return dist.FileStore(self.store_file, self.world)
        return launchers_store(hosting=False)


def _number(variable: str, least: int, most: int = 2**20) -> int:
    text = os.environ.get(variable, str(least))
    if not (text.strip().isdecimal() and least <= int(text) <= most):
        raise UsageError(
            f"{variable} is {text!r} in the environment, and must be a number from {least} to "
            f"{most}. Correct it, or unset RANK to run without a launcher."
        )
    return int(text)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    refusal: Exception | None = None
    """An error that the loop expects, and after which the ranks can go on."""
    crash: str = ""
    where: str = ""


@cache
def launchers_store(hosting: bool) -> dist.Store:
    """torchrun's agent hosts it. With any other launcher, the process that is `hosting` does."""
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=hosting and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=PATIENCE,
        wait_for_workers=False,
    )
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives restarts
    return dist.PrefixStore(f"truetune-{attempt}", store)


def present(kind: str) -> int:
    """The devices of this kind on this machine; 0 for the CPU, which stands in for any number."""
    return torch.cuda.device_count() if kind == "cuda" else int(kind != "cpu")
