"""Prints what the doctor makes of the Keras runs named as arguments. A process has one back end."""

import json
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict

import keras
import keras_comments
import numpy as np
import transformers
from keras import layers, losses, optimizers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import truetune
from truetune.progress import Observer

RANDOM = np.random.default_rng(0)
TOKENS = (
    RANDOM.integers(0, 500, (64, 1)) + np.arange(13) * RANDOM.integers(1, 4, (64, 1))
) % 30 + 1
TOKENS[:, 0] = RANDOM.integers(1, 31, 64)
PADDED = np.where(np.arange(13) < RANDOM.integers(6, 14, (64, 1)), TOKENS, 0)
RAW = losses.SparseCategoricalCrossentropy(from_logits=True)


def language_model(optimizer=None, loss=RAW, *, head=None, dtype=None, mask_zero=False):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((12,), dtype="int32"),
            layers.Embedding(31, 16, "glorot_normal", mask_zero=mask_zero, dtype=dtype),
            layers.Dropout(0.1, dtype=dtype),
            layers.Dense(31, head, dtype=dtype),
        ]
    )
    model.compile(optimizer or optimizers.Adam(1e-2), loss)
    return model


def fit(model, tokens=TOKENS, **options):
    options = {"batch_size": 8, "epochs": 3, "verbose": 0} | options
    return model.fit(tokens[:, :-1], tokens[:, 1:], **options)


def watched(model, train=fit, **options):
    with truetune.watch(model, observer=Observer(), **options) as watch:
        try:
            history = train(model).history
        except truetune.Stopped:
            history = None
    return {
        "findings": [asdict(finding) for finding in watch.findings],
        "proofs": watch.run.proofs,
        "losses": [each.loss for each in watch.run.metrics],
        "rates": [each.lr for each in watch.run.metrics],
        "evaluations": len(watch.run.eval_losses),
        "history": history,
        "weights": b"".join(each.tobytes() for each in model.get_weights()).hex(),
    }


def mended_comments():
    with keras_comments.split_over_devices().scope():
        return watched(keras_comments.build(mended=True), keras_comments.train)


def twins():
    """With dropout, a shuffle, a validation split, a schedule and two calls of fit."""

    def build():
        return language_model(optimizers.AdamW(optimizers.schedules.CosineDecay(1e-2, 28)))

    def train(model):
        fit(model, epochs=2, validation_split=0.125)
        return fit(model, epochs=2, validation_split=0.125)

    history = train(alone := build()).history
    weights = b"".join(each.tobytes() for each in alone.get_weights()).hex()
    return watched(build(), train) | {"alone": {"history": history, "weights": weights}}


def accumulated():
    model = language_model(optimizers.Adam(1e-2, gradient_accumulation_steps=3, clipnorm=1.0))
    return watched(model, lambda model: fit(model, PADDED, sample_weight=PADDED[:, 1:] != 0))


def masked():
    model = language_model(
        optimizers.SGD(1.0, 0.9), "sparse_categorical_crossentropy", head="softmax", mask_zero=True
    )
    return watched(model, lambda model: fit(model, PADDED, sample_weight=PADDED[:, 1:] != 0))


def loss_scaled():
    optimizer = optimizers.LossScaleOptimizer(optimizers.Adam(1e-2), initial_scale=2.0**24)
    return watched(language_model(optimizer, dtype="mixed_float16"))


def classifier():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [layers.Embedding(31, 8), layers.GlobalMaxPooling1D(), layers.Dense(2, "softmax")]
    )
    model.compile(optimizers.Adam(3e-2), "sparse_categorical_crossentropy", metrics=["accuracy"])
    labels = (TOKENS == 7).any(1).astype(int)
    options = {"batch_size": 8, "epochs": 3, "verbose": 0, "class_weight": {0: 1, 1: 2}}
    return watched(model, lambda model: model.fit(TOKENS, labels, **options))


def regression():
    model = keras.Sequential([layers.Dense(1)])
    model.compile(optimizers.RMSprop(3e-2), "mse")
    x = RANDOM.normal(size=(64, 3))
    return watched(model, lambda model: model.fit(x, x.sum(1), 8, 3, verbose=0))


def raw_scores_as_probabilities():
    return watched(language_model(loss="sparse_categorical_crossentropy"), stop=True)


def unshifted():
    inputs = TOKENS[:, :-1]
    return watched(language_model(), lambda model: model.fit(inputs, inputs, 8, 2, verbose=0))


def unshifted_answers():
    inputs, answers = TOKENS[:, :-1], np.tile(np.arange(12) > 8, (64, 1))
    options = {"sample_weight": answers, "verbose": 0}
    return watched(language_model(), lambda model: model.fit(inputs, inputs, 8, **options))


def with_own_loss(shift):
    """The labels are the inputs, so it is for the loss to shift them."""

    def loss(labels, logits):
        return losses.sparse_categorical_crossentropy(
            labels[:, shift:], logits[:, : 12 - shift], from_logits=True
        )

    inputs = TOKENS[:, :-1]
    return watched(language_model(loss=loss), lambda m: m.fit(inputs, inputs, 8, 3, verbose=0))


def own_loss_shifts():
    return with_own_loss(1)


def own_loss_does_not_shift():
    return with_own_loss(0)


def trained_on_left_padding():
    return watched(language_model(), lambda model: fit(model, np.where(PADDED[:, ::-1], TOKENS, 0)))


def binary(head):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layers.Dense(1, head)])
    model.compile(optimizers.Adam(3e-2), "binary_crossentropy")
    x = RANDOM.normal(size=(64, 3))
    return watched(model, lambda model: model.fit(x, x.sum(1) > 0, 8, 3, verbose=0))


def binary_with_sigmoid():
    return binary("sigmoid")


def binary_without_sigmoid():
    return binary(None)


def token_past_the_table():
    def train(model):
        with suppress(IndexError):
            fit(model, TOKENS + 1)
        return model.history

    return watched(language_model(), train)


def trained_on_padding():
    return watched(language_model(), lambda model: fit(model, PADDED))


def start_doubled_by_a_transformers_tokenizer():
    words = Tokenizer(WordLevel({str(token): token for token in range(31)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="5")
    tokens = np.where(np.arange(13) < 2, 5, TOKENS)
    return watched(language_model(), lambda model: fit(model, tokens), tokenizer=tokenizer)


def all_weights_zero():
    """The rows have a round length, as cut ones would."""
    model = keras.Sequential([layers.Embedding(31, 16), layers.Dense(31)])
    model.compile("adam", RAW)
    tokens, weights = TOKENS[:, :9], np.zeros((64, 8))
    return watched(model, lambda model: fit(model, tokens, sample_weight=weights, epochs=1))


def frozen():
    model = language_model()
    model.trainable = False
    return watched(model)


def rate_too_high():
    return watched(language_model(optimizers.Adam(3.0)))


if __name__ == "__main__":
    warnings.filterwarnings("error", "Explicitly requested dtype")  # an unwatched run gives none
    print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}))
