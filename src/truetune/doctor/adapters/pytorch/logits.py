"""What a loss trains, read from its gradient.

At a position with the target y and the weight w, a cross-entropy's gradient with respect to the
logits is w * (softmax - onehot(y)). So that gradient gives away the targets and their weights,
wherever and however the loss was written.
"""

import numpy as np
import torch

from truetune.doctor.evidence import IGNORED, Scores

CHUNK = 2**22
"""Logits at a time."""
CERTAIN = 1e-3
"""With less probability than this left for other tokens, a gradient may have rounded to zero."""
CLOSELY, ROUGHLY = 0.05, 0.5
"""Relative distances from a cross-entropy's gradient."""
SLIPS = (
    "applies a softmax to what are already probabilities",
    "takes raw logits for log-probabilities",
)


@torch.no_grad()
def read(
    logits: torch.Tensor, gradient: torch.Tensor | None, scale: float, declared: torch.Tensor | None
) -> tuple[np.ndarray | None, Scores | None]:
    """The labels that the loss really used, if the gradient tells, and their scores."""
    shape, width = logits.shape[:-1], logits.shape[-1]
    if declared is not None and (declared.shape != shape or declared.is_floating_point()):
        declared = None
    given = None if declared is None else declared.flatten().to(logits.device)
    pieces = logits.reshape(-1, width).split(max(CHUNK // width, 1))
    labels, weights = given, None
    if gradient is not None and gradient.any():
        slopes = gradient.reshape(-1, width).split(len(pieces[0]))
        found = map(_invert, pieces, slopes)
        targets, sizes, misfits, certain = map(torch.cat, zip(*found, strict=True))
        trained = sizes != 0
        if not sizes.isfinite().all():
            pass  # a loss scale overflowed
        elif (misfits[trained & ~certain] < CLOSELY).float().mean() > 0.9:
            labels = torch.where(trained, targets, IGNORED)
            labels = labels if given is None else torch.where(certain, given, labels)
            weights = torch.where(certain, torch.nan, sizes / scale)
        elif given is None and (misfits[trained] < ROUGHLY).float().mean() > 0.9:
            labels = torch.where(trained, targets, IGNORED)  # smoothed, or with a small extra term
    if labels is None or labels.max() >= width:
        return None, None

    def shaped(values: torch.Tensor) -> np.ndarray:
        return values.reshape(shape).cpu().numpy()

    scored = map(_score, pieces, labels.split(len(pieces[0])))
    losses, *slips = (shaped(torch.cat(each)) for each in zip(*scored, strict=True))
    return shaped(labels), Scores(
        losses=losses,
        weights=None if weights is None else shaped(weights),
        mistakes=dict(zip(SLIPS, slips, strict=True)),
    )


def _invert(logits: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each position's target and weight, and how far its gradient is from a cross-entropy's."""
    chances, gradient = logits.float().softmax(-1), gradient.float()
    certain = chances.amax(-1) > 1 - CERTAIN
    silent = gradient.amin(-1) >= 0
    targets = torch.where(certain & silent, chances.argmax(-1), gradient.argmin(-1))[:, None]
    rest = chances.scatter(-1, targets, 0)
    size = gradient.scatter(-1, targets, 0).abs().sum(-1)
    weights = size / rest.sum(-1).clamp_min(1e-30)
    expected = weights[:, None] * rest.scatter(-1, targets, -rest.sum(-1, keepdim=True))
    misfits = (gradient - expected).abs().sum(-1) / (2 * size).clamp_min(1e-30)
    # A loss that skips the softmax pulls on its target alone: no cross-entropy, but it has labels.
    weights = torch.where(size == 0, gradient.abs().amax(-1), weights)
    misfits = torch.where(size == 0, ROUGHLY / 2, misfits)
    return targets[:, 0], weights, misfits, certain & (silent | (rest.sum(-1) < CERTAIN))


def _score(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The true losses, then one set for each of `SLIPS`."""
    logits, places = logits.float(), labels.clamp_min(0)[:, None]
    ways = (logits.log_softmax(-1), logits.softmax(-1).log_softmax(-1), logits)
    return tuple(torch.where(labels >= 0, -way.gather(-1, places)[:, 0], 0) for way in ways)
