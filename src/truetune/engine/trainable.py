"""Which of a model's own weights can learn from text."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truetune.engine.survey import few_tokens, is_routed


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def stacked_experts(model: nn.Module) -> int:
    """How many weights are in experts that share one tensor."""
    return sum(p.numel() for n, p in model.named_parameters() if p.dim() == 3 and "expert" in n)


def idle_layers(model: Any, names: list[str]) -> list[str]:
    """Those that run but whose values never reach the logits: an indexer, or a spare pooler."""
    taps: list[tuple[str, Tensor]] = []

    def tap(name: str, output: Tensor) -> Tensor:
        taps.append((name, torch.zeros_like(output, requires_grad=True)))
        return output + taps[-1][1]

    total = _logits(model, names, tap).sum()
    found = torch.autograd.grad(total, [x for _, x in taps], allow_unused=True) if taps else ()
    joined = [(name, g.any()) for (name, _), g in zip(taps, found, strict=True) if g is not None]
    zero = {name for name, _ in joined} - {name for name, moves in joined if moves}
    cut = {name for name, _ in taps} - {name for name, _ in joined}
    idle: set[str] = set()
    # Dead weights and kernels without a gradient are for the proof to report. NaN passes those.
    with torch.no_grad():
        for suspects in filter(None, (cut, zero)):
            if _logits(model, suspects, lambda _, output: output * torch.nan).isfinite().all():
                idle |= suspects
    return [name for name in names if name in idle]


def _logits(model: Any, names: Iterable[str], change: Callable[[str, Tensor], Tensor]) -> Tensor:
    """Of a few tokens, with the named modules' outputs changed."""
    with ExitStack() as hooks:
        for name in names:
            hook = partial(lambda name, _, __, output: change(name, output), name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        logits: Tensor = model(input_ids=few_tokens(model), use_cache=False).logits
    return logits


def freeze_unreached(model: Any, idle: list[str]) -> list[str]:
    """Freezes the `idle` layers, and what text never passes through, such as a vision tower."""
    model(input_ids=few_tokens(model), use_cache=False).logits.sum().backward()
    unreached = [
        name
        for name, parameter in trained(model).items()
        if (parameter.grad is None and not is_routed(name)) or name.rpartition(".")[0] in idle
    ]
    for name in unreached:
        model.get_parameter(name).requires_grad_(False)
    model.zero_grad()
    return unreached
