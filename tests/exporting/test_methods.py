"""Quantised bases, vision wrappers and classifiers, from `train` to a merged folder."""

import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

import tiny
import truetune
from export_kit import IDS, as_trained, export, logits, quick_run, save_base, share_lost, tensors

WIDE = {"hidden_size": 64, "intermediate_size": 128}
LABELLED = [{"text": f"{n} apples", "label": ("even", "odd")[n % 2]} for n in range(8)]


@pytest.mark.parametrize("options", [{}, {"dora": True, "target_modules": "q_proj"}])
def test_a_4bit_run_is_merged_into_the_weights_that_it_saw(tmp_path, options):
    base = save_base(tmp_path / "base", **WIDE)
    run = quick_run(base, tmp_path / "run", quantize="4bit", **options)
    trained = as_trained(run, "4bit")
    out = export(run, tmp_path / "out").path
    torch.testing.assert_close(logits(out), trained, atol=1e-4, rtol=0)
    assert (logits(run.model_dir) - trained).abs().max() > 0.1  # on the unquantised base
    assert export(run, tmp_path / "model.gguf", dtype="f32").comparison.share < 1e-3


def test_an_8bit_run_differs_only_by_the_rounding_of_activations(tmp_path):
    base = save_base(tmp_path / "base", **WIDE)
    run = quick_run(base, tmp_path / "run", quantize="8bit")
    out = export(run, tmp_path / "out").path
    assert share_lost(logits(out), as_trained(run, "8bit"), logits(run.model_dir)) < 1
    name = "model.layers.0.mlp.up_proj"
    adapter = tensors(run.model_dir)
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    frozen = tensors(out)[f"{name}.weight"] - b @ a
    steps = 127 * frozen / frozen.abs().amax(1, keepdim=True)
    torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_checkpoint_becomes_an_ordinary_one(tmp_path, bits):
    whole, packed = save_base(tmp_path / "whole", **WIDE), tmp_path / "packed"
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(whole, quantization_config=settings)
    model.save_pretrained(packed)
    tiny.tokenizer().save_pretrained(packed)
    run = quick_run(packed, tmp_path / "run", target_modules="q_proj,v_proj,up_proj")
    out = export(run, tmp_path / "out").path
    assert tensors(out).keys() == tensors(whole).keys()
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    if bits == 4:
        torch.testing.assert_close(logits(out), as_trained(run), atol=1e-4, rtol=0)
    else:  # bitsandbytes rounds the activations too, so only the weights can be exact
        name, held = "model.layers.0.mlp.down_proj", tensors(packed)
        unpacked = held[f"{name}.weight"] * held[f"{name}.SCB"][:, None] / 127
        torch.testing.assert_close(tensors(out)[f"{name}.weight"], unpacked)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"lr": 1e-5}),
        ("gemma3", {"quantize": "4bit"}),
        ("qwen3_5", {}),
        ("qwen3_5", {"method": "full"}),
    ],
)
def test_a_vision_wrapper_keeps_its_names_and_its_tower(tmp_path, family, options):
    base = tmp_path / "base"
    tiny.vision_wrapper(family).bfloat16().save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    run = quick_run(base, tmp_path / "run", **options)
    done = export(run, tmp_path / "out", dtype="f32")
    assert done.comparison.divergence < 1e-12
    out = done.path
    before, after = tensors(base), tensors(out)
    assert after.keys() == before.keys()
    moved = [name for name in before if not torch.equal(before[name].float(), after[name])]
    assert moved
    assert all("language_model" in name or "lm_head" in name for name in moved)
    assert (out / "preprocessor_config.json").exists()
    served = AutoModelForImageTextToText.from_pretrained(out)(input_ids=IDS).logits
    trained = as_trained(run, options.get("quantize", "none"))
    torch.testing.assert_close(served, trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("bert", "lora"), ("bert", "full")]
)
def test_a_classifier_has_its_head_and_its_labels(tmp_path, family, method):
    base = tmp_path / "base"
    if family == "bert":
        config = AutoConfig.for_model("bert", **tiny.SHAPE)
        AutoModelForMaskedLM.from_config(config).bfloat16().save_pretrained(base)
        tiny.tokenizer(None).save_pretrained(base)
    else:
        save_base(base, dtype=torch.bfloat16)
    run = quick_run(base, tmp_path / "run", LABELLED, task="classify", method=method)
    out = export(run, tmp_path / "out", dtype="f32").path
    model, info = AutoModelForSequenceClassification.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert model.config.id2label == {0: "even", 1: "odd"}
    assert model.config.architectures == [type(model).__name__]
    loader = AutoPeftModelForSequenceClassification if method == "lora" else type(model)
    trained = loader.from_pretrained(
        str(run.model_dir), dtype=torch.float32, pad_token_id=model.config.pad_token_id
    )
    expected = trained(input_ids=IDS).logits
    torch.testing.assert_close(model(input_ids=IDS).logits, expected, atol=1e-5, rtol=0)
    with pytest.raises(truetune.UsageError, match="--format merged"):
        export(run, tmp_path / "model.gguf")
