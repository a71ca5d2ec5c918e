"""Small stand-ins for large tensors, so that proofs never hold a second copy of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

SAMPLE = 512
DIRECTIONS = 8
"""A gradient is often nearly of rank one, and a single direction can all but miss it."""


def sample_stride(tensor: Tensor) -> int:
    return tensor.numel() // SAMPLE | 1  # an odd stride visits every column


def sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: sample_stride(tensor)]


def samples(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """A spread of each tensor's values."""
    return fetched({name: sample(tensor) for name, tensor in tensors.items()})


def projections(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each matrix times fixed random vectors, which keep relative errors as they are."""
    vectors: dict[int, Tensor] = {}
    projected = {}
    for name, tensor in tensors.items():
        # The longer side is kept: a few sums would give a noisy estimate.
        tall = tensor.mT if tensor.dim() > 1 and tensor.shape[-1] > tensor.shape[-2] else tensor
        if (width := tall.shape[-1] if tall.dim() > 1 else 0) and width not in vectors:
            generator = torch.Generator().manual_seed(width)
            vectors[width] = torch.randn(width, DIRECTIONS, generator=generator).to(tensor.device)
        projected[name] = (tall @ vectors[width].to(tall.dtype) if width else tall).flatten()
    return fetched(projected)


def fetched(vectors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """In one transfer."""
    if not vectors:
        return {}
    joined = torch.cat(list(vectors.values())).cpu().double().numpy()
    bounds = np.cumsum([len(vector) for vector in vectors.values()])[:-1]
    return dict(zip(vectors, np.split(joined, bounds), strict=True))
