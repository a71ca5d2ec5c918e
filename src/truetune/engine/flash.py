"""Tree attention by variable-length flash attention: each branch against its root-to-leaf keys.

The kernel aligns its causal mask to the end of a segment, which is where a branch's own keys are.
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


def segment_arrays(tree: Tree, size: Size, longest: int) -> list[Indices]:
    """For `tree.padded(size)`: the keys to gather, and the segments' bounds in queries and keys."""
    count = len(tree.ends)
    filler = size.nodes - count
    # Every query needs a segment, or its gradient is garbage.
    paths = np.split(np.arange(filler), range(longest, filler, longest)) if filler else []
    query_ends = [path[-1] + 1 for path in paths]
    for end in np.flatnonzero(tree.ends == np.arange(1, count + 1)) + 1:  # each leaf ends a branch
        paths.append(np.flatnonzero(tree.ends[:end] >= end) + filler)
        query_ends.append(end + filler)
    keys, spare = np.concatenate(paths), size.branches + -(-size.nodes // longest) - len(paths)
    return [
        np.pad(keys, (0, size.nodes + size.reread - len(keys)), constant_values=UNUSED),
        np.pad([0, *query_ends], (0, spare), "edge"),
        np.pad(np.cumsum([0, *map(len, paths)]), (0, spare), "edge"),
    ]


@dataclass(frozen=True)
class Segments:
    """A tree as flash attention reads it."""

    keys: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    longest: int

    @classmethod
    def of(cls, arrays: Tensor, size: Size, longest: int) -> "Segments":
        """`arrays` are the `segment_arrays`, end to end."""
        keys, bounds = arrays.tensor_split([size.nodes + size.reread])
        query_bounds, key_bounds = bounds.chunk(2)
        return cls(keys.clone(), query_bounds.int(), key_bounds.int(), longest)


def attend(q: Tensor, k: Tensor, v: Tensor, tree: Segments, scale: float, window: int) -> Tensor:
    """Takes and gives [nodes, heads, dim]. A window of 0 is none."""
    bounds = tree.query_bounds, tree.key_bounds
    out: Tensor = _forward(q, k, v, tree.keys, *bounds, tree.longest, scale, window)[0]
    return out


def _rule(scale: float, window: int) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


# These are the two calls behind torch's `varlen_attn`, which would keep the gathered keys for the
# backward pass. They can be many times the tree, so each operator gathers its own.
@torch.library.custom_op("truetune::tree_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    segments = query_bounds, key_bounds, longest, longest
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k[keys], v[keys], *segments, 0.0, not window, False, **_rule(scale, window)
    )
    return out.contiguous(), lse


@torch.library.custom_op("truetune::tree_attention_backward", mutates_args=())
def _backward(
    d_out: Tensor, saved: list[Tensor], longest: int, scale: float, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries and of the gathered keys and values."""
    out, lse, q, k, v, keys, query_bounds, key_bounds = saved
    segments = query_bounds, key_bounds, longest, longest
    no_dropout = 0.0, not window, q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        d_out, q, k[keys], v[keys], out, lse, *segments, *no_dropout, **_rule(scale, window)
    )
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@_forward.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(d_out: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    k, keys = saved[3], saved[5]
    gathered = (keys.shape[0], *k.shape[1:])
    return d_out.new_empty(d_out.shape), k.new_empty(gathered), k.new_empty(gathered)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    k, keys = saved[3], saved[5]
    dq, *gathered = _backward(d_out.contiguous(), saved, *ctx.settings)
    # Keys outside every segment have garbage gradients. A shared key's sum needs float32.
    used, nodes = (keys != UNUSED)[:, None, None], keys % k.shape[0]
    total = k.new_zeros(k.shape, dtype=torch.float32)
    dk, dv = (total.index_add(0, nodes, d.float().where(used, 0)).to(k.dtype) for d in gathered)
    return dq, dk, dv, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
