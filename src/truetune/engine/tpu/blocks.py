"""The parts of a layer that need other code for static shapes: attention and experts."""

from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from transformers import AttentionInterface

from truetune.engine.tpu.bridge import Bridge
from truetune.engine.tpu.rounds import Trees

ATTENTION = "truetune_dense_tree"
QUERIES_AT_ONCE = 512


def tree_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: None,
    *,
    forest: tuple[Bridge, Trees],
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    **_: Any,
) -> tuple[Any, None]:
    """Each node sees its ancestors, by a dense mask."""
    bridge, trees = forest
    q, k, v = (x.astype(bridge.dtype) for x in bridge.t2j_iso((query, key, value)))
    sinks, (count, heads, nodes, width) = bridge.t2j_iso(s_aux), q.shape
    q = q.reshape(count, k.shape[1], -1, nodes, width)  # by key head, so that no key is repeated
    keys = jnp.arange(nodes)

    @jax.checkpoint  # only one block's scores are ever held
    def block(queries: Array) -> Array:
        seen = (keys <= queries[:, None]) & (queries[:, None] < trees.ends[:, None])
        if sliding_window:
            seen &= trees.positions[:, queries, None] - trees.positions[:, None] < sliding_window
        part = jax.lax.dynamic_slice_in_dim(q, queries[0], len(queries), 3)
        scores = jnp.einsum("thgqd,thkd->thgqk", part, k, preferred_element_type=jnp.float32)
        scores *= scaling or width**-0.5
        if softcap:
            scores = softcap * jnp.tanh(scores / softcap)
        scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        if sinks is not None:
            total = jnp.logaddexp(total, sinks.reshape(*q.shape[1:3], 1, 1))
        chances = bridge.dropout(jnp.exp(scores - total), dropout, fold=queries[0])
        return jnp.einsum("thgqk,thkd->tqhgd", chances.astype(v.dtype), v)

    blocks = jax.lax.map(block, keys.reshape(-1, gcd(nodes, QUERIES_AT_ONCE)))
    return bridge.j2t_iso(blocks.swapaxes(0, 1).reshape(count, nodes, heads, -1)), None


AttentionInterface.register(ATTENTION, tree_attention)


def are_experts(module: Any) -> bool:
    """transformers gives these attributes to the experts that it lets others compute."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def dense_experts(bridge: Bridge, experts: Any, hidden: Any, chosen: Any, shares: Any) -> Any:
    """Every expert reads every token, and has no share of those that were not routed to it."""
    hidden, chosen, shares = bridge.t2j_iso((hidden, chosen, shares))

    def product(name: str, x: Array, inputs: str) -> Array:
        weight = bridge.t2j_iso(getattr(experts, name)).astype(bridge.dtype)
        form = f"{inputs},{'eio' if experts.is_transposed else 'eoi'}->teo"
        out = jnp.einsum(form, x.astype(bridge.dtype), weight)
        return out + bridge.t2j_iso(getattr(experts, f"{name}_bias")) if experts.has_bias else out

    inner = product("gate_up_proj" if experts.has_gate else "up_proj", hidden, "ti")
    inner = bridge.for_jax(experts._apply_gate if experts.has_gate else experts.act_fn)(inner)
    shares = (jax.nn.one_hot(chosen, inner.shape[1]) * shares[..., None]).sum(1)
    mixed = (product("down_proj", inner, "tei") * shares[..., None]).sum(1)
    return bridge.j2t_iso(mixed.astype(hidden.dtype))
