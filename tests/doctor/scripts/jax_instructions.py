"""A full fine-tune in JAX and optax: bf16 weights sharded over all devices, and left padding.

It knows nothing of truetune. The data has three sources, one after the other, of which only the
first has a system prompt.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

VOCABULARY, WIDTH, LENGTH, BATCH, STEPS = 96, 32, 40, 16, 60
PAD, START, END = 0, 1, 2
MESH = Mesh(jax.devices(), ("fsdp",))
SPLIT = NamedSharding(MESH, PartitionSpec("fsdp"))


def data(shuffle, seed=0):
    random, rows = np.random.default_rng(seed), []
    for source, (low, high) in enumerate([(16, 24), (24, 64), (64, 96)]):
        for _ in range(STEPS * BATCH // 3):
            system = list(range(3, 15)) if source == 0 else []
            row = [START, *system, *random.integers(low, high, random.integers(10, 26)), END]
            rows.append([PAD] * (LENGTH - len(row)) + row)
    ids = random.permutation(rows) if shuffle else np.array(rows)
    for batch in ids.reshape(STEPS, BATCH, LENGTH):
        arrays = {"input_ids": batch, "attention_mask": batch != PAD, "labels": batch}
        yield jax.device_put(arrays, SPLIT)


def initial(dtype):
    random = np.random.default_rng(0)
    shapes = {"embed": (VOCABULARY, WIDTH), "qkv": (WIDTH, 3 * WIDTH), "head": (WIDTH, VOCABULARY)}
    params = {name: random.normal(0, 0.2, shape).astype(dtype) for name, shape in shapes.items()}
    return jax.device_put(params, SPLIT)


def loss_of(params, batch):
    ids, real = batch["input_ids"], batch["attention_mask"]
    hidden = params["embed"][ids]
    queries, keys, values = jnp.split(hidden @ params["qkv"], 3, -1)
    visible = jnp.tril(jnp.ones((LENGTH, LENGTH), bool)) & real[:, None]
    hidden += jax.nn.softmax(jnp.where(visible, queries @ keys.mT / WIDTH**0.5, -1e4)) @ values
    logits = (hidden @ params["head"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], batch["labels"][:, 1:])
    return (losses * real[:, :-1]).sum() / real[:, :-1].sum()


def warm_up_then_decay(peak):
    parts = [optax.linear_schedule(0, peak, 4), optax.linear_schedule(peak, 0, STEPS - 4)]
    return optax.join_schedules(parts, [4])


def step_of(optimizer):
    def step(params, opt_state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def train(step, optimizer, batches, dtype=jnp.bfloat16):
    params = initial(dtype)
    opt_state = optimizer.init(params)
    for batch in batches:
        params, opt_state, _ = step(params, opt_state, batch)
    return params


OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(warm_up_then_decay(2e-2)))

if __name__ == "__main__":
    train(jax.jit(step_of(OPTIMIZER), donate_argnums=(0, 1)), OPTIMIZER, data(shuffle=False))
