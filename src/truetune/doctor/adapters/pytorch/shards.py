"""A model under FSDP2, read without a collective, which would hang the job if one doctor failed.

Updates are judged on this process's shards. Experiments run on an unsharded copy of the starting
model, taken layer by layer as FSDP itself gathers the weights for the first forward pass.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from truetune.doctor.adapters.pytorch import describe, sandbox
from truetune.doctor.adapters.pytorch.compiled import shut_out
from truetune.doctor.evidence import Unable
from truetune.doctor.session import Watch

SKIPPED = (
    f"{describe.SHARDED}. Experiments use a copy of its starting weights, so a fault that only "
    "later weights show goes unconfirmed"
)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def is_readable(model: nn.Module) -> bool:
    sharded = any(map(_is_unit, model.modules()))
    return sharded and not describe.shares_rows(model)


class Shards:
    def __init__(self, model: nn.Module, watch: Watch) -> None:
        """Before the model's first call."""
        self.named = dict(model.named_parameters())
        """Around a forward pass, the model itself shows other tensors."""
        self.arithmetic: torch.dtype | None = None
        """The type in which FSDP's mixed precision gathers the weights."""
        self._watch, self._device = watch, describe.device_of(model)
        self._whole: dict[int, nn.Parameter] = {}
        self._wanted: dict[nn.Module, dict[str, nn.Parameter]] = {}
        self._model: nn.Module | None = None
        self._hooks = ExitStack()
        watch.not_checked("The update of the other processes' shards", SKIPPED)
        with suppress(Unable):
            sandbox.require_room(4 * sandbox.size_of(self.named.values()), sandbox.CPU)
            if watch.leads:
                self._model = self._copy(model, {})
                watch.on_close(self._hooks.close)
                for part in model.modules():
                    self._hooks.enter_context(part.register_forward_pre_hook(self._gathered))

    @contextmanager
    def whole(self) -> Iterator[nn.Module]:
        """The copy, on the run's device for as long as an experiment takes."""
        if self._model is None:
            raise Unable("there was no room for an unsharded copy of the model")
        if self._wanted:
            raise Unable("some of the model's sharded weights were never gathered")
        if self._device.type != "cpu":
            sandbox.require_room(sandbox.size_of(self._whole.values()), self._device)
        try:
            with sandbox.experiment(self._device):
                yield self._model.to(self._device)
        finally:
            self._model.cpu()

    def by_shard(self, weights: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """From the `id` of the copy's tensors to that of the shards, which an optimiser holds."""
        return {key: weights[id(own)] for key, own in self._whole.items() if id(own) in weights}

    def _copy(self, module: nn.Module, made: dict[nn.Module, nn.Module]) -> nn.Module:
        """The same modules without FSDP's class and hooks, and with weights yet to be filled."""
        if module in made:
            return made[module]
        kind = type(module).__bases__[-1] if _is_unit(module) else type(module)
        twin: nn.Module = object.__new__(kind)
        made[module] = twin
        hookless = {name: empty for name, empty in vars(nn.Module()).items() if "hooks" in name}
        wrapped = ("forward", "_original_forward", "_compiled_call_impl")
        vars(twin).update({n: v for n, v in vars(module).items() if n not in wrapped} | hookless)
        weights = {n: self._room_for(p) for n, p in module._parameters.items() if p is not None}
        vars(twin).update(
            _modules={
                n: m if m is None else self._copy(m, made) for n, m in module._modules.items()
            },
            _buffers={
                n: b if b is None else b.to("cpu", copy=True) for n, b in module._buffers.items()
            },
            _parameters=module._parameters | weights,
        )
        if weights:
            self._wanted[module] = weights
        return twin

    def _room_for(self, shard: torch.Tensor) -> nn.Parameter:
        if id(shard) not in self._whole:
            empty = torch.empty(shard.shape, dtype=shard.dtype, device="cpu")
            self._whole[id(shard)] = nn.Parameter(empty, shard.requires_grad)
        return self._whole[id(shard)]

    @shut_out
    def _gathered(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        with self._watch.shield(), torch.no_grad():
            for owner, wanted in list(self._wanted.items()):
                now: list[Any] = [owner._parameters[name] for name in wanted]
                if all(local(weight) is weight for weight in now):
                    for own, weight in zip(self._wanted.pop(owner).values(), now, strict=True):
                        own.copy_(weight)
                        self.arithmetic = (
                            self.arithmetic if weight.dtype == own.dtype else weight.dtype
                        )
            if not self._wanted:
                self._hooks.close()


def _is_unit(module: nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__bases__)
