"""The tensors on the mesh, and the compiled programs that change them."""

from collections.abc import Mapping
from functools import partial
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
        self._compiled: dict[tuple[tuple[int, ...], bool], Any] = {}
        state = _shardings((self.weights, self.moments))
        self._update = jax.jit(self._updated, donate_argnums=0, out_shardings=(state, self._whole))

    def upload(self) -> None:
        state, names = self._home.state(), self._home.parameters
        for name in ("weights", "moments"):  # or the devices would hold them twice
            vars(self).pop(name, None)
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

    def peak(self, shape: tuple[int, ...], shares: bool) -> int:
        """Compiles a round, and gives the bytes that XLA says it needs on each device."""
        used = self._program(shape, shares).memory_analysis()
        idle = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(self.moments))
        return int(used.argument_size_in_bytes + used.temp_size_in_bytes + idle)

    def _program(self, shape: tuple[int, ...], shares: bool) -> Any:
        if (shape, shares) not in self._compiled:
            blank = Trees(*[np.zeros(shape, np.int32)] * len(Trees._fields))
            jitted = jax.jit(
                partial(self._round, shares),
                donate_argnums=0,
                out_shardings=(_shardings(self.sums), self._by_tree),
            )
            # A TPU would round float32 factors to bf16, and with them the rotary angles.
            with jax.default_matmul_precision("highest"):
                lowered = jitted.lower(*self._arguments(blank, 0, True, None))
            self._compiled[shape, shares] = lowered.compile()
        return self._compiled[shape, shares]

    def run(
        self, trees: Trees, shares: bool, weight: float, first: bool, seed: int | None
    ) -> Array:
        """Adds to `sums`, unless it is a step's `first` round. Dropout needs a `seed`."""
        program = self._program(trees.tokens.shape, shares)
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
        shares: bool,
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
            losses = self._forward.losses(bridge, frozen | weights, trees, shares)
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
