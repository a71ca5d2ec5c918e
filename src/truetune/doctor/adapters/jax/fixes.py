"""Fixes in the words of JAX and optax."""

FIXES = {
    "data-not-shuffled": "Shuffle the whole data set, across its sources, before it is batched: "
    "rows[np.random.default_rng(seed).permutation(len(rows))], or dataset.shuffle(seed=seed).",
    "updates-lost/dtype": "Keep params in jnp.float32, and cast them to bfloat16 inside the loss.",
    "half-precision-weights": "Keep params in jnp.float32, and cast them inside the loss.",
    "weights-not-updated/stuck": "Return optax.apply_updates(params, updates) from the step, and "
    "see that the learning rate is above zero.",
    "optimizer-state-lost": "Call optimizer.init once, and pass the opt_state that the step "
    "returns to its next call.",
    "weights-not-updated/undone": "Pass the params that the step returns to its next call.",
    "labels-misaligned": "Shift exactly once, in the data or in the loss: score logits[:, :-1] "
    "against input_ids[:, 1:], where the label is not negative.",
    "loss-on-padding": "Weigh each position by its label's mask: "
    "(losses * mask[:, 1:]).sum() / mask[:, 1:].sum().",
    "loss-on-prompt/labels ignored": "optax leaves no label out by itself: multiply the losses by "
    "labels != -100, or by the loss mask, and divide by its sum.",
    "loss-mismatch/scale": "Divide by the targets' count: (losses * mask).sum() / mask.sum().",
    "loss-mismatch/slip": "Give the raw logits to optax.softmax_cross_entropy_with_integer_labels.",
}
