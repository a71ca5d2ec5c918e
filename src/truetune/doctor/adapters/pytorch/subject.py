"""A PyTorch model as the doctor's subject: it can be run again, with one thing changed."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truetune.doctor.adapters.pytorch import sandbox
from truetune.doctor.adapters.pytorch.calls import FOR_THE_LOSS, Call, as_array, logits_of
from truetune.doctor.adapters.pytorch.describe import PRECISIONS, device_of, is_transformers
from truetune.doctor.adapters.pytorch.fixes import LOOP
from truetune.doctor.adapters.pytorch.logits import as_logits, pieces_of
from truetune.doctor.adapters.pytorch.sandbox import CPU
from truetune.doctor.adapters.pytorch.shards import Shards
from truetune.doctor.evidence import IGNORED, Batch, Change, Outcome, Setup, Subject, Unable

FEW = 16


class TorchSubject(Subject):
    def __init__(self, model: nn.Module) -> None:
        self.setup, self.fixes = Setup(), LOOP
        self._model = weakref.ref(model)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.obstacle = ""
        """Why its weights cannot be read, nor the model be run again."""
        self.shards: Shards | None = None
        """The way round that obstacle, under FSDP2."""
        self._start: dict[int, torch.Tensor] | None = None

    @property
    def model(self) -> nn.Module:
        if (model := self._model()) is None:
            raise Unable("the script had deleted its model")
        return model

    @property
    def optimizers(self) -> list[Optimizer]:
        return [alive for each in self._optimizers if (alive := each()) is not None]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """It takes the place of any that holds the same tensors."""
        if optimizer not in (known := self.optimizers):
            own = set(map(id, sandbox.tensors_of(optimizer)))
            apart = [each for each in known if own.isdisjoint(map(id, sandbox.tensors_of(each)))]
            self._optimizers = [weakref.ref(each) for each in (*apart, optimizer)]

    def named_weights(self) -> Mapping[str, torch.Tensor]:
        return self.shards.named if self.shards else dict(self.model.named_parameters())

    def note_dtypes(self, tried: bool) -> None:
        """Unknown if the optimiser trains other tensors: master copies, or a soft prompt."""
        trained = {n: p for n, p in self.named_weights().items() if p.requires_grad}
        own = set(map(id, trained.values()))
        held = sandbox.tensors_of(*self.optimizers)
        elsewhere = any(id(p) not in own and p.grad is not None and p.requires_grad for p in held)
        if trained or tried:
            dtypes = {n: PRECISIONS.get(p.dtype, "fp32") for n, p in trained.items()}
            self.setup.dtypes = None if elsewhere and own.isdisjoint(map(id, held)) else dtypes

    def stowaways(self) -> dict[str, torch.Tensor]:
        """Layers in a plain list or dict get gradients, and `parameters()` does not know them."""
        own = set(map(id, self.model.parameters()))
        return {
            f"{path}.{name}[{place}].{leaf}".lstrip("."): weight
            for path, module in self.model.named_modules()
            for name, held in vars(module).items()
            if type(held) in (list, tuple, dict) and not name.startswith("_")
            for place, part in enumerate(held.values() if type(held) is dict else held)
            if isinstance(part, nn.Module)
            for leaf, weight in part.named_parameters()
            if weight.grad is not None and id(weight) not in own
        }

    def has_moved(self) -> bool:
        start = self._start or {}
        kept = (weight for weight in self.model.parameters() if id(weight) in start)
        return any(not weight.detach().cpu().equal(start[id(weight)]) for weight in kept)

    def forget_start(self) -> None:
        self._start = self.shards = None

    def keep_start(self) -> None:
        """A copy of the trained weights in the host's memory, if that has room to spare."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        with suppress(Unable):
            sandbox.require_room(4 * sandbox.size_of(trained), CPU)
            self._start = {id(weight): weight.detach().to(CPU, copy=True) for weight in trained}

    def rerun(self, batch: Batch, change: Change) -> Outcome:
        if not self.shards:
            return self.run(self.model, batch, change)
        with self.shards.whole() as model:
            outcome = self.run(model, batch, replace(change, from_start=False))
        return outcome if change.from_start else replace(outcome, losses=())

    def run(self, model: nn.Module, batch: Batch, change: Change) -> Outcome:
        """`model` is the subject's own, an unsharded copy, or one loaded from its saved files."""
        if (self.obstacle and not self.shards) or not isinstance(call := batch.native, Call):
            raise Unable(self.obstacle or "the batch never reached the model")
        crop = change.crop or (slice(None), slice(None))
        with sandbox.experiment(device_of(model)), ExitStack() as stack:
            inputs, cropped = self._inputs(model, call, change, crop)
            weights = self._stand_ins(model, change)
            stack.enter_context(
                sandbox.standing_in(model, weights, _float32 if change.float32 else torch.clone)
            )
            _set_modes(model, change)
            bad = stack.enter_context(_tracing(model)) if change.trace else []
            stack.enter_context(torch.set_grad_enabled(change.steps > 0))
            optimizers = self._fresh_optimizers(weights, change.lr) if change.steps else []
            outputs, losses = None, []
            for step in range(change.steps + 1):
                logits = self._logits(model, call, inputs, change)
                logits = logits if cropped else logits[crop[: logits.ndim - 1]]
                if outputs is None:
                    outputs = as_array(logits[..., :FEW]).copy()
                    bad = bad[:1] if bad and not _is_finite(logits) else []
                if (loss := _mean_loss(logits, batch, crop)) is None:
                    break
                del logits  # as a training loop does, before the backward pass
                losses.append(loss.item())
                if step < change.steps:
                    _update(loss, optimizers)
        assert outputs is not None
        return Outcome(outputs=outputs, losses=losses, bad_module="".join(bad))

    def _inputs(
        self, model: nn.Module, call: Call, change: Change, crop: tuple[slice, slice]
    ) -> tuple[dict[str, Any], bool]:
        """And whether they are cropped. Inputs of an unknown layout are run whole."""
        inputs = dict(call.inputs)
        if is_transformers(model):
            inputs |= {name: None for name in FOR_THE_LOSS if name in call.positional}
            inputs = {n: v for n, v in inputs.items() if n not in FOR_THE_LOSS or v is None}
        if call.ids is None:
            return inputs, False
        if change.ids is not None:
            inputs[call.ids_name] = torch.as_tensor(change.ids).to(call.ids)
        rows, length = call.ids.shape
        parts = dict(inputs)
        for name, value in inputs.items():
            if not isinstance(value, torch.Tensor) or not value.ndim:
                continue
            own = crop[0] if len(value) == rows else slice(None)
            if value.shape in ((rows, length), (1, length)):
                parts[name] = value[own, crop[1]].clone()
            elif value.ndim == 4 and value.shape[2:] == (length, length):
                parts[name] = value[own, :, crop[1], crop[1]].clone()
            elif value.shape == (rows,):
                parts[name] = value[own].clone()
            else:
                return inputs, False
        return parts, True

    def _stand_ins(self, model: nn.Module, change: Change) -> dict[int, torch.Tensor]:
        if change.from_start and self._start is None:
            raise Unable("there was no room to keep the weights that the run began with")
        start = self._start if change.from_start and self._start else {}
        replaced = [
            weight
            for weight in model.parameters()
            if id(weight) in start
            or (change.steps and weight.requires_grad)
            or (change.float32 and weight.dtype in (torch.float16, torch.bfloat16))
        ]
        trained = [weight for weight in replaced if weight.requires_grad and change.steps]
        sandbox.require_room(
            sandbox.size_of(replaced) + 3 * sandbox.size_of(trained), device_of(model)
        )
        return {
            id(weight): nn.Parameter(
                start.get(id(weight), weight.detach()).to(
                    weight.device, torch.float32 if change.float32 else weight.dtype, copy=True
                ),
                weight.requires_grad,
            )
            for weight in replaced
        }

    def _fresh_optimizers(self, weights: dict[int, torch.Tensor], lr: float) -> list[Optimizer]:
        trained = {key: weight for key, weight in weights.items() if weight.requires_grad}
        if self.shards:
            trained = self.shards.by_shard(trained)
        fresh = [sandbox.optimizer_like(each, trained) for each in self.optimizers]
        if not (groups := [group for each in fresh for group in each.param_groups]):
            raise Unable("no optimiser was seen")
        rates = [float(group.get("initial_lr", group["lr"]) or 0) for group in groups]
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = lr * rate / max(rates) if max(rates) else lr
        return fresh

    def _logits(
        self, model: nn.Module, call: Call, inputs: dict[str, Any], change: Change
    ) -> torch.Tensor:
        # accelerate keeps the forward method that it wrapped in autocast.
        plain = change.float32 and vars(model).get("_original_forward")
        forward = plain or model.forward
        args = [inputs[name] for name in call.positional]
        kwargs = {name: value for name, value in inputs.items() if name not in call.positional}
        dtype = call.autocast or (self.shards.arithmetic if self.shards else None)
        mixed = dtype is not None and not change.float32
        with torch.autocast(device_of(model).type, dtype, mixed, cache_enabled=False):
            logits = logits_of(forward(*args, **kwargs))
        if logits is None:
            raise Unable("the model returns no logits")
        if logits.ndim == 3 and call.ids is not None and self.setup.task == "next-token":
            return logits[:, -inputs[call.ids_name].shape[1] :]  # after any virtual tokens
        return logits


