"""A device's stream of random numbers, to draw the same dropout twice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def drawn_on(device: torch.device) -> list[torch.device]:
    """A job on an accelerator also draws on the host."""
    return [device] if device.type == "cpu" else [torch.device("cpu"), device]


def state_of(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def restore(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    """Afterwards the stream goes on as if nothing had been drawn."""
    before = state_of(device)
    restore(state, device)
    try:
        yield
    finally:
        restore(before, device)
