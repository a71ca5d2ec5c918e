"""Prints what the doctor makes of JAX steps whose losses are written in many ways, some wrong."""

import json
import sys
from dataclasses import asdict, dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

import truetune
from truetune.progress import Observer

VOCABULARY, WIDTH, LENGTH, BATCH, STEPS = 120, 16, 24, 8, 24
PAD, START, END, HIDDEN, PROMPT = 0, 1, 2, 3, 8
integer_loss = optax.softmax_cross_entropy_with_integer_labels


def batches():
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        ids = np.zeros((BATCH, LENGTH), np.int32)
        for row in ids:
            text = [START, *(random.zipf(1.3, random.integers(10, 22)) % 100 + 4), END]
            row[: len(text)] = text
        answers = (ids != PAD) & (np.arange(LENGTH) >= PROMPT)
        labels = np.where(answers, ids, -100)
        yield {"input_ids": ids, "attention_mask": ids != PAD, "labels": labels}


@dataclass(frozen=True)
class Model:
    causal: bool = True
    one_hot: bool = False
    dtype: type = jnp.float32

    def __call__(self, params, ids):
        params = jax.tree.map(lambda each: each.astype(self.dtype), params)
        if self.one_hot:
            hidden = jax.nn.one_hot(ids, VOCABULARY, dtype=self.dtype) @ params["embed"]
        else:
            hidden = params["embed"][ids]
        visible = jnp.tri(ids.shape[1], dtype=bool) | (not self.causal)

        @jax.checkpoint
        def layer(hidden, weights):
            queries, keys, values = jnp.split(hidden @ weights, 3, -1)
            shares = jax.nn.softmax(jnp.where(visible, queries @ keys.mT / 4, -1e4))
            return hidden + shares @ values, None

        hidden = jax.lax.scan(layer, hidden, params["layers"])[0]
        return (hidden @ params["head"]).astype(jnp.float32)


MODEL = Model()


def mean(losses, counted):
    return jnp.where(counted, losses, 0).sum() / counted.sum()


def scored(logits, labels):
    return mean(integer_loss(logits, jnp.maximum(labels, 0)), labels >= 0)


def usual(params, batch, key=None, model=MODEL, then=lambda logits: logits):
    return scored(then(model(params, batch["input_ids"]))[:, :-1], batch["labels"][:, 1:])


def each_loss(params, batch):
    ids = batch["input_ids"]
    return integer_loss(MODEL(params, ids)[:, :-1], ids[:, 1:]), batch["labels"][:, 1:] >= 0


def by_hand(params, batch, key, normalise=jax.nn.log_softmax):
    ids = batch["input_ids"]
    scores = normalise(MODEL(params, ids[:, :-1]).reshape(-1, VOCABULARY))
    picked = (scores * jax.nn.one_hot(ids[:, 1:].ravel(), VOCABULARY)).sum(-1)
    return -mean(picked, batch["labels"][:, 1:].ravel() >= 0)


def smoothed(params, batch, key):
    labels = batch["labels"][:, 1:]
    shares = optax.smooth_labels(jax.nn.one_hot(labels, VOCABULARY), 0.1)
    logits = MODEL(params, batch["input_ids"])[:, :-1]
    return mean(optax.softmax_cross_entropy(logits, shares), labels >= 0)


def inputs_shifted(params, batch, key):
    ids = jnp.pad(batch["input_ids"][:, :-1], ((0, 0), (1, 0)), constant_values=HIDDEN)
    return scored(MODEL(params, ids), batch["labels"])


def masked_model(params, batch, key):
    ids = batch["input_ids"]
    hidden = jax.random.bernoulli(key, 0.3, ids.shape) & batch["attention_mask"]
    return mean(
        integer_loss(Model(causal=False)(params, jnp.where(hidden, HIDDEN, ids)), ids), hidden
    )


