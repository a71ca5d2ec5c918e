"""Tree attention by the Triton kernels: which tiles hold work, and the differentiable operator."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Tiling:
    """A program owns `outer` nodes and meets the others `inner` at a time."""

    outer: int
    inner: int
    warps: int
    stages: int


def supports(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
        and head_dim % 8 == 0
        and head_dim <= 256
        and find_spec("triton") is not None
    )


def tilings(device: torch.device, head_dim: int) -> tuple[Tiling, Tiling]:
    """For the forward and the backward pass."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    if hopper and head_dim <= 128:
        return Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)
    # These fit the 99 KiB of shared memory that consumer cards have.
    if head_dim <= 128:
        return Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)
    return Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1)


def tile_tables(ends: Tensor, positions: Tensor, window: int, head_dim: int) -> list[Tensor]:
    """For the forward pass, the queries' gradient and the keys' gradient."""
    forward, backward = tilings(ends.device, head_dim)
    by_key = _classify(ends, positions, window, backward.inner, backward.outer).T
    return [
        _listed(_classify(ends, positions, window, forward.outer, forward.inner)),
        _listed(_classify(ends, positions, window, backward.outer, backward.inner)),
        _listed(by_key),
    ]


def _classify(ends: Tensor, positions: Tensor, window: int, queries: int, keys: int) -> Tensor:
    """Each tile of queries by keys: 0 needs a mask, 1 is all visible, 2 holds nothing."""

    def extremes(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
        low, high = F.pad(values, (0, -len(values) % size)).view(-1, size).aminmax(dim=1)
        return low, high

    first_query = torch.arange(0, len(ends), queries, device=ends.device)[:, None]
    first_key = torch.arange(0, len(ends), keys, device=ends.device)
    least_end, greatest_end = extremes(ends, keys)
    some = (first_key < first_query + queries) & (first_query < greatest_end)
    every = (first_key + keys <= first_query + 1) & (first_query + queries <= least_end)
    if window:
        query_low, query_high = extremes(positions, queries)
        key_low, key_high = extremes(positions, keys)
        some &= query_low[:, None] - key_high < window
        every &= query_high[:, None] - key_low < window
    return torch.where(some, every.int(), 2)


def _listed(kinds: Tensor) -> Tensor:
    """Rows of: block, masked tiles, all tiles, the tiles. The busiest row starts first.

    Flat, because the compiler would specialise on a table of one row.
    """
    work, block = (kinds < 2).sum(1, keepdim=True).sort(dim=0, descending=True, stable=True)
    kinds = kinds[block[:, 0]]
    masked = (kinds == 0).sum(1, keepdim=True)
    return torch.cat([block, masked, work, kinds.argsort(dim=1, stable=True)], 1).int().flatten()


def _padded_dim(q: Tensor) -> int:
    return max(16, 1 << math.ceil(math.log2(q.shape[2])))


def _tiles_of(rows: int, *tensors: Tensor) -> list[Any]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return [TensorDescriptor.from_tensor(x, [rows, 1, _padded_dim(x)]) for x in tensors]


def _constants(
    q: Tensor, k: Tensor, scale: float, cap: float, window: int, tiling: Tiling
) -> dict[str, Any]:
    return {
        "GROUP": q.shape[1] // k.shape[1],
        "DIM": _padded_dim(q),
        "SCALE": scale,
        "CAP": cap,
        "WINDOW": window,
        "OUTER": tiling.outer,
        "INNER": tiling.inner,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def _forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("truetune::tree_attention", mutates_args=())
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    ends: Tensor,
    positions: Tensor,
    tables: list[Tensor],
    scale: float,
    cap: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Takes and gives [nodes, heads, dim]. A cap or window of 0 is none."""
    from truetune.engine.tree_kernels import forward

    tiling = tilings(q.device, q.shape[2])[0]
    blocks = math.ceil(len(q) / tiling.outer)
    out, lse = _forward_outputs(q)
    forward[q.shape[1], blocks](
        *_tiles_of(tiling.outer, q),
        *_tiles_of(tiling.inner, k, v),
        *_tiles_of(tiling.outer, out),
        *(lse, sinks, ends, positions, tables[0], len(tables[0]) // blocks, len(q)),
        **_constants(q, k, scale, cap, window, tiling),
    )
    return out, lse


@torch.library.custom_op("truetune::tree_attention_backward", mutates_args=())
def _attend_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    lse: Tensor,
    delta: Tensor,
    ends: Tensor,
    positions: Tensor,
    tables: list[Tensor],
    scale: float,
    cap: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    from truetune.engine.tree_kernels import backward

    tiling = tilings(q.device, q.shape[2])[1]
    blocks = math.ceil(len(q) / tiling.outer)
    gradients = _backward_outputs(q, k, v)
    backward[(blocks * (q.shape[1] + k.shape[1]),)](
        *_tiles_of(tiling.outer, q, k, v, d_out),
        *_tiles_of(tiling.inner, q, k, v, d_out),
        *_tiles_of(tiling.outer, *gradients),
        *(lse, delta, ends, positions, *tables[1:], len(tables[1]) // blocks, blocks, len(q)),
        HEADS=q.shape[1],
        **_constants(q, k, scale, cap, window, tiling),
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, tables, scale, cap, window = inputs
    ctx.save_for_backward(*output, *tensors, *tables)
    ctx.settings = scale, cap, window


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    out, lse, q, k, v, sinks, ends, positions, *tables = ctx.saved_tensors
    delta = (out.float() * d_out.float()).sum(-1).T.contiguous()
    gradients = _attend_backward(
        q, k, v, d_out.contiguous(), lse, delta, ends, positions, tables, *ctx.settings
    )
    d_sinks = None
    if sinks is not None:
        d_sinks = -((sinks[:, None] - lse * math.log(2)).exp() * delta).sum(1).to(sinks.dtype)
    return *gradients, d_sinks, None, None, [None] * len(tables), None, None, None


attend.register_fake(_forward_outputs)
_attend_backward.register_fake(_backward_outputs)
attend.register_autograd(_differentiate, setup_context=_save)
