"""What PyTorch is in the middle of. Unlike a counter, the stack stays right after an exception."""

import sys
from types import FrameType

import torch
from torch.optim import Optimizer

_STEP = Optimizer.profile_hook_step(lambda: None).__code__
"""Of the wrapper around every optimiser's `step`, which calls the hooks."""


def in_backward() -> bool:
    """Where checkpointing makes calls and passes of its own."""
    return torch._C._current_graph_task_id() != -1


def updates_under_way() -> int:
    """More than one where optimisers wrap one another."""
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame:
        count, frame = count + (frame.f_code is _STEP), frame.f_back
    return count
