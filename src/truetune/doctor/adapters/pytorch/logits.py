"""What a loss trains, read from its gradient.

At a position with the target y and the weight w, a cross-entropy's gradient with respect to the
logits is w * (softmax - onehot(y)). So that gradient gives away the targets and their weights,
wherever and however the loss was written. Any other loss still shows which logits it pushes up.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from truetune.doctor.adapters.pytorch.detours import detour
from truetune.doctor.adapters.slips import SLIPS
from truetune.doctor.evidence import IGNORED, Pull, Scores

CHUNK = 2**22
"""Logits at a time."""
CERTAIN = 1e-3
"""With less probability than this left for other tokens, a gradient may have rounded to zero."""
CLOSELY, ROUGHLY = 0.05, 0.5
"""Relative distances from a cross-entropy's gradient."""
SINGLED = 0.7
"""The share of a position's upward pull that makes one logit its target."""
BALANCED, UNBALANCED = 0.02, 0.15
"""What is left of a gradient, summed along an axis. Along a softmax's nothing is."""


class Reading(NamedTuple):
    labels: np.ndarray | None = None
    """Those that the loss really used."""
    scores: Scores | None = None
    pull: Pull | None = None


@torch.no_grad()
def read(
    logits: torch.Tensor,
    gradient: torch.Tensor | None,
    scale: float,
    declared: torch.Tensor | None,
    ids: torch.Tensor,
) -> Reading:
    shape, width = logits.shape[:-1], logits.shape[-1]
    if declared is not None and (declared.shape != shape or declared.is_floating_point()):
        declared = None
    given = None if declared is None else declared.flatten().to(logits.device)
    (pieces,) = pieces_of(logits.reshape(-1, width))
    labels, weights, pull = given, None, None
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
        else:
            singled, pulled, across = _pull(gradient, slopes)
            pull = Pull(tokens=singled.reshape(shape).cpu().numpy(), across=across)
            if given is None and (misfits[trained] < ROUGHLY).float().mean() > 0.9 and not across:
                labels = torch.where(trained, targets, IGNORED)  # smoothed, or with a small extra
            elif shape == ids.shape:
                seen = _next_tokens(ids.to(logits.device), singled, pulled, slopes)
                if seen is not None:
                    labels = seen if given is None else torch.where(seen < 0, given, seen)
    if labels is None or labels.max() >= width:
        return Reading(pull=pull)

    def shaped(values: torch.Tensor) -> np.ndarray:
        return values.reshape(shape).cpu().numpy()

    scored = map(_score, map(as_logits, pieces), labels.split(len(pieces[0])))
    losses, *slips = (shaped(torch.cat(each)) for each in zip(*scored, strict=True))
    scores = Scores(
        losses=losses,
        weights=None if weights is None else shaped(weights),
        mistakes=dict(zip(SLIPS, slips, strict=True)),
    )
    return Reading(shaped(labels), scores, pull)


@torch.no_grad()
def read_detour(logits: torch.Tensor, gradient: torch.Tensor | None) -> str:
    def misfit(values: torch.Tensor, slopes: torch.Tensor) -> float:
        _, _, misfits, certain = _invert(values, slopes)
        return float(misfits[~certain].mean())

    return detour(logits, gradient, misfit) if gradient is not None and gradient.any() else ""


def pieces_of(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Each cut at the same rows, so that what is worked out from the first takes little memory."""
    rows = max(CHUNK // max(tensors[0].shape[1:].numel(), 1), 1)
    return [each.split(rows) for each in tensors]


def as_logits(outputs: torch.Tensor) -> torch.Tensor:
    """A model may end in a softmax of its own."""
    shares = outputs.min() >= 0 and (outputs.sum(-1, dtype=torch.float32) - 1).abs().max() < 0.01
    return outputs.float().clamp_min(1e-30).log() if shares else outputs


def _pull(
    gradient: torch.Tensor, slopes: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, torch.Tensor, str]:
    """Each position's one logit that is pushed up, whether any is, and `Pull.across`."""
    strong = 0.3 * gradient.amin().float()

    def measure(slope: torch.Tensor) -> tuple[torch.Tensor, ...]:
        slope = slope.float()
        up, spikes = slope.clamp_max(0), slope < strong
        counts = spikes.sum(-1), slope.count_nonzero(-1)
        return *up.min(-1), up.sum(-1), (up * spikes).sum(-1), slope.sum(-1), *counts

    measured = map(torch.cat, zip(*map(measure, slopes), strict=True))
    most, tokens, up, spiked, net, spikes, touched = measured
    singled = torch.where(most < SINGLED * up, tokens, IGNORED)
    total = (net - 2 * up).sum()
    # A loss that ranks rows by one token's logit has no softmax over the tokens, and needs none.
    if net.abs().sum() < UNBALANCED * total or len(tokens[up < 0].unique()) < 2:
        return singled, up < 0, ""
    for axis, name in enumerate(("rows", "positions")[: gradient.ndim - 1]):
        if gradient.sum(axis, dtype=torch.float32).abs_().sum() < BALANCED * total:
            return singled, up < 0, name
    few = spikes.sum() <= len(tokens) and spiked.sum() < 0.5 * up.sum()
    return singled, up < 0, "scattered" if few and touched.sum() > 8 * spikes.sum() else ""


def _next_tokens(
    ids: torch.Tensor, singled: torch.Tensor, pulled: torch.Tensor, slopes: tuple[torch.Tensor, ...]
) -> torch.Tensor | None:
    """The labels of a loss that pushes the next tokens all up, or all down."""
    following = ids.roll(-1, 1).flatten()
    if (singled == following)[pulled].float().mean() > 0.9:
        return singled
    lowered = torch.cat([slope.argmax(-1) for slope in slopes])
    if (lowered == following)[pulled].float().mean() > 0.9:
        return torch.where(pulled, lowered, IGNORED)
    return None


def _invert(logits: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each position's target and weight, and how far its gradient is from a cross-entropy's."""
    chances, gradient = logits.float().softmax(-1), gradient.float()
    certain = chances.amax(-1) > 1 - CERTAIN
    silent = gradient.amin(-1) >= 0
    targets = torch.where(certain & silent, chances.argmax(-1), gradient.argmin(-1))[:, None]
    rest = chances.scatter_(-1, targets, 0).sum(-1)
    size = gradient.scatter(-1, targets, 0).abs_().sum(-1)
    weights = size / rest.clamp_min(1e-30)
    expected = chances.scatter_(-1, targets, -rest[:, None]).mul_(weights[:, None])
    misfits = expected.sub_(gradient).abs_().sum(-1) / (2 * size).clamp_min(1e-30)
    # A loss that skips the softmax pulls on its target alone: no cross-entropy, but it has labels.
    weights = torch.where(size == 0, gradient.abs().amax(-1), weights)
    misfits = torch.where(size == 0, ROUGHLY / 2, misfits)
    return targets[:, 0], weights, misfits, certain & (silent | (rest < CERTAIN))


def _score(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The true losses, then one set for each of `SLIPS`."""
    logits, places = logits.float(), labels.clamp_min(0)[:, None]
    ways = chain([logits.log_softmax(-1)], (slip(torch, logits) for slip in SLIPS.values()))
    return tuple(torch.where(labels >= 0, -way.gather(-1, places)[:, 0], 0) for way in ways)
