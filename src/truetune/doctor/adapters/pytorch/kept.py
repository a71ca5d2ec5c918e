"""A call's logits, kept until their gradient comes without adding to the run's peak of memory.

That peak is in the loss's backward pass, by when an unwatched run has freed its logits.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from truetune.doctor.adapters.pytorch.logits import pieces_of
from truetune.doctor.adapters.pytorch.sandbox import CPU, has_room, size_of

NEAREST = 256
"""Nodes of the graph, counted from the loss, among which its log-softmax is looked for."""
ROUNDING = 5e-5
"""Float32's, at logits of up to a few hundred."""


class Kept:
    def __init__(self, logits: torch.Tensor) -> None:
        self._shape, self._dtype, self._device = logits.shape, logits.dtype, logits.device
        self._own = logits.detach()
        """With a borrowed log-softmax, only the last position, which a loss may leave out."""
        self._borrowed: tuple[torch.Tensor, torch.Tensor] | None = None
        """The log-softmax, and what it took from each position's logits."""

    @torch.no_grad()
    def lighten(self, roots: Sequence[Any]) -> None:
        """Before their backward pass, which holds a log-softmax of the logits anyway."""
        if self._borrowed or self._own.ndim != 3:
            return
        for saved in _log_softmaxes(roots):
            if borrowed := _borrow(self._own, saved):
                self._borrowed, self._own = borrowed, self._own[:, -1:].clone()
                return
        size = 4 * size_of([self._own])
        if not has_room(size, self._device) and has_room(size, CPU):
            self._own = self._own.cpu()

    @torch.no_grad()
    def take(self) -> torch.Tensor:
        """Once only."""
        own, borrowed = self._own.to(self._device), self._borrowed
        self._own, self._borrowed = torch.empty(0), None
        if not borrowed:
            return own
        logits = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        logits[:, -1:] = own
        for piece, log, offset in _pieces(logits, *borrowed):
            torch.add(log, offset, out=piece)
        return logits


def _log_softmaxes(roots: Sequence[Any]) -> Iterator[torch.Tensor]:
    nodes = [root.grad_fn for root in roots if getattr(root, "grad_fn", None)]
    for node in nodes:
        # An unpacking hook, as in offloading, may expect to be called once.
        if node.name() == "LogSoftmaxBackward0" and not node._raw_saved_result.unpack_hook:
            with suppress(RuntimeError):  # an earlier pass has freed it
                yield node._saved_result.detach()
        if len(nodes) < NEAREST:
            nodes += [each for each, _ in node.next_functions if each and each not in nodes]


def _borrow(logits: torch.Tensor, saved: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """If `saved` gives the logits back, but for float32's rounding."""
    rows, length, width = logits.shape
    if saved.ndim == 3 and saved.shape[-1] != width:
        saved = saved.mT
    if saved.shape[:-1].numel() not in (rows * length, rows * (length - 1)) or not saved.numel():
        return None
    # That rounding would swamp the small ones among probabilities.
    if (saved.shape[-1], saved.device) != (width, logits.device) or not logits.amin() < 0:
        return None
    saved = saved.reshape(rows, -1, width)
    offsets = logits[:, : saved.shape[1]].amax(-1, True).float() - saved.amax(-1, True)
    gaps = ((log + offset).sub_(own).abs_() for own, log, offset in _pieces(logits, saved, offsets))
    return (saved, offsets) if all(gap.amax() < ROUNDING for gap in gaps) else None


def _pieces(
    logits: torch.Tensor, saved: torch.Tensor, offsets: torch.Tensor
) -> Iterator[tuple[torch.Tensor, ...]]:
    for row in zip(logits[:, : saved.shape[1]], saved, offsets, strict=True):
        yield from zip(*pieces_of(*row), strict=True)
