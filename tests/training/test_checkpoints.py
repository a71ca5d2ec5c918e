"""What a checkpoint holds, when it is written, and how many are kept."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from run_kit import names
from training_kit import SUMS, train
from truetune.engine import state_files
from truetune.engine.machine import Machine
from truetune.engine.one_device import OneDevice
from truetune.engine.optimizer import AdamW
from truetune.training import loop


def test_the_last_few_are_kept_without_the_base_and_without_pickles(llama, tmp_path):
    run = train(llama, tmp_path, steps=9, save_every=2, keep_checkpoints=3)
    assert names(tmp_path / "checkpoints") == ["step-000004", "step-000006", "step-000008"]
    files = list((tmp_path / "checkpoints/step-000008").iterdir())
    assert {file.suffix for file in files} == {".safetensors", ".json"}
    weights = load_file(tmp_path / "checkpoints/step-000008/weights-00001.safetensors")
    adapter = load_file(run.model_dir / "adapter_model.safetensors")
    assert {name.replace(".default", "") for name in weights} == set(adapter)


def test_by_default_time_decides_and_pauses_count_in_no_step(llama, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def taking(seconds, method):
        def timed(*args, **keywords):
            clock.now += seconds
            return method(*args, **keywords)

        return timed

    monkeypatch.setattr(loop, "time", clock)
    for name, seconds in {"step": 100, "evaluate": 3, "save": 7}.items():
        monkeypatch.setattr(OneDevice, name, taking(seconds, getattr(OneDevice, name)))
    run = train(llama, tmp_path, SUMS, steps=9, eval=0.1, eval_every=9)
    # A save takes ten seconds with its probe, so the second waits for five hundred.
    assert names(tmp_path / "checkpoints") == ["step-000003", "step-000008"]
    assert [each.seconds for each in run.metrics] == [100] * 9


def views_and_optimizer(seed, precision):
    block = torch.randn(4, 6, generator=torch.Generator().manual_seed(seed))
    views = {"a": torch.nn.Parameter(block[:, :2]), "b": torch.nn.Parameter(block[:, 2:])}
    optimizer = AdamW(views, weight_decay=0, max_grad_norm=1, scales_loss=precision == "fp16")
    return block, optimizer, Machine(torch.device("cpu"), precision)


@pytest.mark.parametrize(
    ("before", "after", "scale"), [("fp16", "fp16", 8), ("fp16", "bf16", 1), ("bf16", "fp16", 4096)]
)
def test_shards_are_restored_into_the_same_memory(tmp_path, monkeypatch, before, after, scale):
    monkeypatch.setattr(state_files, "SHARD_BYTES", 32)
    block, optimizer, machine = views_and_optimizer(0, before)
    for tensor in optimizer.state().values():
        tensor.fill_(8)
    state_files.save(tmp_path, optimizer, machine, weights_only=False)
    drawn = torch.rand(3)

    other_block, other, machine = views_and_optimizer(1, after)
    held = other.state()
    state_files.restore(tmp_path, other, machine, weights_only=False)
    assert len(list(tmp_path.glob("weights-*"))) == 2
    assert torch.equal(other_block, block)
    assert held.pop("loss_scale") == scale
    assert all((tensor == 8).all() for tensor in held.values())
    assert torch.equal(torch.rand(3), drawn)
