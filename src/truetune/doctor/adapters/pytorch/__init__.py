"""PyTorch: any loop that calls a model, a backward pass and an optimiser."""

from typing import Any

import torch

from truetune.doctor.adapters.pytorch.hooks import Hooks, is_foreign
from truetune.doctor.session import Watch


def install(watch: Watch) -> None:
    Hooks.of(watch).look_for_models()


def attach(watch: Watch, objects: tuple[Any, ...], tokenizer: Any) -> Watch | None:
    """A model, and its optimisers if the caller cares to name them."""
    if not objects or not isinstance(objects[0], torch.nn.Module):
        return None
    model, *optimizers = objects
    if is_foreign(model) or not all(isinstance(o, torch.optim.Optimizer) for o in optimizers):
        return None
    Hooks.of(watch).adopt(model, [tokenizer, *optimizers])
    return watch
