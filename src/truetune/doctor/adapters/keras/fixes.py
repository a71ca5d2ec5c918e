"""Fixes as the Keras calls to change, and the findings that only Keras gives rise to."""

from truetune.findings import Finding

FLOAT32_WEIGHTS = (
    'Give the model dtype="mixed_bfloat16", in from_preset or by keras.config.set_dtype_policy, '
    'and leave floatx at "float32". The weights are then float32 and the arithmetic bf16.'
)
FIXES = {
    "answer-truncated": "Raise the preprocessor's sequence_length until the longest row fits: "
    "model.preprocessor.sequence_length = N.",
    "start-token-doubled": "The text has its start token already: set "
    "model.preprocessor.add_start_token = False.",
    "stop-token-untrained": "Set model.preprocessor.add_end_token = True, and give that token a "
    "sample_weight of 1.",
    "loss-on-padding": "Give fit a sample_weight that is 0 where the label is padding.",
    "labels-misaligned": "Keras does not shift labels: pass x=tokens[:, :-1] and y=tokens[:, 1:].",
    "updates-lost/dtype": FLOAT32_WEIGHTS,
    "half-precision-weights": FLOAT32_WEIGHTS,
    "loss-mismatch/slip": "Compile with SparseCategoricalCrossentropy(from_logits=True, "
    'dtype="float32") on a model whose last layer has no softmax.',
    "no-gradient/frozen": "Set trainable = True on the layers that should train, or call "
    "model.backbone.enable_lora(rank), before compile.",
    "learning-rate-too-high": "Give the optimiser learning_rate={better_lr:g} or less.",
    "data-not-shuffled": "Shuffle the rows before they are batched: fit(shuffle=True) does nothing "
    "to a dataset, a generator or a keras-hub model's text.",
    "schedule-wrong": "Set the schedule's decay_steps to the number of batches in all epochs.",
}
RAW_SCORES = Finding(
    code="loss-mismatch",
    severity="error",
    message="The loss takes raw scores for probabilities, and clips those outside 0 to 1.",
    evidence={"kind": "binary"},
    fix="Compile with BinaryCrossentropy(from_logits=True), or end the model with a sigmoid.",
)


def diluted(times: float) -> Finding:
    return Finding(
        code="loss-diluted",
        severity="note",
        message=f"Keras' loss reads {1 / times:.0%} of the mean over the targets, since it also "
        "divides by the positions that sample_weight leaves out. metrics.jsonl has the mean.",
        evidence={"share_of_targets": 1 / times},
        fix='To see the mean, give the loss reduction="mean_with_sample_weight".',
    )
