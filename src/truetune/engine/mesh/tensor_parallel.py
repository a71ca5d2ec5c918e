"""Splits a layer's attention heads and feed-forward width between devices.

A block takes the same input on each device, and their outputs are summed. Within it a weight is
either cut, or copied and given only a part of its gradient. LoRA's factors need no more than that.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from truetune.engine.mesh.spread import Cut
from truetune.findings import UsageError

CUT_DIMS = {
    "colwise": {"weight": 0, "bias": 0, "lora_B": 0},
    "rowwise": {"weight": 1, "lora_A": 1},
    "replicated_with_grad_allreduce": {},
}
"""By transformers' names for how a module is split."""


def refusal(why: str) -> UsageError:
    return UsageError(f"--tensor-parallel cannot split this model: {why}. Use --shard on instead.")


@dataclass
class Splitter:
    axis: DeviceMesh
    plan: dict[str, str]
    """How each module is split, by patterns for its name within a layer."""
    cuts: dict[Tensor, Cut] = field(default_factory=dict)
    copied: set[Tensor] = field(default_factory=set)
    """Their gradients are to be summed along the axis."""

    @classmethod
    def of(cls, config: Any, axis: DeviceMesh) -> "Splitter":
        config, ways = config.get_text_config(), axis.size()
        stated = (config.base_model_tp_plan or {}).items()
        plan = {n.removeprefix("layers.*."): how for n, how in stated if n.startswith("layers.*.")}
        if not plan:
            raise refusal("transformers has no plan for it")
        if odd := [name for name, how in plan.items() if how not in CUT_DIMS]:
            raise refusal(f"its {odd[0]} is no plain product by columns or by rows")
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if heads % ways:
            raise UsageError(
                f"--tensor-parallel {ways} must divide the model's {heads} key and value heads."
            )
        return cls(axis, plan)

    def split(self, layer: nn.Module) -> None:
        blocks: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        for name, module in layer.named_modules():
            for pattern, how in self.plan.items():
                if fnmatchcase(name, pattern) and CUT_DIMS[how]:
                    blocks[layer.get_submodule(name.rpartition(".")[0])].append((module, how))
        for block, members in blocks.items():
            if block is layer or {how for _, how in members} != {"colwise", "rowwise"}:
                raise refusal("its products do not come in blocks of columns and then rows")
            for module, how in members:
                self._cut(module, how)
            self.copied |= {p for p in block.parameters() if p not in self.cuts}
            block.register_forward_pre_hook(partial(_enter, self.axis), with_kwargs=True)
            block.register_forward_hook(partial(_leave, self.axis))

    def _cut(self, module: nn.Module, how: str) -> None:
        for name, parameter in module.named_parameters():
            role = name.removeprefix("base_layer.").partition(".")[0]
            if (role, how) == ("bias", "rowwise"):
                raise refusal("a bias would be added once on each device")
            if (dim := CUT_DIMS[how].get(role)) is not None:
                self.cuts[parameter] = cut = Cut(self.axis, dim, parameter.shape)
                parameter.data = cut.part(parameter.data).clone(
                    memory_format=torch.contiguous_format
                )


class _Summed(torch.autograd.Function):
    """Sums over the devices on the way out of a block, and sums the gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: DeviceMesh, leaving: bool) -> Tensor:
        ctx.axis, ctx.leaving = axis, leaving
        return _sum(x, axis) if leaving else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.leaving else _sum(gradient, ctx.axis), None, None


def _sum(x: Tensor, axis: DeviceMesh) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=axis.get_group())
    return x


def _enter(axis: DeviceMesh, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if args:
        return (_Summed.apply(args[0], axis, False), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _Summed.apply(kwargs["hidden_states"], axis, False)}


def _leave(axis: DeviceMesh, _: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _Summed.apply(output[0], axis, True), *output[1:]
    return _Summed.apply(output, axis, True)
