"""Keeps the parts of a model that overflow fp16 in float32."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from truetune.engine import quantization
from truetune.engine.overrides import forwards
from truetune.findings import UsageError


def _parts(model: nn.Module, layers: list[str]) -> dict[str, nn.Module]:
    """The children of the layers: attention, feed-forward blocks and norms."""
    children = ((layer, model.get_submodule(layer).named_children()) for layer in layers)
    return {f"{layer}.{name}": part for layer, parts in children for name, part in parts}


def _named(name: str, wanted: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in wanted)


def to_widen(model: nn.Module, layers: list[str], blamed: str, done: Sequence[str]) -> list[str]:
    """What to try next. First the norms, which cost nothing and often carry the residual stream."""
    left = {name: part for name, part in _parts(model, layers).items() if not _named(name, done)}
    dims = {name: {p.dim() for p in part.parameters()} for name, part in left.items()}
    if norms := [name.rpartition(".")[2] for name in left if dims[name] == {1}]:
        return list(dict.fromkeys(norms))
    around = [name for name in left if f"{blamed}.".startswith(f"{name}.")]
    return around or [name for name in left if name.startswith(f"{blamed}.") and dims[name]][-1:]


def widened(
    model: nn.Module, layers: list[str], wanted: Sequence[str]
) -> AbstractContextManager[None]:
    parts = {name: part for name, part in _parts(model, layers).items() if _named(name, wanted)}
    for suffix in wanted:
        if not any(_named(name, [suffix]) for name in parts):
            kinds = ", ".join(dict.fromkeys(n.rpartition(".")[2] for n in _parts(model, layers)))
            raise UsageError(f"--fp32-modules: no layer has a part {suffix}. They have {kinds}.")
    for part in parts.values():
        for parameter in part.parameters():
            if parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()
        quantization.settle(part, torch.float32)
    return forwards({part: partial(_in_float32, part) for part in parts.values()})


def _in_float32(part: nn.Module, *args: Any, **kwargs: Any) -> Any:
    def upcast(x: Tensor) -> Tensor:
        return x.float() if x.dtype == torch.float16 else x

    args, kwargs = tree_map_only(Tensor, upcast, (args, kwargs))
    with torch.autocast(next(part.parameters()).device.type, enabled=False):
        return type(part).forward(part, *args, **kwargs)
