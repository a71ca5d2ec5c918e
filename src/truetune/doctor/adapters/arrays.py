"""What the Keras and JAX adapters share: names of types, and samples of sharded arrays."""

import math
from typing import Any

SAMPLE = 1024
FEW_OUTPUTS = 8
LAG = 16
"""Steps for which results stay on the device, so that the host seldom waits for it."""
MOST_PARKED = 2**28
"""Trained weights that may be copied to the host, for experiments from the run's start."""
PRECISIONS = {"float16": "fp16", "bfloat16": "bf16"}


def precision_of(dtype: object) -> str:
    return PRECISIONS.get(str(dtype), "fp32")


def sample(array: Any) -> Any:
    """Evenly spaced values. Slicing each axis, unlike flattening, gathers no whole array."""
    each = max(round(SAMPLE ** (1 / max(len(array.shape), 1))), 2)
    return array[tuple(slice(None, None, math.ceil(size / each) or 1) for size in array.shape)]
