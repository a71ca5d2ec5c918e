"""Greedy answers from one cache of the prefix that their prompts share.

The prompts are read as a prefix tree, as in training. What all of them begin with is then kept
once, and each row keeps only its own keys and values, which end in the same column.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from truetune.data.sharing import walk
from truetune.engine.attention import as_one_row, tree_attention
from truetune.engine.blocks import Blocks
from truetune.engine.generation import Answer, extend
from truetune.engine.overrides import attention_named
from truetune.engine.tree import Tree

NAME = "truetune_answers"
SPARE_COLUMNS = 32


@dataclass
class _Kept:
    """One layer's keys, or its values."""

    shared: Tensor
    """[heads, tokens, width]"""
    own: Tensor
    """[rows, heads, columns, width]"""

    def write(self, new: Tensor, column: int) -> None:
        if column == self.own.shape[2]:
            self.own = F.pad(self.own, (0, 0, 0, SPARE_COLUMNS))
        self.own[:, :, column] = new[0].transpose(0, 1)


@dataclass
class _Cache:
    tree: Blocks | None
    """Until the prompts are read."""
    shared: int
    own_nodes: Tensor
    """For each row, the nodes that follow the shared ones, padded on the left."""
    positions: Tensor
    """Of each row's last token."""
    columns: int
    layers: list[tuple[_Kept, _Kept]] = field(default_factory=list)
    at: int = 0
    """The layer whose turn it is."""
    masks: dict[int | None, Tensor] = field(default_factory=dict)
    """This step's, by window."""

    def keep(self, states: Tensor) -> _Kept:
        own = states[0][:, self.own_nodes].transpose(0, 1).contiguous()
        return _Kept(states[0][:, : self.shared].clone(), own)

    def advance(self, going: list[bool]) -> None:
        if not all(going):
            rows = torch.from_numpy(np.flatnonzero(going)).to(self.positions.device)
            self.positions = self.positions[rows]
            for kept in (kept for layer in self.layers for kept in layer):
                kept.own = kept.own[rows]
        self.tree, self.at, self.masks = None, 0, {}
        self.positions, self.columns = self.positions + 1, self.columns + 1

    def seen(self, window: int | None) -> Tensor:
        """For each row, which of the shared keys and then of its own its last token attends to."""
        last, device = self.positions[:, None], self.positions.device
        shared = torch.arange(self.shared, device=device).expand(len(last), -1)
        own = last + torch.arange(1 - self.columns, 1, device=device)
        seen = torch.cat([shared >= 0, own >= self.shared], 1)
        return seen & (last - torch.cat([shared, own], 1) < window) if window else seen


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    *,
    kept: _Cache,
    **rule: Any,
) -> tuple[Tensor, None]:
    q, k = q.to(v.dtype), k.to(v.dtype)
    if kept.tree is not None:
        kept.layers.append((kept.keep(k), kept.keep(v)))
        return tree_attention(module, q, k, v, None, tree=kept.tree, **rule)
    keys, values = kept.layers[kept.at]
    kept.at += 1
    keys.write(k, kept.columns - 1)
    values.write(v, kept.columns - 1)
    rows, heads = q.shape[2], k.shape[1]

    def times(x: Tensor, shared: Tensor) -> Tensor:
        """All rows meet the shared tensor in one product, so it is read once."""
        return (x.transpose(0, 1).flatten(1, 2) @ shared).unflatten(1, (rows, -1)).transpose(0, 1)

    q = q[0].transpose(0, 1).unflatten(1, (heads, -1)) * (
        rule.get("scaling") or q.shape[-1] ** -0.5
    )
    own_keys, own_values = (each.own[:, :, : kept.columns] for each in (keys, values))
    scores = torch.cat([times(q, keys.shared.mT), q @ own_keys.mT], -1).float()
    if cap := rule.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if (window := rule.get("sliding_window")) not in kept.masks:
        kept.masks[window] = kept.seen(window)[:, None, None]
    scores = scores.where(kept.masks[window], -torch.inf)
    if (sinks := rule.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.view(heads, -1, 1).expand(rows, -1, -1, -1)], -1)
    weights = scores.softmax(-1).to(v.dtype)
    out = times(weights[..., : kept.shared], values.shared)
    out = out + weights[..., kept.shared : kept.shared + kept.columns] @ own_values
    return out.flatten(1, 2)[None], None


AttentionInterface.register(NAME, _attend)


def generate_shared(model: Any, answers: Sequence[Answer], stops: Sequence[int]) -> None:
    branches = walk([answer.as_row([0]) for answer in answers])  # any one target will do
    answers, tree = [answers[branch.index] for branch in branches], Tree.grow(branches)
    shared = min([len(branches[0].read), *(branch.shared for branch in branches[1:])])
    own = [np.flatnonzero(tree.ends[: last + 1] > last)[shared:] for last in tree.sources]
    columns = max(map(len, own))
    own_nodes = np.stack([np.pad(nodes, (columns - len(nodes), 0)) for nodes in own])

    def on_device(values: Any) -> Tensor:
        return torch.as_tensor(values, device=model.device)

    positions, last = on_device(tree.positions), on_device(tree.sources)
    blocks = Blocks(on_device(tree.ends), positions)
    cache = _Cache(blocks, shared, on_device(own_nodes), positions[last], columns)
    with attention_named(model, NAME):
        logits = _logits(model, on_device(tree.tokens), positions, cache, last)
        while any(going := extend(answers, logits, stops)):
            answers = list(compress(answers, going))
            cache.advance(going)
            tokens = on_device([answer.tokens[-1] for answer in answers])
            logits = _logits(model, tokens, cache.positions, cache, slice(None))


def _logits(model: Any, tokens: Tensor, positions: Tensor, cache: _Cache, at: Any) -> Tensor:
    """The model's own head and all that follows it, `at` these tokens only."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: (args[0][:, at],)):
        return model(**as_one_row(tokens, positions), kept=cache).logits[0]
