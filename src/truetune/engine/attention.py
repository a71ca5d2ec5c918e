"""Attention over a prefix tree, registered with transformers, and its form for any device."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from truetune.engine import cpu_attention, flash
from truetune.engine.blocks import Block, Blocks, Chain

# transformers treats any name with "flash" in it as its own.
NAME = "truetune_tree"


@dataclass(frozen=True)
class Rectangle:
    """Rows of one width, end to end, for which SDPA has its quickest kernels."""

    cells: Tensor
    """Only its shape is read: the compiler lets a tensor's sizes vary."""


Structure = Blocks | flash.Segments | Rectangle


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    tree: Structure,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """A registered function gets no mask, so the window, the cap and the sinks are applied here."""
    # Rotary embeddings in float32 leave queries and keys wider than the values.
    q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale, window = scaling or q.shape[-1] ** -0.5, sliding_window or 0
    if isinstance(tree, flash.Segments):
        out = flash.attend(q, k, v, tree, scale, window)
    elif isinstance(tree, Rectangle):
        out = _by_rows(q, k, v, tree, scale, window)
    else:
        out = _by_blocks(q, k, v, s_aux, tree, dropout, scale, softcap or 0, window)
    return out[None], None


AttentionInterface.register(NAME, tree_attention)


def _by_rows(q: Tensor, k: Tensor, v: Tensor, rows: Rectangle, scale: float, window: int) -> Tensor:
    if 0 < window < rows.cells.shape[1]:
        raise ValueError("padded rows cannot have a window")
    q, k, v = (x.unflatten(0, rows.cells.shape) for x in (q, k, v))
    return _causal(q, k, v, scale).flatten(0, 1)


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Takes and gives [rows, tokens, heads, dim]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


@torch.compiler.disable
def _by_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    tree: Blocks,
    dropout: float,
    scale: float,
    cap: float,
    window: int,
) -> Tensor:
    group, plain = q.shape[1] // k.shape[1], not (cap or dropout) and sinks is None
    if plain and tree.may_use_onednn and cpu_attention.supports(q.device):
        return cpu_attention.attend(q, k, v, tree, scale, window)

    def attend(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Tensor:
        keys, seen = block.keys, block.seen().repeat(group, 1)
        # Heads that share a key head are stacked as more queries, so no key is repeated.
        stacked = q.transpose(0, 1).reshape(1, k.shape[1], group * len(q), -1)
        k, v = (x.index_select(0, keys).transpose(0, 1)[None] for x in (k, v))
        if cap or sinks is not None:
            scores = (stacked @ k.mT).float() * scale
            scores = (cap * torch.tanh(scores / cap) if cap else scores).where(seen, -torch.inf)
            if sinks is not None:
                column = sinks.repeat_interleave(len(q)).view(*scores.shape[:-1], 1)
                scores = torch.cat([scores, column], -1)
            out = F.dropout(scores.softmax(-1)[..., : len(keys)], dropout).to(v.dtype) @ v
        else:
            out = F.scaled_dot_product_attention(stacked, k, v, seen, dropout, scale=scale)
        return out.reshape(q.shape[1], len(q), -1).transpose(0, 1)

    # Gathered keys can be many times the tree, so the backward pass gathers them again.
    again = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=dropout > 0)
    # A chain keeps its keys, for which a GPU's memory plan has no slack.
    parts = tree.within(window, chains=plain and q.is_cpu)
    queries = q.split([part.queries.stop - part.queries.start for part in reversed(parts)])
    from_the_end = [
        _chained(own, k, v, part, scale) if isinstance(part, Chain) else again(own, k, v, part)
        for own, part in zip(reversed(queries), parts, strict=True)
    ]
    return torch.cat(from_the_end[::-1])


def _chained(q: Tensor, k: Tensor, v: Tensor, chain: Chain, scale: float) -> Tensor:
    """Blank queries stand in the shared keys' places, since the causal mask starts at the top."""
    shared = len(chain.keys) - len(q)
    inputs = F.pad(q, (0, 0, 0, 0, shared, 0)), *(x.index_select(0, chain.keys) for x in (k, v))
    q, k, v = (x[None] for x in inputs)
    return _causal(q, k, v, scale)[0, shared:]
