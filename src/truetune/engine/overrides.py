"""Changes to one model that last for a block. Outside such blocks it is the stock model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Place = tuple[nn.Module, str]
"""A parent module and the name of its child."""


def place_of(model: nn.Module, name: str) -> Place:
    parent, _, child = name.rpartition(".")
    return model.get_submodule(parent), child


class StandIn(nn.Module):
    """Takes a module's place. Models that read its attributes get the original's."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original: Any = original

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("original"), name)


@contextmanager
def swapped(stand_ins: Mapping[Place, nn.Module]) -> Iterator[None]:
    originals = {(parent, name): getattr(parent, name) for parent, name in stand_ins}
    try:
        for (parent, name), module in stand_ins.items():
            setattr(parent, name, module)
        yield
    finally:
        for (parent, name), module in originals.items():
            setattr(parent, name, module)


@contextmanager
def forwards(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    try:
        for module, function in functions.items():
            vars(module)["forward"] = function
        yield
    finally:
        for module in functions:
            vars(module).pop("forward", None)


@contextmanager
def attention_named(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before
