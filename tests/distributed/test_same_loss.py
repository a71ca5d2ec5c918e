"""Every layout gives the losses and the model of one process, and holds no more than its share."""

import json
from functools import cache

import pytest
import torch.distributed as dist

import tiny
from mesh_kit import UNEVEN, assert_same, run
from training_kit import SUMS, chosen
from truetune.engine import fast, tree
from truetune.engine.mesh.replicas import Replicas

REPLICAS, FSDP, TENSOR = {"devices": 2}, {"devices": 2, "shard": "on"}, {"tensor_parallel": 2}
MESH = {"devices": 4, "shard": "on", "tensor_parallel": 2}
LABELLED = [{"text": row["prompt"], "label": "abc"[i % 3]} for i, row in enumerate(UNEVEN)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has biases, and most of its weights are in its layers."""
    return tiny.save(tmp_path_factory.mktemp("qwen2"), "qwen2", intermediate_size=512)


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    return cache(lambda method: run(model, tmp_path_factory.mktemp("alone"), **settings(method)))


def settings(method):
    return {"method": method, "eval": SUMS[-3:], "weight_decay": 0.1, "lr": 5e-4}


@pytest.fixture
def shares(monkeypatch, tmp_path_factory):
    """Of the weights and of the optimiser's state: the most that any rank's memory holds."""
    notes = tmp_path_factory.mktemp("shares")

    def held(tensors):
        local = (getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in local}.values())

    def noting(self, *args, step=Replicas.step):
        whole = {
            n: p.shape.numel() for n, p in self._spread.pieces(self._optimizer.parameters).items()
        }
        state = held(self._optimizer.tensors()) / (12 * sum(whole.values()))
        (notes / str(dist.get_rank())).write_text(
            json.dumps([held(self._model.parameters()), state])
        )
        return step(self, *args)

    monkeypatch.setattr(Replicas, "step", noting)
    return lambda: map(max, zip(*(json.loads(p.read_text()) for p in notes.iterdir()), strict=True))


@pytest.mark.parametrize(
    ("layout", "method", "share"),
    [
        (REPLICAS, "lora", 1),
        (FSDP, "lora", 1 / 2),
        (FSDP, "full", 1 / 2),
        (TENSOR, "lora", 1 / 2),
        (MESH, "full", 1 / 4),
    ],
    ids=["replicas", "fsdp-lora", "fsdp-full", "tensor", "2x2"],
)
def test_ten_steps_match_one_process(
    model, tmp_path, monkeypatch, alone, shares, layout, method, share
):
    wanted = alone(method)
    small = tree.Size(100, 100)  # so that ranks get unequal numbers of micro-batches
    monkeypatch.setattr(fast, "cut", lambda branches, _, *rest: tree.cut(branches, small, *rest))
    together = run(model, tmp_path, **settings(method), **layout)
    assert_same(together, wanted)
    assert chosen(together, "engine") == "fast"

    weights, state = shares()
    base = tiny.model("qwen2", intermediate_size=512).num_parameters()
    adapter = int(chosen(wanted, "trained weights").replace(",", "")) if method == "lora" else 0
    if share < 1:  # tensor parallelism copies the embeddings, the norms and one of LoRA's factors
        slack = 1.2 if "tensor_parallel" in layout else 1.02
        assert share <= weights / (4 * (base + adapter)) < share * slack
        assert share <= state < share * slack


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"quantize": "4bit"}),
        ("llama", {"data": LABELLED, "engine": "plain"}),
        ("gemma3_text", {"method": "full"}),
    ],
    ids=["qlora", "plain-classifier", "tied-and-stored-in-bf16"],
)
def test_other_jobs_match_when_sharded(tmp_path, family, options):
    model = tiny.save(tmp_path / "model", family, hidden_size=64, intermediate_size=64)
    if family == "gemma3_text":
        tiny.model(family).bfloat16().save_pretrained(model)
    wanted = run(model, tmp_path / "alone", steps=2, **options)
    assert_same(run(model, tmp_path / "sharded", steps=2, **options, **FSDP), wanted)


def test_a_layer_with_fewer_outputs_than_devices(tmp_path):
    model = tiny.save(tmp_path / "model", "qwen2_moe", **tiny.SHARED_EXPERT)
    assert_same(run(model, tmp_path / "two", **FSDP), run(model, tmp_path / "one"))


@pytest.mark.parametrize("family", ["nystromformer", "longformer"])
def test_a_sharded_model_is_surveyed_as_a_whole_one_is(tmp_path, family):
    """One reads its padding, and the other has idle layers."""
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "attention_window": 8}
    model = tiny.save_encoder(tmp_path / "model", family, **still, max_position_embeddings=512)
    job = {"data": LABELLED, "task": "classify", "steps": 3, "lr": 1e-4}
    assert_same(run(model, tmp_path / "two", **job, **FSDP), run(model, tmp_path / "one", **job))


def test_a_sharded_4_bit_base_spares_the_same_layers(tmp_path):
    model, job = tiny.save(tmp_path / "model", "mamba"), {"quantize": "4bit", "steps": 3}
    assert_same(run(model, tmp_path / "two", **job, **FSDP), run(model, tmp_path / "one", **job))
