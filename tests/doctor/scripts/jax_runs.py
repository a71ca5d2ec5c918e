"""Prints what the doctor makes of the JAX runs named as arguments."""

import copy
import json
import sys
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, PartitionSpec
from jax_instructions import OPTIMIZER, data, initial, loss_of, step_of, train

import truetune
from truetune.progress import Observer


def bytes_of(params):
    return b"".join(leaf.tobytes() for leaf in jax.tree.leaves(params)).hex()


@cache
def compiled(optimizer):
    return jax.jit(step_of(optimizer), donate_argnums=(0, 1))


def watched(step, run):
    with truetune.watch(step, observer=Observer()) as wrapped:
        params = run(wrapped)
    return {
        "findings": [asdict(finding) for finding in wrapped.findings],
        "proofs": wrapped.run.proofs,
        "losses": [each.loss for each in wrapped.run.metrics],
        "rates": [each.lr for each in wrapped.run.metrics],
        "weights": bytes_of(params),
    }


def plain(optimizer, dtype=jnp.bfloat16, *, shuffle=True, seed=0):
    batches = data(shuffle, seed)
    return watched(compiled(optimizer), lambda step: train(step, optimizer, batches, dtype))


def in_order():
    return plain(OPTIMIZER, shuffle=False)


def shuffled():
    alone = train(compiled(OPTIMIZER), OPTIMIZER, data(shuffle=True))
    return plain(OPTIMIZER) | {"alone": {"weights": bytes_of(alone)}}


def other_seed():
    return plain(OPTIMIZER, seed=1)


def accumulated():
    return plain(optax.MultiSteps(optax.adam(3e-2), 4), jnp.float32)


def partly_frozen():
    roles = {"embed": "frozen", "qkv": "frozen", "head": "trained"}
    parts = {"frozen": optax.set_to_zero(), "trained": optax.sgd(1.0)}
    return plain(optax.multi_transform(parts, roles), jnp.float32)


class State(NamedTuple):
    params: Any
    opt_state: Any


def with_a_state():
    """In the shape of Flax's TrainState, with a random key, a static argument and metrics."""
    optimizer = optax.inject_hyperparams(optax.adamw)(1e-2)

    def step(key, state, batch, scale):
        loss, gradients = jax.value_and_grad(loss_of)(state.params, batch)
        updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
        metrics = {"accuracy": 1 / loss, "loss": scale * loss}
        return metrics, State(optax.apply_updates(state.params, updates), opt_state), key

    def run(step):
        state = State(params := initial(jnp.float32), optimizer.init(params))
        for batch in data(shuffle=True):
            _, state, _ = step(jax.random.key(0), state, batch, scale=1)
        return state.params

    return watched(jax.jit(step, static_argnames="scale"), run)


def explicitly_sharded():
    """With a batch that is a plain tuple of inputs and targets."""
    optimizer, rows = optax.adam(1e-2), PartitionSpec("rows")
    start = jax.device_get(initial(jnp.float32))
    batches = [jax.device_get(batch["input_ids"]) for batch in data(shuffle=True)][:4]

    def loss_of(params, inputs, targets):
        logits = params["embed"].at[inputs].get(out_sharding=rows) @ params["head"]
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, logits.shape[-1]))
        return (losses * (inputs != 0)).sum() / (inputs != 0).sum()

    def step(params, opt_state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    def run(step):
        params, opt_state = start, optimizer.init(start)
        for ids in batches:
            batch = jax.device_put((ids[:, :-1], ids[:, 1:]), rows)
            params, opt_state, _ = step(params, opt_state, batch)
        return params

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Explicit,))):
        return watched(jax.jit(step), run)


def updates_round_away():
    return plain(optax.adamw(1e-5))


def result_thrown_away():
    def run(step):
        opt_state = OPTIMIZER.init(initial(jnp.bfloat16))
        for batch in data(shuffle=True):
            params, opt_state, _ = step(initial(jnp.bfloat16), opt_state, batch)
        return params

    return watched(compiled(OPTIMIZER), run)


def state_thrown_away():
    optimizer = optax.adam(1e-2)

    def run(step):
        params = initial(jnp.bfloat16)
        for batch in data(shuffle=True):
            params, _, _ = step(params, optimizer.init(params), batch)
        return params

    return watched(compiled(optimizer), run)


def copied():
    def run(step):
        assert copy.copy(step) is compiled(OPTIMIZER)
        return train(copy.deepcopy({"step": step})["step"], OPTIMIZER, data(shuffle=True))

    return watched(compiled(OPTIMIZER), run)


def no_step():
    return watched(jax.jit(jnp.sin), lambda step: step(jnp.ones(3)))


if __name__ == "__main__":
    print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}))
