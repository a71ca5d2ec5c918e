"""What rules the fast path out, where a few short rows could not show it."""

import pytest
import torch

import tiny
from truetune.engine.head import LogitTransform
from truetune.engine.survey import survey

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}


@pytest.mark.parametrize(
    ("family", "changes", "longest", "obstacle"),
    [
        ("lfm2", {}, 50, "without attention"),
        ("qwen3_5_text", {}, 50, "without attention"),
        ("bloom", {}, 50, "attention interface"),
        (
            "phi3",
            {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
            65,
            "rotary",
        ),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, 64, ""),
        ("llama4_text", {"attention_chunk_size": 8192, "head_dim": 8}, 50, "window"),
    ],
)
def test_obstacles(family, changes, longest, obstacle):
    found = survey(tiny.model(family, **changes), longest).obstacle
    assert obstacle in found if obstacle else not found


@pytest.mark.parametrize(
    ("family", "scale", "cap"),
    [("llama", 1, 0), ("gemma2", 1, 2), ("granite", 1 / 3, 0), ("cohere", 0.5, 0)],
)
def test_what_follows_the_output_layer_is_measured(family, scale, cap):
    logits = survey(tiny.model(family), 50).logits
    assert (logits.scale, logits.cap) == pytest.approx((scale, cap))


def test_an_unknown_change_to_the_logits_is_not_guessed_at():
    given = torch.tensor([1e-3, 1e30, -2.0, 3.0])
    assert LogitTransform.fit(given, given.clamp(-30, 2.5)) is None


def test_dropout_is_noticed():
    assert not survey(tiny.model("gpt2"), 50).random
    found = survey(tiny.model("gpt2", resid_pdrop=0.1), 50)
    assert (found.random, found.attention_dropout) == (True, False)
