"""Whole runs, against a hand-written loop and the stock libraries."""

import json
import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tiny
import truetune
from training_kit import SUMS, check, chosen, codes, train
from truetune.data.order import step_indices


def hand_written_curve(folder, method, steps, lr, warmup, decay):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    if method == "lora":
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": decay},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer, rows, curve = torch.optim.AdamW(groups), list(truetune.show(folder, SUMS)), []
    for step, indices in enumerate(step_indices(len(rows), 5, 0, steps)):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr * ((step + 1) / warmup if step < warmup else cosine)
        batch = [rows[index] for index in indices]
        count, loss = sum(label != -100 for row in batch for label in row.labels), 0
        for row in batch:
            ids, labels = torch.tensor([row.input_ids]), torch.tensor([row.labels])
            loss += model(input_ids=ids, labels=labels, num_items_in_batch=count).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        curve.append((loss.item(), norm.item(), sum(len(row.input_ids) for row in batch), count))
    return curve


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_twenty_steps_follow_a_hand_written_loop(tmp_path, method, engine):
    model = tiny.save(tmp_path / "model", "qwen2")
    settings = {"steps": 20, "lr": 3e-3, "warmup": 3, "weight_decay": 0.5, "batch_size": 5}
    run = train(model, tmp_path / "run", method=method, engine=engine, **settings)
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    expected = hand_written_curve(model, method, 20, 3e-3, 3, 0.5)
    assert [line["step"] for line in lines] == list(range(1, 21))
    for line, (loss, norm, tokens, targets) in zip(lines, expected, strict=True):
        assert line["loss"] == pytest.approx(loss, abs=1e-5)
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert (line["tokens"], line["targets"]) == (tokens, targets)
    assert not run.findings


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("qwen3_moe", "fast"),
        ("gpt2", "fast"),
        ("lfm2", "plain"),
        ("qwen3_5_text", "plain"),
        ("mamba", "plain"),
    ],
)
def test_experts_and_recurrent_layers_train_by_the_path_that_is_exact(tmp_path, family, engine):
    model = tiny.save(tmp_path / "model", family)
    run, plain = (train(model, tmp_path / e, engine=e, eval=0.1) for e in ("auto", "plain"))
    assert chosen(run, "engine") == engine
    assert codes(run) == ([("fast-path-unfit", "note")] if engine == "plain" else [])
    assert [m.loss for m in run.metrics] == pytest.approx([m.loss for m in plain.metrics], abs=1e-4)
    assert run.eval_losses[6] < run.eval_losses[0]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_stock_libraries_load_a_model_that_answers_and_stops(llama, tmp_path, method):
    rows = [{"prompt": word, "answer": answer} for word, answer in [("a", "one"), ("b", "two")]]
    folder = train(llama, tmp_path / "run", rows, method=method, steps=80).model_dir
    loader = AutoPeftModelForCausalLM if method == "lora" else AutoModelForCausalLM
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "b"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = loader.from_pretrained(str(folder)).generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(answer[0, prompt.input_ids.shape[1] :]) == "two<|im_end|>"
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [2]


@pytest.mark.parametrize("tied", [True, False])
def test_tokens_that_the_base_never_learnt_are_trained_and_saved(tmp_path, tied):
    base = tiny.model(tie_word_embeddings=tied)
    base.get_input_embeddings().weight.data[1] = 0
    base.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    run = train(tmp_path / "model", tmp_path / "run")
    assert chosen(run, "trained tokens") == [1]
    loaded = AutoPeftModelForCausalLM.from_pretrained(str(run.model_dir))
    assert loaded.get_input_embeddings()(torch.tensor([1])).norm() > 0.01


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_16_bit_arithmetic_follows_float32(llama, tmp_path, method, precision):
    half, full = (
        train(llama, tmp_path / p, method=method, precision=p, lr=2e-3) for p in (precision, "fp32")
    )
    assert (chosen(half, "engine"), half.findings) == ("fast", [])
    for got, true in zip(half.metrics, full.metrics, strict=True):
        assert (got.loss, got.grad_norm) == pytest.approx((true.loss, true.grad_norm), rel=0.03)


def test_little_memory_changes_the_plan_and_not_the_curve(tmp_path):
    model = tiny.save(tmp_path / "model", num_hidden_layers=6)
    rows = [row | {"prompt": row["prompt"] * 9} for row in SUMS]
    roomy, tight = (
        train(model, tmp_path / m, rows, max_memory=m, steps=3) for m in ("1GiB", "2.8MiB")
    )
    assert "of 6 layers" in chosen(tight, "checkpointing")
    assert [m.loss for m in tight.metrics] == pytest.approx(
        [m.loss for m in roomy.metrics], abs=1e-5
    )


def test_check_proves_all_that_comes_before_step_1_and_writes_nothing(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = check(llama)
    assert (report.ok, len(report.proofs), list(tmp_path.iterdir())) == (True, 5, [])
    assert 0.2 < report.data["shared_share"] < 0.4
