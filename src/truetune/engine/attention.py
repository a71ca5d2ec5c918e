"""Attention over a prefix tree, registered with transformers, and the choice of its kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from truetune.engine import block_attention, cpu_attention, flash
from truetune.engine.block_attention import Rule
from truetune.engine.blocks import Blocks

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
    attention_mask: None,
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
        out = _by_blocks(q, k, v, s_aux, tree, Rule(scale, window, softcap or 0, dropout))
    return out[None], None


AttentionInterface.register(NAME, tree_attention)


def as_one_row(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """The model's inputs for a tree's nodes."""
    return {"input_ids": tokens[None], "position_ids": positions[None].clone(), "use_cache": False}


def _by_rows(q: Tensor, k: Tensor, v: Tensor, rows: Rectangle, scale: float, window: int) -> Tensor:
    if 0 < window < rows.cells.shape[1]:
        raise ValueError("padded rows cannot have a window")
    q, k, v = (x.unflatten(0, rows.cells.shape) for x in (q, k, v))
    return block_attention.causal(q, k, v, scale).flatten(0, 1)


@torch.compiler.disable
def _by_blocks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tree: Blocks, rule: Rule
) -> Tensor:
    if rule.is_plain(sinks) and tree.may_use_onednn and cpu_attention.supports(q.device):
        return cpu_attention.attend(q, k, v, tree, rule.scale, rule.window)
    return block_attention.attend(q, k, v, sinks, tree, rule)