def preferences(params, batch, key):
    losses, counted = each_loss(params, batch)
    rows = (losses * counted).sum(1) / counted.sum(1)
    return -jax.nn.log_sigmoid(rows[BATCH // 2 :] - rows[: BATCH // 2]).mean()


def in_parts(params, batch, key):
    parts = jax.tree.map(lambda each: each.reshape(2, -1, LENGTH), batch)
    losses, counted = jax.lax.map(lambda part: each_loss(params, part), parts)
    return mean(losses, counted)


def with_dropout(params, batch, key):
    kept = jax.random.bernoulli(key, 0.8, params["head"].shape)
    return usual({**params, "head": params["head"] * kept}, batch)


def classifier(params, batch, key):
    logits = params["embed"][batch["input_ids"]].mean(1) @ params["head"][:, :2]
    return integer_loss(logits, batch["label"]).mean()


def two_tokens_ahead(params, batch, key):
    """A second head predicts the token after the next."""
    first = usual(params, batch)
    logits = params["embed"][batch["input_ids"]] @ params["embed"].T
    return first + 0.3 * scored(logits[:, :-2], batch["labels"][:, 2:])


def with_advantages(params, batch, key):
    losses, counted = each_loss(params, batch)
    return mean(losses * (jnp.arange(BATCH) % 3)[:, None], counted)


def logits_of(params, batch):
    return MODEL(params, batch["input_ids"])


LOSSES = {
    "by_hand": by_hand,
    "one_hot_in_bf16": lambda p, b, _: usual(p, b, model=Model(one_hot=True, dtype=jnp.bfloat16)),
    "capped": lambda p, b, _: usual(p, b, then=lambda logits: 3 * jnp.tanh(logits / 3)),
    "smoothed": smoothed,
    "inputs_shifted": inputs_shifted,
    "masked_model": masked_model,
    "preferences": preferences,
    "in_parts": in_parts,
    "with_dropout": with_dropout,
    "classifier": classifier,
    "two_tokens_ahead": two_tokens_ahead,
    "with_advantages": with_advantages,
    "not_shifted": lambda p, b, _: scored(logits_of(p, b), b["labels"]),
    "shifted_twice": lambda p, b, _: scored(logits_of(p, b)[:, :-2], b["labels"][:, 2:]),
    "shifted_backwards": lambda p, b, _: scored(logits_of(p, b)[:, 1:], b["labels"][:, :-1]),
    "padding_counted": lambda p, b, _: each_loss(p, b)[0].mean(),
    "minus_100_scored": lambda p, b, _: integer_loss(
        logits_of(p, b)[:, :-1], b["labels"][:, 1:]
    ).mean(),
    "divided_by_all": lambda p, b, _: jnp.multiply(*each_loss(p, b)).mean(),
    "softmax_twice": lambda p, b, _: usual(p, b, then=jax.nn.softmax),
    "no_softmax": lambda p, b, key: by_hand(p, b, key, lambda logits: logits),
    "wrong_axis": lambda p, b, key: by_hand(p, b, key, lambda z: jax.nn.log_softmax(z, 0)),
    "not_causal": lambda p, b, _: usual(p, b, model=Model(causal=False)),
    "updates_subtracted": usual,
}


def initial(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"embed": (VOCABULARY, WIDTH), "layers": (2, WIDTH, 3 * WIDTH)}
    shapes["head"] = (WIDTH, VOCABULARY)
    return {name: jnp.asarray(random.normal(0, 0.25, shape)) for name, shape in shapes.items()}


def run(name):
    optimizer = optax.adam(-1e-2 if name == "updates_subtracted" else 1e-2)

    def train_step(params, opt_state, batch, number):
        key = jax.random.key(number)
        loss, gradients = jax.value_and_grad(LOSSES[name])(params, batch, key)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    params, losses = initial(), []
    opt_state = optimizer.init(params)
    with truetune.watch(jax.jit(train_step, donate_argnums=(0, 1)), observer=Observer()) as step:
        for number, batch in enumerate(batches()):
            if name == "classifier":
                batch = {"input_ids": batch["input_ids"], "label": batch["input_ids"][:, 1] % 2}
            params, opt_state, loss = step(params, opt_state, batch, number)
            losses.append(float(loss))
    return {
        "findings": [asdict(finding) for finding in step.findings],
        "proofs": step.run.proofs,
        "losses": [each.loss for each in step.run.metrics],
        "own_losses": losses,
    }


if __name__ == "__main__":
    print(json.dumps({name: run(name) for name in sys.argv[1:]}))
