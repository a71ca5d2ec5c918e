"""The doctor on Keras' `fit`, on both back ends. The runs are in scripts/keras_runs.py."""

import numpy as np
import pytest

import truetune
from script_runs import alarms, needs, results, under_watch

pytestmark = needs("jax", "keras", "keras_hub", "grain")

CASE = {"answer-truncated", "start-token-doubled", "updates-lost"}
ON_BOTH = ["twins", "accumulated", "rate_too_high", "raw_scores_as_probabilities"]
# Each run on JAX costs seconds of compiling, so what is the same on both is tried on torch.
HEALTHY = ["masked", "loss_scaled", "classifier", "regression"]
HEALTHY += ["own_loss_shifts", "binary_with_sigmoid"]
FAULTY = {
    "unshifted": "labels-misaligned",
    "trained_on_padding": "loss-on-padding",
    "unshifted_answers": "labels-misaligned",
    "own_loss_does_not_shift": "labels-misaligned",
    "trained_on_left_padding": "loss-on-padding",
    "binary_without_sigmoid": "loss-mismatch",
    "token_past_the_table": "token-untrained",
    "start_doubled_by_a_transformers_tokenizer": "start-token-doubled",
    "all_weights_zero": "no-targets",
    "frozen": "no-gradient",
}


@pytest.fixture(scope="module")
def on_jax(tmp_path_factory):
    return results(tmp_path_factory.mktemp("jax"), "keras_runs.py", [*ON_BOTH, "mended_comments"])


@pytest.fixture(scope="module")
def on_torch(tmp_path_factory):
    names = [*ON_BOTH, *HEALTHY, *FAULTY]
    return results(tmp_path_factory.mktemp("torch"), "keras_runs.py", names, "torch")


@pytest.fixture(params=["on_jax", "on_torch"])
def runs(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_an_unchanged_keras_hub_script_gets_its_three_causes(tmp_path, backend):
    found = under_watch(tmp_path, "keras_comments.py", backend)
    assert sorted(alarms(found)) == sorted(CASE)
    fixes = " ".join(each["fix"] for each in found["findings"])
    assert all(word in fixes for word in ("sequence_length", "add_start_token", "mixed_bfloat16"))
    assert {each.code for each in truetune.explain(tmp_path / "run").findings} >= CASE


def test_with_the_fixes_it_is_clean(on_jax):
    mended = on_jax["mended_comments"]
    assert alarms(mended) == []
    assert len(mended["proofs"]) == 2
    assert mended["losses"][-1] < mended["losses"][0]


def test_a_watched_run_ends_with_the_same_weights_and_log(runs):
    run = runs["twins"]
    assert run["findings"] == []
    assert run["weights"] == run["alone"]["weights"]
    for name, logged in run["alone"]["history"].items():
        assert run["history"][name] == pytest.approx(logged, rel=1e-6)


def test_each_steps_own_loss_and_rate_are_kept_across_calls_of_fit(runs):
    run = runs["twins"]
    assert np.reshape(run["losses"], (4, 7)).mean(1)[2:] == pytest.approx(run["history"]["loss"])
    cosine = 1e-2 * (1 + np.cos(np.pi * np.arange(28) / 28)) / 2
    assert run["rates"] == pytest.approx(cosine, rel=1e-4)
    assert run["evaluations"] == 4


def test_accumulated_batches_are_one_step_whose_loss_leaves_padding_out(runs):
    run = runs["accumulated"]
    assert [each["code"] for each in run["findings"]] == ["loss-diluted"]
    assert (len(run["losses"]), len(run["proofs"])) == (8, 2)
    assert run["losses"][0] == pytest.approx(np.log(31), rel=0.03)
    assert run["history"]["loss"][0] < 0.8 * np.log(31)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_raise_nothing(on_torch, name):
    assert alarms(on_torch[name]) == []
    assert len(on_torch[name]["losses"]) == 24


def test_a_high_rate_is_confirmed_by_experiment(runs):
    assert alarms(runs["rate_too_high"]) == ["learning-rate-too-high"]
    found = runs["rate_too_high"]["findings"][0]
    assert found["confirmed"]
    assert "learning_rate=0." in found["fix"]


def test_stop_ends_the_run_at_a_wrong_loss_and_leaves_the_model_whole(runs):
    run = runs["raw_scores_as_probabilities"]
    assert alarms(run) == ["loss-mismatch"]
    assert "from_logits=True" in run["findings"][0]["fix"]
    assert (run["history"], len(run["losses"])) == (None, 1)
    assert np.isfinite(np.frombuffer(bytes.fromhex(run["weights"]), "float32")).all()


@pytest.mark.parametrize(("name", "code"), FAULTY.items())
def test_faults_are_named(on_torch, name, code):
    assert alarms(on_torch[name]) == [code]
