"""The transformers model as a pure function of its tensors, from trees to each target's loss."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module

from truetune.engine import loading
from truetune.engine.head import NO_TARGET
from truetune.engine.overrides import attention_named, forwards
from truetune.engine.survey import Survey
from truetune.engine.tpu import blocks
from truetune.engine.tpu.bridge import Bridge
from truetune.engine.tpu.mesh import DATA, placed
from truetune.engine.tpu.rounds import Trees

TARGETS_AT_ONCE = 512


class _HeadReached(Exception):
    """Ends the model's own forward pass, and carries what its head was to read."""


@dataclass(frozen=True)
class Forward:
    model: Any
    """peft's wrapper, or the transformers model itself."""
    found: Survey
    mesh: Mesh

    def losses(self, bridge: Bridge, tensors: dict[str, Array], trees: Trees) -> Array:
        """0 where there is no target."""
        model = loading.unwrapped(self.model)
        head = model.get_submodule(self.found.head)
        stand_ins: dict[nn.Module, Callable[..., Any]] = {
            module: partial(blocks.dense_experts, bridge, module)
            for module in filter(blocks.are_experts, model.modules())
        }
        for layer in map(model.get_submodule, self.found.layers):
            stand_ins[layer] = partial(self._rematerialised, bridge, layer)
        with (
            _reparametrize_module(self.model, bridge.j2t_iso(tensors), tie_weights=True),
            attention_named(model, blocks.ATTENTION),
            forwards(stand_ins),
            bridge,
        ):
            hidden = self._hidden(bridge, model, head, trees)
            hidden = jax.vmap(lambda nodes, sources: nodes[sources])(hidden, trees.sources)
            return self._chunked(bridge.for_jax(head), self._by_tree(hidden), trees.targets)

    def _hidden(self, bridge: Bridge, model: Any, head: nn.Module, trees: Trees) -> Array:
        taken = []

        def take(_: nn.Module, args: tuple[Any, ...]) -> None:
            taken.append(bridge.t2j_iso(args[0]))
            raise _HeadReached

        tokens, positions = bridge.j2t_iso((trees.tokens, trees.positions))
        with head.register_forward_pre_hook(take), suppress(_HeadReached):
            model(input_ids=tokens, position_ids=positions, use_cache=False, forest=(bridge, trees))
        return taken[0]

    def _rematerialised(
        self, bridge: Bridge, layer: nn.Module, hidden: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = bridge.for_jax(lambda x: type(layer).forward(layer, x, *args, **kwargs))
        return bridge.j2t_iso(jax.checkpoint(run)(self._by_tree(bridge.t2j_iso(hidden))))

    def _by_tree(self, hidden: Array) -> Array:
        """So that XLA gathers a layer's weights, and never moves the activations to them."""
        return jax.lax.with_sharding_constraint(hidden, placed(self.mesh, DATA))

    def _chunked(self, head: Callable[[Array], Array], hidden: Array, targets: Array) -> Array:
        scale, cap = self.found.logits.scale, self.found.logits.cap

        def cost(hidden: Array, targets: Array) -> Array:
            logits = head(hidden).astype(jnp.float32) * scale
            logits = cap * jnp.tanh(logits / cap) if cap else logits
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
            return jnp.where(targets == NO_TARGET, 0, losses)

        @jax.checkpoint  # no logits are kept
        def chunk(part: tuple[Array, Array]) -> Array:
            live = (part[1] != NO_TARGET).any()
            return jax.lax.cond(live, cost, lambda _, none: jnp.zeros(none.shape), *part)

        size = gcd(targets.shape[1], TARGETS_AT_ONCE)
        parts = (
            x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets)
        )
        return jax.lax.map(chunk, tuple(parts)).swapaxes(0, 1).reshape(targets.shape)
