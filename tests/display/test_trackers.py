"""TensorBoard and Weights & Biases hear a run's numbers. W&B is offline throughout."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from run_kit import interrupt, resume
from training_kit import SUMS, codes, train
from truetune import UsageError


def test_tensorboard_has_each_step_once_after_a_resume(llama, tmp_path):
    interrupt(llama, tmp_path, 4, eval=0.1, report_to="tensorboard", save_every=2)
    (tmp_path / "checkpoints/step-000004").rename(tmp_path / "lost")
    run = resume(tmp_path, data=SUMS)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    steps, losses = zip(*((e.step, e.value) for e in events.Scalars("train/loss")), strict=True)
    assert steps == (1, 2, 3, 4, 5, 6)
    assert losses == pytest.approx([each.loss for each in run.metrics])
    assert {e.step: e.value for e in events.Scalars("eval/loss")} == pytest.approx(run.eval_losses)


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
    homes = dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path / "home"))
    for name, value in (offline | homes).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_gets_numbers_and_settings_and_no_text(llama, tmp_path, wandb, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["truetune", "--system", "A secret."])
    run = train(llama, tmp_path / "run", steps=3, report_to="wandb", system="A secret.")
    (log,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    sent = log.read_bytes()
    assert run.findings == []
    assert all(json.dumps(each.loss).encode() in sent for each in run.metrics)
    assert b"batch_size" in sent
    assert b"secret" not in sent
    assert b"What is" not in sent


def test_a_tracker_that_fails_does_not_end_the_run(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    run = train(llama, tmp_path, steps=2, report_to="tensorboard")
    assert codes(run) == [("tracker-failed", "warning")]
    assert run.model_dir.is_dir()


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match=r"pip install 'truetune\[wandb\]'"):
        train("no model", tmp_path, report_to="tensorboard,wandb")
