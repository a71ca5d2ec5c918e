"""A model that can be changed at will, and is afterwards exactly as it was."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import torch
from torch.optim import Optimizer

from truetune.doctor.adapters.pytorch.compiled import eagerly
from truetune.doctor.evidence import Unable

CPU = torch.device("cpu")
SEED = 0x7E57
"""Not one that a user would choose, so that a freshly drawn head differs from theirs."""
NO_ROOM = "the experiment does not fit in the memory that the run leaves"
_state = threading.local()


def experimenting() -> bool:
    """The doctor, and not the user, is running the model."""
    return getattr(_state, "on", False)


@contextmanager
def experiment(device: torch.device) -> Iterator[None]:
    before, _state.on = experimenting(), True
    try:
        with private_randomness(device), torch.inference_mode(False), eagerly():
            yield
    except torch.OutOfMemoryError:
        raise Unable(NO_ROOM) from None
    finally:
        _state.on = before


@contextmanager
def private_randomness(device: torch.device) -> Iterator[None]:
    """The same draws every time, and none of them taken from the user's streams."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(SEED)
        if device.type in ("cuda", "mps", "xpu"):
            module = torch.get_device_module(device)
            for index in range(module.device_count()):
                undo.callback(module.set_rng_state, module.get_rng_state(index), index)
            getattr(module, "manual_seed_all", module.manual_seed)(SEED)
        yield


@contextmanager
def standing_in(
    model: torch.nn.Module,
    weights: Mapping[int, torch.Tensor],
    buffer: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
) -> Iterator[None]:
    """`weights` replace parameters, by their `id`. The real ones are never written to."""
    kept = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, _ in kept:
            vars(module).update(
                _parameters={n: weights.get(id(p), p) for n, p in module._parameters.items()},
                _buffers={n: b if b is None else buffer(b) for n, b in module._buffers.items()},
                _compiled_call_impl=None,  # a rehearsal must not shape the run's graphs
            )
        yield
    finally:
        for module, attributes in kept:
            vars(module).clear()
            vars(module).update(attributes)


def optimizer_like(optimizer: Optimizer, weights: Mapping[int, torch.Tensor]) -> Optimizer:
    """A fresh one with the same settings, on stand-ins for its tensors."""
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [weights[id(p)] for p in group["params"] if id(p) in weights]}
        for group in optimizer.param_groups
    ]
    try:
        return type(optimizer)([group for group in groups if group["params"]])  # type: ignore[call-arg]
    except (TypeError, ValueError):
        raise Unable(f"a second {type(optimizer).__name__} cannot be made") from None


def tensors_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """In bytes, as float32."""
    return 4 * sum(tensor.numel() for tensor in tensors)


def has_room(size: int, device: torch.device) -> bool:
    free = psutil.virtual_memory().available
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + idle
    return size <= free / 2


def require_room(size: int, device: torch.device) -> None:
    if not has_room(size, device):
        raise Unable(NO_ROOM)
