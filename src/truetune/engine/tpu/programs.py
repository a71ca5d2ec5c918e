"""The tensors on the mesh, and the compiled programs that change them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array
from jax.sharding import NamedSharding

from truetune.engine.optimizer import BETAS, EPSILON, Optimizer
from truetune.engine.tpu.bridge import Bridge, host_array
from truetune.engine.tpu.forward import Forward
from truetune.engine.tpu.mesh import DATA, placed
from truetune.engine.tpu.rounds import Trees

Tensors = dict[str, Array]
Sums = tuple[Tensors, Array]
"""The gradient and the loss, over the rounds of a step so far."""
MOMENTS = ("exp_avg", "exp_avg_sq")


class Programs:
    """`home` is the host's optimiser, whose settings it follows and whose tensors it mirrors."""

    def __init__(
        self,
        forward: Forward,
        home: Optimizer,
        frozen: Mapping[str, torch.Tensor],
        places: Mapping[str, NamedSharding],
        dtype: Any,
    ) -> None:
        self._forward, self._home, self._places, self._dtype = forward, home, places, dtype
        self._whole, self._by_tree = placed(forward.mesh), placed(forward.mesh, DATA)
        self._adam = optax.scale_by_adam(*BETAS, EPSILON)
        self.frozen = self._put(frozen)
        self.upload()
        gradients = {n: jnp.zeros(x.shape, device=x.sharding) for n, x in self.weights.items()}
        self.sums: Sums = gradients, jnp.zeros((), device=self._whole)
        self.compiled: dict[int, Any] = {}
        """A round's program, by its trees' nodes."""
        state = _shardings((self.weights, self.moments))
        self._update = jax.jit(self._updated, donate_argnums=0, out_shardings=(state, self._whole))

    def upload(self) -> None:
        state, names = self._home.state(), self._home.parameters
        self.weights = self._put(names)
        steps = np.int32(state[f"{next(iter(names))}.step"])
        self.moments = optax.ScaleByAdamState(
            jax.device_put(steps, self._whole),
            *(self._put({name: state[f"{name}.{key}"] for name in names}) for key in MOMENTS),
        )

    def download(self) -> None:
        state, steps = self._home.state(), int(self.moments.count)
        for name, parameter in self._home.parameters.items():
            state[f"{name}.step"].fill_(steps)
            _fetch(self.weights[name], parameter)
            for key, moments in zip(MOMENTS, self.moments[1:], strict=True):
                _fetch(moments[name], state[f"{name}.{key}"])

    def download_gradients(self) -> None:
        for name, parameter in self._home.parameters.items():
            _fetch(self.sums[0][name], parameter.grad)

    def _put(self, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        # Copies, since virtual devices would share the host's memory.
        return {
            name: jax.device_put(host_array(tensor).copy(), self._places[name])
            for name, tensor in tensors.items()
        }

    def program(self, nodes: int) -> Any:
        if nodes not in self.compiled:
            blank = np.zeros((self._forward.mesh.shape[DATA], nodes), np.int32)
            arguments = self._arguments(Trees(*[blank] * len(Trees._fields)), 0, True, None)
            placing = _shardings(self.sums), self._by_tree
            # A TPU would round float32 factors to bf16, and with them the rotary angles.
            with jax.default_matmul_precision("highest"):
                jitted = jax.jit(self._round, donate_argnums=0, out_shardings=placing)
                self.compiled[nodes] = jitted.lower(*arguments).compile()
        return self.compiled[nodes]

    def run(self, trees: Trees, weight: float, first: bool, seed: int | None) -> Array:
        """Adds to `sums`, unless it is a step's `first` round. Dropout needs a `seed`."""
        program = self.program(trees.tokens.shape[1])
        self.sums, losses = program(*self._arguments(trees, weight, first, seed))
        return losses

    def update(self, lr: float) -> Array:
        """Gives the gradient's norm before clipping, and 1 if the update was skipped."""
        state, report = self._update((self.weights, self.moments), self.sums, np.float32(lr))
        self.weights, self.moments = state
        return report

    def _arguments(self, trees: Trees, weight: float, first: bool, seed: int | None) -> Any:
        scalars = np.float32(weight), np.bool(first), np.int32(-1 if seed is None else seed)
        return self.sums, self.weights, self.frozen, jax.device_put(trees, self._by_tree), *scalars

    def _round(
        self,
        sums: Sums,
        weights: Tensors,
        frozen: Tensors,
        trees: Trees,
        weight: Array,
        first: Array,
        seed: Array,
    ) -> tuple[Sums, Array]:
        def cost(weights: Tensors) -> tuple[Array, Array]:
            bridge = Bridge(self._dtype, jax.random.key(seed), seed >= 0)
            losses = self._forward.losses(bridge, frozen | weights, trees)
            return weight * losses.sum(), losses

        (loss, losses), gradients = jax.value_and_grad(cost, has_aux=True)(weights)
        kept = optax.tree.where(first, optax.tree.zeros_like(sums), sums)
        return optax.tree.add(kept, (gradients, loss)), losses

    def _updated(self, state: Any, sums: Sums, lr: Array) -> tuple[Any, Array]:
        (weights, moments), (gradients, loss) = state, sums
        norm, limit = optax.tree.norm(gradients), self._home.max_grad_norm
        if limit:
            gradients = optax.tree.scale(jnp.minimum(1, limit / (norm + 1e-6)), gradients)
        pulls, moments = self._adam.update(gradients, moments)
        decay = self._home._decay
        weights = {name: x - lr * (pulls[name] + decay[name] * x) for name, x in weights.items()}
        skipped = ~jnp.isfinite(norm + loss)
        return optax.tree.where(skipped, state, (weights, moments)), jnp.stack([norm, skipped])


def _shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)


def _fetch(array: Array, into: Any) -> None:
    """Shard by shard: JAX would keep a host copy of an array that is fetched whole."""
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            host_array(into)[shard.index] = shard.data
