"""torch code on JAX's arrays, by torchax, which is kept from changing torch for anyone else."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import Array

_overload_named = torch._ops.OpOverloadPacket.__getattr__


def _overload(packet: Any, name: str) -> Any:
    """torchax lists the overloads for named tensors, which torch 2.13 no longer has."""
    gone = "name" in name.lower() and not name.startswith("_") and name not in packet.overloads()
    return _overload_named(packet, packet.overloads()[0] if gone else name)


with ExitStack() as _importing:
    for _patch in (
        patch.object(torch._ops.OpOverloadPacket, "__getattr__", _overload),
        # These would make JAX the accelerator of all torch code in the process, for good.
        patch("torch.utils.rename_privateuse1_backend"),
        patch("torch._register_device_module"),
        patch("torch.backends.mha.set_fastpath_enabled"),
        patch.dict(os.environ),  # it turns on the runtime's telemetry
    ):
        _importing.enter_context(_patch)
    import torchax.decompositions
    from torchax.tensor import Environment, Tensor, View

# With no device of its own registered, torchax takes "meta" to mean its tensors.
Tensor.device = View.device = torch.device("meta")


class Bridge(Environment):
    """For one trace. Within it, torch's operators work on wrapped arrays."""

    def __init__(self, dtype: Any, key: Array, dropping: Array) -> None:
        """`dropping` is traced, so that one program serves with dropout and without."""
        super().__init__(torchax.config.Configuration())
        self.dtype, self._key, self._dropping, self._draws = dtype, key, dropping, count()
        # As torch's autocast does. torchax's own would round the rotary angles too.
        self.override_op_definition(F.linear, self.for_torch(self._linear))
        self.override_op_definition(torch.addmm, self.for_torch(self._addmm))
        self.override_op_definition(F.dropout, self.for_torch(self.dropout))
        self.override_op_definition(F.embedding, self.for_torch(_embedding))
        self.override_op_definition(torch.Tensor.unbind, self.for_torch(_unbind))  # it has none

    def _should_use_torchax_tensor(self, device: Any) -> bool:
        return str(device) == "meta"  # torchax's own answer is no once any operator has run

    def for_torch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.t2j_iso((args, kwargs))
            return self.j2t_iso(function(*args, **kwargs))

        return call

    def for_jax(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self.t2j_iso(function(*self.j2t_iso(args)))

    def dropout(self, x: Array, p: float, training: bool = True, fold: Any = 0, **_: Any) -> Array:
        """`fold` tells apart the turns of a loop that is traced once."""
        if not (p and training):
            return x
        key = jax.random.fold_in(jax.random.fold_in(self._key, next(self._draws)), fold)
        kept = 1 - p * self._dropping
        return jnp.where(jax.random.bernoulli(key, kept, x.shape), x / kept, 0).astype(x.dtype)

    def _linear(self, input: Array, weight: Array, bias: Array | None = None) -> Array:
        return self._addmm(bias, input, weight.T)

    def _addmm(self, bias: Array | None, x: Array, weight: Array) -> Array:
        product = x.astype(self.dtype) @ weight.astype(self.dtype)
        return product if bias is None else product + bias.astype(self.dtype)


def _embedding(
    input: Array, weight: Array, padding_idx: int | None = None, *_: Any, **__: Any
) -> Array:
    """torchax clears the padding row's gradient by index, which XLA gets wrong on a split table."""
    rows = weight[input]
    if padding_idx is None:
        return rows
    return jnp.where(input[..., None] == padding_idx, jax.lax.stop_gradient(rows), rows)


def _unbind(x: Array, dim: int = 0) -> tuple[Array, ...]:
    return jnp.unstack(x, axis=dim)


def host_array(tensor: torch.Tensor) -> np.ndarray:
    """A view of the tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.detach().numpy()
