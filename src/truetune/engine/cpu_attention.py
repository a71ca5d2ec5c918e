"""Tree attention from oneDNN's products, which on AMD processors beat SDPA's several times over.

As in a fused kernel, scores are float32 and never leave the product that makes them. oneDNN cannot
end a product with exp, but it can with a sigmoid, and far below zero the two are the same float. So
each query's scores get a bias that puts them there, which a softmax does not notice.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.engine.blocks import Blocks, Tile
from truetune.engine.machine import cpu_has_bf16
from truetune.engine.products import product, uses_onednn

SMALL = 2.0**-24
"""Up to here, a sigmoid is within float32's rounding of exp."""
DEPTH = 60
"""The furthest below zero that a query's highest score is put. exp underflows at 87."""
Rows = tuple[int, slice]
"""A key head, and some of its queries."""


def supports(device: torch.device) -> bool:
    """With AMX, SDPA has its own quick products."""
    return uses_onednn(device, torch.float32) and not torch.cpu._is_amx_tile_supported()


def attend(q: Tensor, k: Tensor, v: Tensor, tree: Blocks, scale: float, window: int) -> Tensor:
    """Takes and gives [nodes, heads, dim]."""
    native = q.dtype == torch.bfloat16 and cpu_has_bf16()
    dtype, group = q.dtype if native else torch.float32, q.shape[1] // k.shape[1]
    stacked = (q.to(dtype) * scale).unflatten(1, (-1, group))
    inputs = (x.transpose(0, 1).to(dtype).contiguous() for x in (stacked, k, v))
    with torch.autocast("cpu", enabled=False):
        out: Tensor = _Attention.apply(*inputs, tree.tiles(window, group, dtype))
    return out.transpose(0, 1).flatten(1, 2).to(q.dtype).contiguous()


class _Attention(torch.autograd.Function):
    """Keys and values are [key heads, nodes, dim], and queries [key heads, nodes, group, dim]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile]) -> Tensor:
        # A query always sees its own key, and seldom one that scores far higher.
        bias = -DEPTH - (q.float() * k[:, :, None]).sum(-1).flatten(1)
        # Where one key has nearly all the weight, the gradient is a small difference from the
        # output, and bf16's rounding of that would swamp it.
        queries, values = q.flatten(1, 2), v.float() if any(ctx.needs_input_grad) else v
        out, sums = _mixed(queries, k, values, bias, tiles)
        if (sums > SMALL).any():
            bias = -DEPTH - _highest(queries, k, tiles)
            out, sums = _mixed(queries, k, values, bias, tiles)
        ctx.save_for_backward(queries, k, v, out, bias - (sums / SMALL).log())
        ctx.tiles = tiles
        return out.to(q.dtype).unflatten(1, q.shape[1:3])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """With the saved bias, the weights are the softmax's chances times `SMALL`."""
        q, k, v, out, bias = ctx.saved_tensors
        d_mixed = (d_out / SMALL).contiguous().flatten(1, 2)
        # The softmax's gradient subtracts this, which rides in the product as more columns.
        mean = _in_parts((d_mixed * out).sum(-1, keepdim=True), q.dtype)
        d_wide = torch.cat([d_mixed, *mean], -1)
        dq, dk, dv = (torch.zeros(x.shape) for x in (q, k, v))
        wide = F.pad(v, (0, len(mean)), value=-1)
        for rows, tile, keys, values, weights in _weights(q, k, wide, bias, ctx.tiles):
            d_scores = torch.ops.mkldnn._linear_pointwise.binary(
                values, weights, d_wide[rows], None, "mul"
            )
            dq[rows].add_(_transposed_product(d_scores, keys))
            dk[rows[0]].index_add_(0, tile.keys, product(d_scores, q[rows]).float())
            dv[rows[0]].index_add_(0, tile.keys, product(weights, d_mixed[rows]).float())
        return dq.unflatten(1, d_out.shape[1:3]).to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None


def _in_parts(x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Tensors that add up to `x`. Float32's digits take three of bf16."""
    parts = []
    for _ in range(1 if dtype == x.dtype else 3):
        parts.append(x.to(dtype))
        x = x - parts[-1]
    return parts


def _weights(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, tiles: Sequence[Tile]
) -> Iterator[tuple[Rows, Tile, Tensor, Tensor, Tensor]]:
    """For each tile and key head: its keys, its values, and exp(score + bias), a row a key."""
    for tile in tiles:
        gathered = k.index_select(1, tile.keys), v.index_select(1, tile.keys)
        for head, (keys, values) in enumerate(zip(*gathered, strict=True)):
            rows = head, tile.queries
            weights = torch.ops.mkldnn._linear_pointwise(
                keys, q[rows], bias[rows], "sigmoid", [], ""
            )
            weights[tile.masked].mul_(tile.seen)
            yield rows, tile, keys, values, weights


def _mixed(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, tiles: Sequence[Tile]
) -> tuple[Tensor, Tensor]:
    """The output in float32, and each query's sum of weights."""
    # A sigmoid is finite whatever it is given, so a bias that is not must show in the sum.
    mixed, sums = torch.zeros(*bias.shape, v.shape[2]), 0 * bias
    # Larger values keep the products clear of subnormal floats, which some processors are slow on.
    for rows, _, _, values, weights in _weights(q, k, v / SMALL, bias, tiles):
        mixed[rows].add_(_transposed_product(weights := weights.to(v.dtype), values))
        sums[rows].add_(weights.sum(0, dtype=torch.float32))
    return mixed.div_(sums[..., None] / SMALL), sums


def _highest(q: Tensor, k: Tensor, tiles: Sequence[Tile]) -> Tensor:
    highest = torch.full(q.shape[:2], -torch.inf)
    for tile in tiles:
        for head, keys in enumerate(k.index_select(1, tile.keys).float()):
            scores = product(keys, q[head, tile.queries].float().T)
            scores[tile.masked].masked_fill_(tile.seen == 0, -torch.inf)
            highest[head, tile.queries].clamp_(min=scores.amax(0))
    return highest


def _transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. oneDNN copies a transposed left side, so that is the smaller one."""
    return product(b.T.contiguous(), a).T if a.dtype == torch.float32 else a.T @ b
