"""Three public bug threads, rebuilt small: each gets its codes, and is clean once it is mended."""

import json

import peft
import pytest
import torch
import transformers

import doctor_kit as kit
import script_runs
import tiny
from doctor_kit import alarms, watched
from truetune import cli

LOOP = str(script_runs.SCRIPTS / "torch_loop.py")


def codes_in(folder):
    return script_runs.alarms(script_runs.recorded(folder))


def test_a_loop_whose_loss_is_none(llama, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["watch", "--out", str(tmp_path), LOOP, llama, "--broken"])
    assert codes_in(tmp_path) == ["labels-missing", "labels-shape", "duplicate-rows"]
    assert "labels-missing" in (tmp_path / "report.html").read_text()
    said = capsys.readouterr().err
    assert "AttributeError: 'NoneType' object has no attribute 'backward'" in said
    assert "runpy" not in said


def test_the_mended_loop_is_clean_and_its_losses_are_kept(llama, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["watch", "--out", str(tmp_path), LOOP, llama])
    assert not codes_in(tmp_path)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    printed = map(float, capsys.readouterr().out.split())
    assert {line["step"]: line["loss"] for line in lines} == pytest.approx(
        dict(enumerate(printed, 1)), rel=1e-5
    )


def full_fine_tune(folder, dtype, lr, **precision):
    job = kit.trainer(
        folder, tiny.model().to(dtype), learning_rate=lr, max_steps=12, logging_steps=3, **precision
    )
    job.train()
    return [entry["loss"] for entry in job.state.log_history if "loss" in entry]


def test_a_full_fine_tune_whose_loss_reads_zero(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    logged = []
    run = watched(lambda: logged.extend(full_fine_tune(tmp_path, torch.float16, 0.5, fp16=True)))
    assert logged[-1] == 0
    assert alarms(run) == [
        "half-precision-weights",
        "learning-rate-too-high",
        "precision-conflict",
        "loss-not-finite",
    ]
    assert run.findings[0].confirmed and run.findings[1].confirmed
    better = run.findings[1].evidence["better_lr"]
    assert f"learning_rate={better:g}" in run.findings[1].fix
    assert not alarms(watched(full_fine_tune, tmp_path, torch.float32, better, bf16=True))


def defects(folder, base, dtype, task_type="SEQ_CLS", cast=False):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, dtype=dtype)
    config = peft.LoraConfig(r=8, task_type=task_type)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    if cast:
        peft.cast_mixed_precision_params(model, torch.float16)
    job = kit.trainer(
        folder, model, kit.classed(), label_names=["labels"], optim="adamw_torch", bf16=cast
    )
    job.train()
    job.save_model(folder)


def test_a_classifier_whose_loss_is_nan_after_one_update(llama, tmp_path):
    run = watched(defects, tmp_path, llama, torch.float16)
    assert alarms(run) == ["half-precision-weights", "loss-not-finite"]
    assert run.findings[0].confirmed
    assert "cast_mixed_precision_params" in run.findings[0].fix
    assert not alarms(watched(defects, tmp_path, llama, torch.float16, cast=True))


def test_its_workaround_leaves_the_head_unsaved(llama, tmp_path):
    run = watched(defects, tmp_path, llama, torch.float32, task_type=None)
    assert alarms(run) == ["saved-model-differs"]
    assert run.findings[0].evidence["tensors"] == ["score.weight"]
