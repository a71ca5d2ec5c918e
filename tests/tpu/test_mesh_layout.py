"""The JAX layout itself: what lies where, what it computes, and what it refuses."""

import sys
from contextlib import closing

import numpy as np
import pytest
import torch

import tiny
from engine_kit import chats, row
from training_kit import check
from truetune import Options, UsageError
from truetune.doctor.agreement import FLOORS, Gap
from truetune.engine import tpu
from truetune.engine.paths import Workload
from truetune.engine.subject import Needs
from truetune.training.remedies import applied


def layout_of(model, longest=100, new_tokens=(), **options):
    options = Options(**{"device": "tpu", "devices": 2} | options)
    needs = Needs(longest, tiny.VOCAB, list(new_tokens), [])
    return closing(tpu.load(model, needs, applied(options, tpu.choose(options, None))))


def assert_exact(layout, rows):
    with layout.perturbed():
        got, true = (layout.measure(rows, way, gradients=True) for way in ("chosen", "plain"))
    gap = Gap.between(got.losses, got.gradients, true.losses, true.gradients)
    floor = FLOORS["bf16"] if layout.precision == "bf16" else Gap(1e-5, 1e-5, 1e-4)
    assert gap.loss < floor.loss and gap.gradient < floor.gradient and gap.tensor < floor.tensor


def shares_held(arrays):
    import jax

    held = {}
    for array in (arrays := jax.tree.leaves(arrays)):
        for shard in array.addressable_shards:
            held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return np.array(list(held.values())) / sum(array.nbytes for array in arrays)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("split", "shard", "share"),
    [(1, "auto", 1 / 8), (2, "auto", 1 / 8), (8, "auto", 1 / 8), (2, "off", 1 / 2)],
)
def test_each_device_holds_its_share(llama, method, split, shard, share):
    with layout_of(llama, devices=8, tensor_parallel=split, shard=shard, method=method) as layout:
        on_mesh = layout._programs
        for arrays in ((on_mesh.frozen, on_mesh.weights), on_mesh.moments, on_mesh.sums):
            assert shares_held(arrays) == pytest.approx([share] * 8, rel=0.05)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {"new_tokens": [5]}), ("gpt_oss", {"method": "full"})],
    ids=["window, soft caps and a tied new token", "sinks and experts"],
)
def test_several_rounds_are_exact(tmp_path, family, options):
    rows = chats(12, prompt=30, turn=20)
    model = tiny.save(tmp_path, family, num_hidden_layers=1, layer_types=["sliding_attention"])
    with layout_of(model, **options) as layout:
        assert len(list(layout._dealer.deal(rows))) > 1
        assert_exact(layout, rows)


def test_long_rows_in_bf16_are_within_rounding(tmp_path):
    """Positions past 256 do not fit bf16, and 640 nodes take several blocks and chunks."""
    model = tiny.save(tmp_path, num_hidden_layers=1)
    with layout_of(model, longest=640, devices=1, precision="bf16", method="full") as layout:
        assert_exact(layout, chats(3, prompt=400, turn=40))
        assert {x.dtype.name for x in layout._programs.weights.values()} == {"float32"}


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """It has dropout, and token 7 makes it overflow."""
    model, folder = tiny.model(num_hidden_layers=1), tmp_path_factory.mktemp("poisoned")
    model.get_input_embeddings().weight.data[7] = torch.inf
    model.save_pretrained(folder)
    with layout_of(str(folder), dropout=0.5, target_modules="v_proj") as layout:
        layout.step([row([3, 4, 5, 6])], 0.1)()
        yield layout


def test_a_step_that_is_not_finite_changes_nothing(poisoned, tmp_path):
    def saved(name):
        (folder := tmp_path / name).mkdir()
        poisoned.save(folder)
        return [path.read_bytes() for path in sorted(folder.glob("[ow]*"))]

    good, bad = row([3, 4, 5, 6]), row([3, 7, 5, 6])
    before = saved("before")
    outcome = poisoned.step([good, bad], 0.1)()
    assert outcome.skipped and np.isnan(outcome.loss)
    assert saved("skipped") == before
    assert poisoned.blame([good, bad])[0] == "model.embed_tokens"
    assert not poisoned.step([good], 0.1)().skipped
    assert saved("after") != before


def test_dropout_is_only_in_steps_and_a_checkpoint_repeats_it(poisoned, tmp_path):
    rows = [row([3, 4, 5, 6, 8, 9])]
    poisoned.save(tmp_path)
    losses = [poisoned.step(rows, 0)().loss for _ in range(2)]
    assert losses[0] != losses[1]
    plain = poisoned.measure(rows, "plain", gradients=False).losses
    np.testing.assert_allclose(poisoned.evaluate(rows), plain, atol=1e-5)
    poisoned.restore(tmp_path)
    assert [poisoned.step(rows, 0)().loss for _ in range(2)] == losses


def test_torch_is_left_as_it_was(poisoned):
    assert "torchax" in sys.modules
    assert not hasattr(torch, "jax")
    assert torch.backends.mha.get_fastpath_enabled()
    assert not hasattr(torch.ops.aten.prod, "no_such_name")


def test_a_round_shrinks_to_fit(tmp_path):
    model = tiny.save(tmp_path, num_hidden_layers=1)
    workload = Workload([chats(12, turn=20)], 1, 100)
    with layout_of(model, devices=1, max_memory="3MiB", target_modules="v_proj") as layout:
        next(layout.fast_routes(workload)).take()
        assert len(list(layout._dealer.deal(workload.steps[0]))) > 1
        assert 0 < layout.memory_plan()["peak"] < 3 * 2**20


def test_weights_that_do_not_fit_are_refused_with_what_helps_on_a_tpu(tmp_path):
    model = tiny.save(tmp_path, hidden_size=256)
    (finding,) = check(model, device="tpu", devices=1, max_memory="1MiB").findings
    assert finding.code == "out-of-memory"
    assert "--devices" in finding.fix and "4bit" not in finding.fix


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": 9}, "finds 8 of 9 devices. Lower --devices"),
        ({"tensor_parallel": 3}, "--tensor-parallel 3 must divide the 8 devices"),
        ({"precision": "fp16"}, "--precision fp16. Leave it out"),
        ({"quantize": "4bit"}, "--quantize 4bit. Leave it out"),
        ({"optimizer": "adamw-8bit"}, "--optimizer adamw-8bit. Leave it out"),
    ],
)
def test_what_a_tpu_cannot_do_is_refused(llama, options, words):
    with pytest.raises(UsageError, match=words):
        check(llama, device="tpu", **options)


def test_a_loss_that_padding_would_change_is_refused(tmp_path):
    model = tiny.save(tmp_path, "qwen3_moe", output_router_logits=True)
    (finding,) = check(model, device="tpu").findings
    assert (finding.severity, finding.fix) == ("error", "Pass --device cuda or cpu.")
    assert "balancing loss" in finding.message


def test_virtual_devices_stand_in_only_when_asked(llama, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")  # JAX has read it, and still looks only at the CPU
    with pytest.raises(UsageError, match=r"finds no TPU.*JAX_PLATFORMS=cpu"):
        check(llama, device="tpu")
