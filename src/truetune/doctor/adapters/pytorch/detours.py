"""What happened to the logits on their way to a cross-entropy, by the gradient that came back."""

from collections.abc import Callable

import torch

MOST_SCORES = 2**16
MOST_POSITIONS, WIDE_POSITIONS = 32, 8
"""The second for a large vocabulary, where each takes much memory and holds many logits."""
FEWEST_SIGNS = 4
"""Of each sign, among the values of the same outputs, before a pattern is no accident."""
Misfit = Callable[[torch.Tensor, torch.Tensor], float]
"""How far a gradient is from that of a cross-entropy of some logits."""


def detour(logits: torch.Tensor, gradient: torch.Tensor, misfit: Misfit) -> str:
    """A key of `checks.loss.DETOURS`, or nothing."""
    whole = logits.ndim == 2 and logits.numel() <= MOST_SCORES
    logits, gradient = logits.flatten(0, -2), gradient.flatten(0, -2)
    trained = few(gradient.any(-1), logits.shape[-1])
    values, slopes = logits[trained].float(), gradient[trained].float()
    plain, ascent = misfit(values, slopes), misfit(values, -slopes)

    def explains(inputs: torch.Tensor, pulls: torch.Tensor) -> bool:
        return 10 * (misfit(inputs, pulls) + 1e-5) < min(plain, ascent, 0.2)

    if _is_cut_at_zero(values, slopes) or (ends_in_a_relu(values) and plain < 0.05):
        return "relu"
    # Outputs that are never negative may be distances, which are rightly negated.
    if values.min() < 0 and explains(-values, -slopes):
        return "negated"
    if whole and len(logits) > 1:
        turns = (lambda x: x.reshape(x.shape[::-1]).T, lambda x: x.T.reshape(x.shape))
        if any(explains(turn(logits).float(), turn(gradient).float()) for turn in turns):
            return "reshaped"
    return ""


def few(trained: torch.Tensor, width: int) -> torch.Tensor:
    """The first of the positions that are marked."""
    count = MOST_POSITIONS if WIDE_POSITIONS * width <= MOST_SCORES else WIDE_POSITIONS
    return trained.flatten().nonzero()[:count, 0]


def _is_cut_at_zero(values: torch.Tensor, slopes: torch.Tensor) -> bool:
    positive = values > 0
    return _varies(positive) and bool(((slopes != 0) == positive).float().mean() > 0.99)


def ends_in_a_relu(values: torch.Tensor) -> bool:
    """A softmax too may round some of its outputs to zero."""
    shares = (values.sum(-1) - 1).abs().max() < 0.01
    return bool(values.min() == 0 and not shares) and _varies(values > 0)


def _varies(flags: torch.Tensor) -> bool:
    return bool(torch.minimum(flags.sum(0), (~flags).sum(0)).sum() >= FEWEST_SIGNS)
