"""Tree attention for any device and any rule: each run of queries against the keys that it sees."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from truetune.engine import randomness
from truetune.engine.blocks import Block, Blocks, Chain


@dataclass(frozen=True)
class Rule:
    scale: float
    window: int = 0
    cap: float = 0.0
    dropout: float = 0.0

    def is_plain(self, sinks: Tensor | None) -> bool:
        return not (self.cap or self.dropout) and sinks is None


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tree: Blocks, rule: Rule
) -> Tensor:
    """Takes and gives [nodes, heads, dim]."""
    # A chain keeps its keys, for which a GPU's memory plan has no slack.
    parts = tree.within(rule.window, chains=rule.is_plain(sinks) and q.is_cpu)
    blocks = [part for part in parts if isinstance(part, Block)]
    of_blocks = iter(_Regathered.apply(q, k, v, sinks, blocks, rule) if blocks else ())
    queries = q.split([part.queries.stop - part.queries.start for part in reversed(parts)])
    from_the_end = [
        _chained(own, k, v, part, rule.scale) if isinstance(part, Chain) else next(of_blocks)
        for own, part in zip(reversed(queries), parts, strict=True)
    ]
    return torch.cat(from_the_end[::-1])


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Takes and gives [rows, tokens, heads, dim]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


def _chained(q: Tensor, k: Tensor, v: Tensor, chain: Chain, scale: float) -> Tensor:
    """Blank queries stand in the shared keys' places, since the causal mask starts at the top."""
    shared = len(chain.keys) - len(q)
    inputs = F.pad(q, (0, 0, 0, 0, shared, 0)), *(x.index_select(0, chain.keys) for x in (k, v))
    q, k, v = (x[None] for x in inputs)
    return causal(q, k, v, scale)[0, shared:]


class _Regathered(torch.autograd.Function):
    """Gathered keys can be many times the tree, so the backward pass gathers them again.

    Both passes take the largest block first. Under torch's checkpointing one of them would take
    it last, and the heap would grow by the sum of the blocks' scores.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[Block],
        rule: Rule,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.blocks, ctx.rule = blocks, rule
        ctx.stream = randomness.state_of(q.device) if rule.dropout else None
        # Without gradients SDPA may take another kernel, which would draw another dropout.
        with (
            torch.set_grad_enabled(rule.dropout > 0),
            saved_tensors_hooks(lambda _: None, lambda x: x),
        ):
            return tuple(_attend(*_inputs(q, k, v, b), sinks, b, rule).detach() for b in blocks)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
        sinks = None if sinks is None else sinks.detach().float().requires_grad_()
        with randomness.drawing_from(ctx.stream, q.device) if ctx.rule.dropout else nullcontext():
            for block, d_out in zip(ctx.blocks, d_outs, strict=True):
                own, keys, values = _inputs(q, k, v, block)
                with torch.enable_grad():
                    _attend(own, keys, values, sinks, block, ctx.rule).backward(d_out)
                dq[block.queries] = own.grad
                dk.index_add_(0, block.keys, keys.grad.float())
                dv.index_add_(0, block.keys, values.grad.float())
        return dq, dk, dv, None if sinks is None else sinks.grad, None, None


def _inputs(q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Any, Any, Any]:
    keys, values = (x.detach().index_select(0, block.keys).requires_grad_() for x in (k, v))
    return q.detach()[block.queries].requires_grad_(), keys, values


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, block: Block, rule: Rule
) -> Tensor:
    group, cap = q.shape[1] // k.shape[1], rule.cap
    seen = block.seen().repeat(group, 1)
    # Heads that share a key head are stacked as more queries, so no key is repeated.
    stacked = q.transpose(0, 1).reshape(1, k.shape[1], group * len(q), -1)
    k, v = (x.transpose(0, 1)[None] for x in (k, v))
    # The backward pass runs outside autocast, and must repeat the forward's arithmetic.
    with torch.autocast(q.device.type, enabled=False):
        if cap or sinks is not None:
            scores = (stacked @ k.mT).float() * rule.scale
            scores = (cap * torch.tanh(scores / cap) if cap else scores).where(seen, -torch.inf)
            if sinks is not None:
                column = sinks.repeat_interleave(len(q)).view(*scores.shape[:-1], 1)
                scores = torch.cat([scores, column], -1)
            chances = scores.softmax(-1)[..., : len(block.keys)]
            out = F.dropout(chances, rule.dropout).to(v.dtype) @ v
        else:
            out = F.scaled_dot_product_attention(
                stacked, k, v, seen, rule.dropout, scale=rule.scale
            )
    return out.reshape(q.shape[1], len(q), -1).transpose(0, 1)
