"""Unusual models, rows and calls either train rightly or are refused with the cause."""

import json

import pytest
import torch
from transformers import AutoModelForMaskedLM, BertConfig, GenerationConfig

import tiny
from training_kit import SUMS, check, chosen, codes, stopping_finding, train
from truetune import UsageError
from truetune.data.order import step_indices


def test_forgetting_an_easy_first_row_is_not_divergence(llama, tmp_path):
    knows = train(llama, tmp_path / "base", SUMS[:1], method="full", steps=60).model_dir
    rows = [{"prompt": f"Spell {n}.", "answer": f"{n * 7919:x}-{n * 104729:o}"} for n in range(30)]
    rows[next(step_indices(30, 1, 0, 1))[0]] = SUMS[0]
    run = train(knows, tmp_path / "run", rows, method="full", batch_size=1, steps=40, lr=3e-3)
    assert run.metrics[-1].loss > 3 * run.metrics[0].loss
    assert not [finding for finding in run.findings if finding.severity != "note"]


@pytest.mark.parametrize(("lr", "steps"), [(1, 60), (5, 10), (1e4, 1)])
def test_a_rate_that_wrecks_even_an_untrained_model_is_named(tmp_path, lr, steps):
    model = tiny.save(tmp_path / "model", initializer_range=0.02)
    finding = stopping_finding(model, tmp_path / "run", lr=lr, steps=steps)
    assert finding.code == "learning-rate-too-high"


def test_a_recurrent_part_beside_attention_is_seen_in_bf16_too(tmp_path):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
    report = check(tiny.save(tmp_path, "falcon_h1", **mamba), precision="bf16")
    assert chosen(report, "engine") == "plain"


def test_an_encoder_is_refused_for_chats_however_small_its_leak(tmp_path):
    config = BertConfig(**tiny.SHAPE | {"initializer_range": 0.02})
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    assert stopping_finding(tmp_path / "model", tmp_path / "run").code == "attention-leak"


def test_a_template_that_adds_tokens_stays_on_the_fast_path(llama, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(tiny.CHATML.replace("<|im_start|>", "<|turn|>"))
    run = train(llama, tmp_path / "run", chat_template=template, engine="fast")
    assert chosen(run, "trained tokens") == [len(tiny.tokenizer())]
    with pytest.raises(UsageError, match="--target-modules"):
        check(llama, chat_template=template, target_modules="lm_head")


def test_a_tokenizer_with_unused_tokens_past_the_embedding_table(tmp_path):
    assert not train(tiny.save(tmp_path / "model", vocab_size=257), tmp_path / "run").findings


def test_proof_rows_fit_a_short_context(tmp_path):
    model = tiny.save(tmp_path, "gpt2", max_position_embeddings=24)
    rows = [{"input_ids": [1, *range(n, n + 22), 2]} for n in range(5, 9)]
    assert codes(check(model, rows)) == []


def test_two_token_rows_in_16_bits(llama):
    rows = [{"input_ids": [5 + n, 2]} for n in range(9)]
    assert codes(check(llama, rows, batch_size=1, precision="bf16")) == []


def test_a_router_that_is_a_linear_layer_gets_no_adapter(tmp_path):
    report = check(tiny.save(tmp_path, "phimoe", num_local_experts=4))
    assert report.ok
    assert "router" not in chosen(report, "target_modules")


def test_a_checkpoints_odd_settings_cost_no_run(tmp_path):
    model = tmp_path / "model"
    tiny.save(model)
    (model / "generation_config.json").write_text('{"pad_token_id": -1, "temperature": 0.5}')
    odd = {"return_dict": False, "attn_implementation": "flash_attention_2"}
    config = json.loads((model / "config.json").read_text()) | odd
    (model / "config.json").write_text(json.dumps(config))
    run = train(model, tmp_path / "run")
    assert GenerationConfig.from_pretrained(run.model_dir).eos_token_id == [2]


def test_corrupt_weights_are_named(tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({}, weights := tmp_path / "pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(UsageError, match="Cannot load the weights"):
        check(tmp_path)


def test_a_run_given_as_the_model_points_to_adapter(llama, tmp_path):
    run = train(llama, tmp_path / "run", steps=1)
    for folder in (run.folder, run.model_dir):
        with pytest.raises(UsageError, match="--adapter"):
            check(folder)


def test_lora_settings_on_a_full_fine_tune_are_not_ignored_silently(llama):
    assert codes(check(llama, method="full", dora=True)) == [("option-unused", "warning")]
