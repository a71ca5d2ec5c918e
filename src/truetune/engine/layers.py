"""How each decoder layer runs: as it is, compiled, or recomputed in the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from truetune.engine.attention import Rectangle
from truetune.engine.flash import Segments

# Padding products needs benchmarks at compile time, and the shapes here are aligned already.
COMPILER_OPTIONS: dict[str, Any] = {"shape_padding": False}


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, options=COMPILER_OPTIONS)


def compiler_limits() -> AbstractContextManager[Any]:
    """Every model in a process shares the compiled functions, and each adds a few variants."""
    return torch._dynamo.config.patch(recompile_limit=64, specialize_float=True)


def vary(tensor: Tensor, *dims: int) -> None:
    """Has the compiler treat these sizes, and no others, as changing."""
    for dim in range(tensor.dim()):
        (torch._dynamo.maybe_mark_dynamic if dim in dims else torch._dynamo.mark_static)(
            tensor, dim
        )


def _run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _run_compiled(layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        hidden.requires_grad_()  # or the first layer would be compiled on its own
    for leaf in tree_leaves((hidden, args, kwargs)):
        if isinstance(leaf, Tensor) and leaf.shape[:2] == hidden.shape[:2]:
            vary(leaf, 1)
        elif isinstance(leaf, Segments):
            for tensor in (leaf.keys, leaf.query_bounds, leaf.key_bounds):
                vary(tensor, 0)
        elif isinstance(leaf, Rectangle):
            vary(leaf.cells, 0, 1)
    return compiled(_run)(layer, hidden, *args, **kwargs)


def _run_twice(run: Callable[..., Any], random: bool, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(run, **kwargs), *args, use_reentrant=False, preserve_rng_state=random)


def layer_forwards(
    layers: Sequence[nn.Module], *, compiling: bool, checkpointed: int, random: bool
) -> dict[nn.Module, Callable[..., Any]]:
    """The first layers are checkpointed: by their turn the rest have freed their memory."""
    runs = [partial(_run_compiled if compiling else _run, layer) for layer in layers]
    runs[:checkpointed] = [partial(_run_twice, run, random) for run in runs[:checkpointed]]
    return dict(zip(layers, runs, strict=True))
