"""Takes a model off the shelf a layer at a time, and leaves each device only its share."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from truetune.engine.loading import unwrapped
from truetune.engine.machine import Machine
from truetune.engine.mesh.grid import Grid, most
from truetune.engine.mesh.shelf import Shelf, layers_of
from truetune.engine.mesh.spread import Cut, Spread
from truetune.engine.mesh.tensor_parallel import Splitter, refusal
from truetune.engine.survey import few_tokens
from truetune.findings import UsageError
from truetune.options import Options

SPLIT_TOLERANCE = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}
"""Of a split layer's output, relative to what the whole layer adds to its input."""

Call = tuple[tuple[Any, ...], dict[str, Any]]


def shard(
    wrapped: Any, shelf: Shelf, options: Options, machine: Machine, grid: Grid
) -> tuple[Spread, set[str]]:
    """How each parameter is cut, and those that have only a part of their gradient."""
    model = unwrapped(wrapped)
    if not (layers := layers_of(model)):
        raise UsageError("This model has no layers that can be sharded. Pass --shard off.")
    splitter = Splitter.of(model.config, grid.tensor) if grid.tensor.size() > 1 else None
    model.eval()
    calls = _calls(model, machine) if splitter else {}
    # Under autocast alone, the backward pass would keep a 16-bit copy of every layer.
    casts = options.method == "full" and machine.precision != "fp32"
    policy = MixedPrecisionPolicy(machine.dtype, torch.float32, cast_forward_inputs=False)
    names = {parameter: name for name, parameter in wrapped.named_parameters()}
    for layer in layers:
        wholes = set(layer.parameters())
        shelf.fill(layer)
        if splitter and layer in calls:
            _split_and_prove(layer, splitter, calls[layer], machine)
        if options.shard == "on":
            _fully_shard(layer, grid, **{"mp_policy": policy} if casts else {})
        for replaced in wholes.difference(layer.parameters()):
            replaced.data = replaced.new_empty(0)  # it is still a key here and on the shelf
    if options.shard == "on":
        # The output head works after the model's own forward pass, and needs its weights still.
        _fully_shard(model, grid, reshard_after_forward=False)
        _calls(model, machine)  # FSDP may move its shards when it first runs
        model.reshard()
    model.train()

    spread, copied = Spread(), splitter.copied if splitter else set()
    for parameter, cut in splitter.cuts.items() if splitter else ():
        spread.cuts[names[parameter]].append(cut)
    for name, parameter in wrapped.named_parameters():
        if isinstance(parameter, DTensor):
            spread.cuts[name].append(Cut(grid.data, 0, parameter.shape))
    return spread, {names[parameter] for parameter in copied}


def _fully_shard(module: nn.Module, grid: Grid, **settings: Any) -> None:
    unit = fully_shard(module, mesh=grid.data, **settings)
    # The loss is already divided by the whole step's targets, so gradients are summed.
    unit.set_gradient_divide_factor(1)
    unit.set_force_sum_reduction_for_comms(True)


@torch.no_grad()
def _calls(model: Any, machine: Machine) -> dict[nn.Module, Call]:
    """Runs a few tokens, and gives the arguments of each layer that they pass through."""
    calls: dict[nn.Module, Call] = {}

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[layer] = args, kwargs

    with ExitStack() as hooks, machine.autocast():
        for layer in layers_of(model):
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        model(input_ids=few_tokens(model), use_cache=False)
    return calls


@torch.no_grad()
def _split_and_prove(layer: nn.Module, splitter: Splitter, call: Call, machine: Machine) -> None:
    """The later proofs see only the split model, so each layer is compared while it is whole."""

    def output() -> Tensor:
        with machine.autocast():
            first: Tensor = tree_leaves(layer(*call[0], **call[1]))[0]
        return first.float()

    whole = output()
    splitter.split(layer)
    try:
        gap = float((output() - whole).norm() / (whole - tree_leaves(call)[0]).norm())
    except RuntimeError as error:
        raise refusal(f"a split layer fails ({str(error).splitlines()[0]})") from None
    if most(gap > SPLIT_TOLERANCE[machine.precision]):
        raise refusal(f"a split layer's output differs from the whole one's by {gap:.1%}")
