"""LoRA on a tiny keras-hub Llama, from templated text with one long system prompt.

It knows nothing of truetune. As it stands it has three faults; `mended` applies their fixes.
"""

from unittest import mock

import keras
import keras_hub
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

SPECIAL = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
SYSTEM = "Tu écris les appréciations du bulletin."


def turn(role, text):
    return f"<|start_header_id|>{role}<|end_header_id|>{text}<|eot_id|>"


def rows():
    marks = np.random.default_rng(0).integers(0, 21, (24, 2))
    return [
        "<|begin_of_text|>"
        + turn("system", SYSTEM)
        + turn("user", f"{first}, {second}")
        + turn("assistant", "En progrès." if second > first else "Attention.")
        for first, second in marks
    ]


def in_the_layers_dtype(layer, dtype, **options):
    """As earlier Keras made LoRA's weights. Today's makes them float32, which cures one fault."""
    return keras.Layer.add_weight(layer, **options)


def build(mended):
    keras.utils.set_random_seed(0)
    tokens = ["<pad>", *SPECIAL, "<|eot_id|>", *sorted(ByteLevel.alphabet()), "es"]
    tokenizer = keras_hub.tokenizers.Llama3Tokenizer({t: n for n, t in enumerate(tokens)}, ["e s"])
    preprocessor = keras_hub.models.Llama3CausalLMPreprocessor(tokenizer, sequence_length=32)
    if mended:
        preprocessor.sequence_length, preprocessor.add_start_token = 128, False
    backbone = keras_hub.models.Llama3Backbone(
        vocabulary_size=len(tokens),
        num_layers=1,
        num_query_heads=2,
        num_key_value_heads=2,
        hidden_dim=16,
        intermediate_dim=32,
        dtype="mixed_bfloat16" if mended else "bfloat16",
    )
    with mock.patch.object(keras.layers.EinsumDense, "add_weight", in_the_layers_dtype):
        backbone.enable_lora(rank=8)
    model = keras_hub.models.Llama3CausalLM(backbone, preprocessor)
    model.compile(
        optimizer=keras.optimizers.AdamW(5e-3, weight_decay=0.01),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model


def split_over_devices():
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
    layout = keras.distribution.LayoutMap(mesh)
    layout[".*self_attention.*(query|key|value)/kernel"] = (None, "model", None)
    layout[".*feedforward_(gate|intermediate)_dense/kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layout, batch_dim_name="batch")


def train(model):
    return model.fit(rows(), batch_size=4, epochs=3, verbose=0)


if __name__ == "__main__":
    if keras.backend.backend() == "jax":
        keras.distribution.set_distribution(split_over_devices())
    train(build(mended=False))
