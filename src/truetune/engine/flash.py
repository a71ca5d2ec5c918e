"""Tree attention by variable-length flash attention: each branch against its root-to-leaf keys.

The kernel aligns its causal mask to the end of a segment, which is where a branch's own keys are.
The trunk, which all branches start with, may be left out of their keys. A second call then reads
it once for all of them, and the two results are joined by the sizes of their softmax sums.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.engine.tree import Indices, Size, Tree

UNUSED = -1


def supports(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
        and head_dim % 8 == 0
        and head_dim <= 256
    )


def segment_arrays(tree: Tree, size: Size, longest: int, trunk_apart: bool) -> list[Indices]:
    """For `tree.padded(size)`: the keys to gather, the segments' bounds, and the trunk's."""
    count = len(tree.ends)
    filler, trunk = size.nodes - count, tree.trunk if trunk_apart else 0
    # Every query needs a segment, or its gradient is garbage.
    paths = np.split(np.arange(filler), range(longest, filler, longest)) if filler else []
    if trunk:
        paths.append(np.arange(trunk) + filler)
    for end in np.flatnonzero(tree.ends == np.arange(1, count + 1)) + 1:  # each leaf ends a branch
        paths.append(np.flatnonzero(tree.ends[trunk:end] >= end) + trunk + filler)
    keys, spare = np.concatenate(paths), size.branches + 1 + -(-size.nodes // longest) - len(paths)
    return [
        np.pad(keys, (0, size.nodes + size.reread - len(keys)), constant_values=UNUSED),
        np.pad([0, *(path[-1] + 1 for path in paths)], (0, spare), "edge"),
        np.pad(np.cumsum([0, *map(len, paths)]), (0, spare), "edge"),
        np.array([filler, filler + trunk, size.nodes] if trunk else [0, 0, 0]),
    ]


@dataclass(frozen=True)
class Segments:
    """A tree as flash attention reads it."""

    keys: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    trunk: tuple[Tensor, ...]
    """If it is read apart: the bounds of the queries after it, and of its own keys."""
    longest: int

    @classmethod
    def of(cls, arrays: Tensor, size: Size, longest: int, trunk_apart: bool) -> "Segments":
        """`arrays` are the `segment_arrays`, end to end."""
        keys, bounds, edges = arrays.tensor_split([size.nodes + size.reread, -3])
        query_bounds, key_bounds = bounds.chunk(2)
        trunk = (edges[1:].int(), edges[:2].int()) if trunk_apart else ()
        return cls(keys.clone(), query_bounds.int(), key_bounds.int(), trunk, longest)


def attend(q: Tensor, k: Tensor, v: Tensor, tree: Segments, scale: float, window: int) -> Tensor:
    """Takes and gives [nodes, heads, dim]. A window of 0 is none."""
    if tree.trunk and 0 < window < tree.longest:
        raise ValueError("a trunk that is read apart cannot have a window")
    own = tree.keys, tree.query_bounds, tree.key_bounds
    out: Tensor = _Attention.apply(q, k, v, tree.longest, scale, window, *own, *tree.trunk)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, longest: int, scale: float, window: int,
        keys: Tensor, *bounds: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.settings = longest, scale, window
        out: Tensor
        out, lse = _forward(q, k, v, keys, *bounds[:2], *ctx.settings)
        if trunk := bounds[2:]:
            trunk_out, trunk_lse = _forward(q, k, v, None, *trunk, *ctx.settings)
            trunk_lse = _within(trunk[0], trunk_lse.T, -torch.inf).T
            lse = torch.logaddexp(lse, trunk_lse).contiguous()
            share = (trunk_lse - lse).exp().T[..., None]
            joined = out + share * (_within(trunk[0], trunk_out).float() - out)
            # torch 2.11's compiler drops the gradient of a result that a cast leaves as it is.
            out = joined.to(out.dtype, copy=True)
        ctx.save_for_backward(out, lse, q, k, v, keys, *bounds)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Given the joined output and sums, each call finds its own keys' part of the gradient."""
        out, lse, q, k, v, keys, *bounds = ctx.saved_tensors
        known = d_out.contiguous(), out, lse, q, k, v
        dq, *gathered = _backward(*known, keys, *bounds[:2], *ctx.settings)
        # A shared key's sum needs float32.
        total, nodes = k.new_zeros(k.shape, dtype=torch.float32), keys % len(k)
        dk, dv = (total.index_add(0, nodes, _within(bounds[1], d).float()) for d in gathered)
        if trunk := bounds[2:]:
            trunk_dq, trunk_dk, trunk_dv = _backward(*known, None, *trunk, *ctx.settings)
            dq = dq + _within(trunk[0], trunk_dq)
            dk, dv = dk + _within(trunk[1], trunk_dk), dv + _within(trunk[1], trunk_dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), *[None] * (4 + len(bounds))


def _within(bounds: Tensor, values: Tensor, otherwise: float = 0) -> Tensor:
    """The kernels leave garbage in the rows that no segment covers."""
    rows = torch.arange(len(values), device=values.device).view(-1, *[1] * (values.dim() - 1))
    return values.where((bounds[0] <= rows) & (rows < bounds[-1]), otherwise)


def _rule(keys: Tensor | None, scale: float, window: int) -> tuple[bool, dict[str, Any]]:
    """Whether the mask is plainly causal, and the rest of it. All of a trunk is seen."""
    left, right = (-1, -1) if keys is None else (window - 1, 0)
    rest = {"scale": scale, "window_size_left": left, "window_size_right": right}
    return (left, right) == (-1, 0), rest


def _gathered(q: Tensor, k: Tensor, v: Tensor, keys: Tensor | None) -> tuple[Tensor, ...]:
    return (q, k, v) if keys is None else (q, k[keys], v[keys])


# These are the two calls behind torch's `varlen_attn`, which would keep the gathered keys for the
# backward pass. They can be many times the tree, so each operator gathers its own.
@torch.library.custom_op("truetune::tree_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor | None,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's sum. Without `keys`, it reads the trunk."""
    segments = query_bounds, key_bounds, len(q) if keys is None else longest, longest
    causal, rule = _rule(keys, scale, window)
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *_gathered(q, k, v, keys), *segments, 0.0, causal, False, **rule
    )
    return out.contiguous(), lse


@torch.library.custom_op("truetune::tree_attention_backward", mutates_args=())
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor | None,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries and of the gathered keys and values."""
    segments = query_bounds, key_bounds, len(q) if keys is None else longest, longest
    causal, rule = _rule(keys, scale, window)
    no_dropout = 0.0, causal, q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        d_out, *_gathered(q, k, v, keys), out, lse, *segments, *no_dropout, **rule
    )
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@_forward.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in _gathered(*inputs[3:7]))
