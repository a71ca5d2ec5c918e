"""Matrix products by the quickest routine for the device."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.engine.machine import Machine
from truetune.engine.overrides import Place, StandIn, place_of

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# Every micro-batch has shapes of its own. oneDNN and torch each keep the code for the last 1,024,
# which comes to most of a gigabyte, and read these limits at their first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "256")
_ONEDNN_SWITCH = RLock()
"""The switch is the process's, and two threads could leave it off."""


def uses_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """torch's default float32 product reaches half of oneDNN's speed on AMD processors."""
    return _HAS_ONEDNN and device.type == "cpu" and dtype == torch.float32


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, outside autograd."""
    # Given a slice of a larger matrix, oneDNN falls to a routine a thousand times slower.
    dense = b.is_contiguous() or b.T.is_contiguous()
    if dense and uses_onednn(a.device, a.dtype) and a.numel() and not torch.compiler.is_compiling():
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return a @ b


@contextmanager
def lone_tokens_without_onednn(model: Any, machine: Machine) -> Iterator[None]:
    """For one bf16 token, oneDNN's set-up costs more than torch's own product with a vector."""
    if not (_HAS_ONEDNN and machine.device.type == "cpu" and machine.precision == "bf16"):
        yield
        return
    backend: Any = torch.backends.mkldnn

    def choose(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        backend.enabled = usual and args[0].numel() > 1

    with _ONEDNN_SWITCH, model.get_input_embeddings().register_forward_pre_hook(choose):
        usual = backend.enabled
        try:
            yield
        finally:
            backend.enabled = usual


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return product(dy, weight), None if x is None else product(dy.T, x.contiguous())


class _OneDnnLinear(StandIn):
    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return F.linear(x, self.weight)
        y = _Linear.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def onednn_stand_ins(model: nn.Module) -> dict[Place, nn.Module]:
    """Not for LoRA's thin factors, nor under new tokens' rows, which check their layer's type."""
    return {
        place_of(model, name): _OneDnnLinear(module)
        for name, module in model.named_modules()
        if type(module) is nn.Linear and "lora_" not in name and "token_adapter" not in name
    }
