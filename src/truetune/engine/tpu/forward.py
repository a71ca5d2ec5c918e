"""The transformers model as a pure function of its tensors, from trees to each target's loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from torch import Tensor, nn

from truetune.engine import loading
from truetune.engine.head import NO_TARGET
from truetune.engine.overrides import attention_named, forwards
from truetune.engine.survey import Survey
from truetune.engine.tpu import blocks
from truetune.engine.tpu.bridge import Bridge
from truetune.engine.tpu.mesh import DATA, placed
from truetune.engine.tpu.rounds import Trees

TARGETS_AT_ONCE = 512


@dataclass(frozen=True)
class Forward:
    model: Any
    """peft's wrapper, or the transformers model itself."""
    found: Survey
    mesh: Mesh

    def losses(
        self, bridge: Bridge, tensors: dict[str, Array], trees: Trees, shares: bool
    ) -> Array:
        """0 where there is no target. Unless it `shares`, the model attends and pools by itself."""
        model = loading.unwrapped(self.model)
        head = model.get_submodule(self.found.head)
        stand_ins: dict[nn.Module, Callable[..., Any]] = {
            module: partial(blocks.dense_experts, bridge, module)
            for module in filter(blocks.are_experts, model.modules())
        }
        for layer in map(model.get_submodule, self.found.layers):
            stand_ins[layer] = partial(self._rematerialised, bridge, layer)
        with (
            _holding(self.model, bridge.j2t_iso(tensors)),
            attention_named(model, blocks.ATTENTION if shares else "eager"),
            forwards(stand_ins),
            loading.quiet(),
            bridge,
        ):
            inputs, targets = self._inputs(bridge, trees, shares), jnp.asarray(trees.targets)
            if self.found.objective.pools and not shares:
                logits = bridge.t2j_iso(model(**inputs).logits)
                return jnp.zeros(targets.shape).at[:, 0].set(self._cost(logits, targets[:, 0]))
            hidden = bridge.t2j_iso(_before_head(model, head, inputs))
            hidden = jax.vmap(lambda nodes, sources: nodes[sources])(hidden, trees.sources)
            return self._chunked(bridge.for_jax(head), self._by_tree(hidden), targets)

    def _inputs(self, bridge: Bridge, trees: Trees, shares: bool) -> dict[str, Any]:
        if shares:
            arrays: dict[str, Any] = {"input_ids": trees.tokens, "position_ids": trees.positions}
            return bridge.j2t_iso(arrays) | {"use_cache": False, "forest": (bridge, trees)}
        real, filler = trees.ends > 0, getattr(self.found.objective, "pad_token_id", 0)
        arrays = {
            "input_ids": jnp.where(real, trees.tokens, filler),
            "attention_mask": real.astype(jnp.int32),
        }
        return bridge.j2t_iso(arrays) | {"use_cache": False}

    def _rematerialised(
        self, bridge: Bridge, layer: nn.Module, hidden: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = bridge.for_jax(lambda x: type(layer).forward(layer, x, *args, **kwargs))
        return bridge.j2t_iso(jax.checkpoint(run)(self._by_tree(bridge.t2j_iso(hidden))))

    def _by_tree(self, hidden: Array) -> Array:
        """So that XLA gathers a layer's weights, and never moves the activations to them."""
        return jax.lax.with_sharding_constraint(hidden, placed(self.mesh, DATA))

    def _cost(self, logits: Array, targets: Array) -> Array:
        logits, cap = logits.astype(jnp.float32) * self.found.logits.scale, self.found.logits.cap
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
        return jnp.where(targets == NO_TARGET, 0, losses)

    def _chunked(self, head: Callable[[Array], Array], hidden: Array, targets: Array) -> Array:
        @jax.checkpoint  # no logits are kept
        def chunk(part: tuple[Array, Array]) -> Array:
            hidden, targets = part
            return jax.lax.cond(
                (targets == NO_TARGET).all(),
                lambda: jnp.zeros(targets.shape),
                lambda: self._cost(head(hidden), targets),
            )

        size = gcd(targets.shape[1], TARGETS_AT_ONCE)
        parts = (
            x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets)
        )
        return jax.lax.map(chunk, tuple(parts)).swapaxes(0, 1).reshape(targets.shape)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@contextmanager
def _holding(model: nn.Module, stand_ins: dict[str, Any]) -> Iterator[None]:
    """As `functional_call`, which fails to restore a module that has two parents."""
    by_id = {id(tensor): stand_ins[name] for name, tensor in tensors_of(model).items()}
    tables: list[Any] = [each for m in model.modules() for each in (m._parameters, m._buffers)]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({key: by_id.get(id(tensor)) for key, tensor in table.items()})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


class _HeadReached(Exception):
    """Ends the model's own forward pass."""


def _before_head(model: Any, head: nn.Module, inputs: dict[str, Any]) -> Any:
    """Calls the whole model, as wrappers and hooks expect, and takes what its head is given."""
    taken = []

    def take(_: nn.Module, args: tuple[Any, ...]) -> None:
        taken.append(args[0])
        raise _HeadReached

    with head.register_forward_pre_hook(take), suppress(_HeadReached):
        model(**inputs)
    return taken[0]
