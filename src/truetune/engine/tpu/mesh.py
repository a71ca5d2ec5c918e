"""JAX's devices as a data x model mesh, and where each tensor lies on it."""

import os
from collections.abc import Mapping
from math import prod
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from truetune.engine.survey import Survey
from truetune.findings import UsageError
from truetune.options import Options
from truetune.progress import Choice

DATA, MODEL = "data", "model"


def mesh_for(options: Options) -> Mesh:
    present = _devices()
    count, split = options.devices or len(present), options.tensor_parallel
    if count > len(present):
        more = ", or set JAX_NUM_CPU_DEVICES" if present[0].platform == "cpu" else ""
        raise UsageError(f"JAX finds {len(present)} of {count} devices. Lower --devices{more}.")
    if count % split:
        raise UsageError(f"--tensor-parallel {split} must divide the {count} devices.")
    return Mesh(np.array(present[:count]).reshape(-1, split), (DATA, MODEL))


def _devices() -> list[Any]:
    platform = "cpu" if os.environ.get("JAX_PLATFORMS") == "cpu" else "tpu"
    try:
        devices = jax.devices(platform)
    except RuntimeError as error:
        raise UsageError(
            f"JAX finds no TPU here ({str(error).splitlines()[0]}). On a TPU machine, install "
            "jax[tpu]. Elsewhere leave --device out, or set JAX_PLATFORMS=cpu to try this layout "
            "on virtual devices."
        ) from None
    if jax.process_count() > 1:
        raise UsageError("This TPU slice spans several hosts. Use a slice with one, such as v5e-8.")
    return devices


def is_virtual(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


def choices(options: Options) -> list[Choice]:
    mesh = mesh_for(options)
    if is_virtual(mesh):
        about = "JAX's virtual CPU devices stand in for a TPU, since JAX_PLATFORMS=cpu is set"
        precision = Choice("precision", "fp32", "16 bits are no faster on virtual devices")
    else:
        about = mesh.devices.flat[0].device_kind
        precision = Choice("precision", "bf16", "a TPU has bf16; trained weights stay float32")
    shape = f"a mesh of {mesh.shape[DATA]} (data) x {mesh.shape[MODEL]} (model)"
    return [
        Choice("device", "tpu", about),
        Choice("devices", mesh.size, shape),
        Choice("precision", options.precision, "as asked") if options.precision else precision,
        Choice("quantize", "none", "a TPU shards the model instead"),
        Choice("optimizer", "adamw", "the one that a TPU runs"),
    ]


def placed(mesh: Mesh, *axes: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*axes))


def placements(
    mesh: Mesh, model: Any, found: Survey, tensors: Mapping[str, Tensor], sharded: bool
) -> dict[str, NamedSharding]:
    """XLA computes the same under any placement; this one keeps the traffic low.

    The model axis splits the outputs of a block's first products and the inputs of its last, so
    that a block needs one reduction. The data axis splits the other side.
    """
    last = {name.rpartition(".")[0]: name for name in found.linears}.values()
    by_columns = {
        id(tensor)
        for name in found.linears
        for module in model.get_submodule(name).modules()
        if (name in last) != isinstance(module, Conv1D)  # which holds its weight transposed
        for tensor in module.parameters(recurse=False)
    }
    result = {}
    for name, tensor in tensors.items():
        dims = list(range(tensor.dim())) if tensor.dim() > 1 else []
        dims = dims[::-1] if id(tensor) in by_columns else dims
        axes: list[tuple[str, ...]] = [()] * tensor.dim()
        for axis, preferred in [(MODEL, dims), (DATA, dims[::-1] if sharded else [])]:
            for dim in preferred:
                if tensor.shape[dim] % prod(mesh.shape[a] for a in (*axes[dim], axis)) == 0:
                    axes[dim] += (axis,)
                    break
        result[name] = placed(mesh, *(each or None for each in axes))
    return result
