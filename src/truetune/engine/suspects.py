"""Finds where a non-finite number first appears."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from truetune.data.rows import Row
from truetune.engine.plain import PlainPath
from truetune.engine.trainable import trained

MOST_ROWS_NAMED = 5


def first_bad_module(
    plain: PlainPath, rows: Sequence[Row], weight: Tensor
) -> tuple[str, list[int]]:
    """Runs the rows one by one. Gives the module, and the numbers of the first rows at fault."""
    outputs: list[str] = []

    def inspect(name: str, module: nn.Module, args: Any, output: Any) -> None:
        tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        if not outputs and not all(tensor.detach().isfinite().all() for tensor in tensors):
            outputs.append(name or "the output")

    parameters = trained(plain.model)
    gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
    blamed: dict[int, str] = {}
    with ExitStack() as hooks:
        for name, module in plain.model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(inspect, name)))
        for row in rows:
            outputs.clear()
            torch._foreach_zero_(list(gradients.values()))
            plain.losses([row], weight)
            # A bad gradient flows backwards, so it starts at the last tensor that has it.
            bad = [name for name, gradient in gradients.items() if not gradient.isfinite().all()]
            if outputs or bad:
                blamed[row.number] = outputs[0] if outputs else f"the gradient of {bad[-1]}"
            if len(blamed) == MOST_ROWS_NAMED:
                break
    return next(iter(blamed.values()), ""), list(blamed)
