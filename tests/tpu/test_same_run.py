"""A run on a JAX mesh is the run of one CPU."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tiny
from run_kit import Signalling, interrupt, resume
from training_kit import SUMS, chosen, train

SETTINGS = {"steps": 10, "batch_size": 13, "lr": 1e-3, "weight_decay": 0.1}
SETTINGS |= {"eval": 0.1, "eval_every": 5}
LABELLED = [
    {"text": row["prompt"] + "!" * (index % 5), "label": "abc"[index % 3]}
    for index, row in enumerate(SUMS)
]


def assert_same(run, reference):
    assert len(run.metrics) == 10
    for name in ("loss", "grad_norm"):
        got, wanted = ([getattr(step, name) for step in r.metrics] for r in (run, reference))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4)
    assert run.eval_losses == pytest.approx(reference.eval_losses, abs=1e-4)
    got, wanted = (load_file(next(r.model_dir.glob("*.safetensors"))) for r in (run, reference))
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def on_one_cpu(llama, tmp_path_factory):
    return {
        method: train(
            llama, tmp_path_factory.mktemp(method), device="cpu", method=method, **SETTINGS
        )
        for method in ("lora", "full")
    }


@pytest.mark.parametrize(("split", "method"), [(1, "full"), (2, "full"), (8, "lora")])
def test_each_mesh_gives_the_losses_and_weights_of_one_cpu(
    llama, tmp_path, on_one_cpu, caplog, split, method
):
    import jax

    with jax.log_compiles():
        run = train(llama, tmp_path, device="tpu", tensor_parallel=split, method=method, **SETTINGS)
    assert_same(run, on_one_cpu[method])
    assert (chosen(run, "engine"), run.findings) == ("fast", [])
    why = {choice.name: choice.why for choice in run.choices}
    assert "virtual CPU devices" in why["device"]
    assert f"{8 // split} (data) x {split} (model)" in why["devices"]
    programs = ("Compiling jit(_round)", "Compiling jit(_updated)")
    assert 2 <= sum(message.startswith(programs) for message in caplog.messages) <= 4


def test_a_checkpoint_moves_from_one_cpu_to_the_mesh_and_back(llama, tmp_path, on_one_cpu):
    interrupt(llama, tmp_path, 3, device="cpu", **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path, data=SUMS, observer=Signalling(7), device="tpu", tensor_parallel=2)
    assert_same(
        resume(tmp_path, data=SUMS, device="cpu", devices=1, tensor_parallel=1), on_one_cpu["lora"]
    )


@pytest.mark.parametrize(("family", "engine"), [("llama", "fast"), ("bert", "plain")])
def test_a_classifier_trains_as_on_one_cpu(tmp_path, family, engine):
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    save = tiny.save_encoder if family == "bert" else tiny.save
    model = save(tmp_path / "model", family, num_hidden_layers=1, **still)
    reference = train(model, tmp_path / "cpu", LABELLED, device="cpu", **SETTINGS)
    run = train(model, tmp_path / "tpu", LABELLED, device="tpu", devices=2, **SETTINGS)
    assert chosen(run, "engine") == engine
    assert_same(run, reference)