def _float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _set_modes(model: nn.Module, change: Change) -> None:
    for module in model.modules():
        module.training = change.training and not isinstance(module, nn.Dropout)


def _mean_loss(
    logits: torch.Tensor, batch: Batch, crop: tuple[slice, slice]
) -> torch.Tensor | None:
    if batch.labels is None or batch.labels.dtype.kind not in "iu":
        return None
    labels = torch.as_tensor(batch.labels[crop[: batch.labels.ndim]]).to(logits.device, torch.long)
    used = labels != IGNORED
    if labels.shape != logits.shape[:-1] or not used.any():
        return None
    if labels[used].min() < 0 or labels.max() >= logits.shape[-1]:
        return None
    pieces = pieces_of(logits.reshape(-1, logits.shape[-1]), labels.flatten(), used.flatten())
    losses = [
        nn.functional.cross_entropy(as_logits(piece[kept]).float(), own[kept], reduction="none")
        for piece, own, kept in zip(*pieces, strict=True)
        if kept.any()
    ]
    return torch.cat(losses).mean()


def _is_finite(tensor: torch.Tensor) -> bool:
    """Without the copies that `isfinite` makes of a tensor."""
    plain = tensor.is_floating_point() and tensor.numel()
    return bool((torch.stack(tensor.detach().aminmax()) if plain else tensor).isfinite().all())


def _update(loss: torch.Tensor, optimizers: list[Optimizer]) -> None:
    if not loss.requires_grad:
        raise Unable("the loss does not depend on any trained tensor")
    loss.backward()
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise Unable("its optimiser runs the model itself")
        optimizer.step()
        optimizer.zero_grad()


@contextmanager
def _tracing(model: nn.Module) -> Iterator[list[str]]:
    """The modules whose output is not finite, in the order in which they finish."""
    bad: list[str] = []

    def hook_for(name: str) -> Any:
        def hook(module: nn.Module, args: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple | list) and output else output
            if not bad and isinstance(first, torch.Tensor) and not _is_finite(first):
                bad.append(name)

        return hook

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.callback(module.register_forward_hook(hook_for(name)).remove)
        yield bad
