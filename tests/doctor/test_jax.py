"""The doctor on a jitted step with sharded weights. The runs are in scripts/jax_*.py."""

import pytest

from script_runs import alarms, needs, results, under_watch

pytestmark = needs("jax", "optax")

HEALTHY = ["shuffled", "other_seed", "accumulated", "partly_frozen", "with_a_state", "copied"]
FAULTY = {
    "in_order": "data-not-shuffled",
    "updates_round_away": "updates-lost",
    "state_thrown_away": "optimizer-state-lost",
    "result_thrown_away": "weights-not-updated",
}
OTHERS = ["no_step", "explicitly_sharded"]

PROVED = ["by_hand", "one_hot_in_bf16", "capped", "inputs_shifted", "masked_model", "classifier"]
PROVED += ["with_dropout"]
UNCHECKED = ["smoothed", "preferences", "with_advantages", "two_tokens_ahead", "in_parts"]
WRONG = {
    "not_shifted": "labels-misaligned",
    "shifted_twice": "labels-misaligned",
    "shifted_backwards": "labels-misaligned",
    "minus_100_scored": "loss-on-prompt",
    "padding_counted": "loss-on-padding",
    "divided_by_all": "loss-mismatch",
    "softmax_twice": "loss-mismatch",
    "no_softmax": "loss-mismatch",
    "wrong_axis": "loss-mismatch",
    "not_causal": "attention-leak",
    "updates_subtracted": "loss-spikes",
}
PROOF = "the loss is the mean over each step's targets"


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    return results(tmp_path_factory.mktemp("jax"), "jax_losses.py", [*PROVED, *UNCHECKED, *WRONG])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return results(tmp_path_factory.mktemp("jax"), "jax_runs.py", [*HEALTHY, *FAULTY, *OTHERS])


def test_an_unchanged_script_with_its_sources_in_order(tmp_path):
    found = under_watch(tmp_path, "jax_instructions.py")
    assert alarms(found) == ["data-not-shuffled"]
    assert found["findings"][0]["evidence"]["step"] in (20, 21, 40, 41)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_raise_nothing(runs, name):
    assert alarms(runs[name]) == []
    assert len(runs[name]["losses"]) == 60


@pytest.mark.parametrize(("name", "code"), FAULTY.items())
def test_faults_are_named(runs, name, code):
    assert alarms(runs[name]) == [code]


def test_a_watched_run_ends_with_the_same_weights(runs):
    assert runs["shuffled"]["weights"] == runs["shuffled"]["alone"]["weights"]


def test_loss_and_rate_are_found_by_name_in_a_state(runs):
    run = runs["with_a_state"]
    assert run["losses"][0] == pytest.approx(runs["shuffled"]["losses"][0], rel=0.01)
    assert run["rates"] == pytest.approx([1e-2] * 60)


def test_a_function_that_is_no_step_runs_and_is_said_to_be_unchecked(runs):
    (note,) = runs["no_step"]["findings"]
    assert note["code"] == "not-checked"
    assert "scalar loss" in note["message"]


def test_the_loss_of_a_sharded_step_with_donated_arguments_is_proved(runs):
    assert PROOF in runs["shuffled"]["proofs"]
    assert PROOF in runs["with_a_state"]["proofs"]
    assert PROOF in runs["explicitly_sharded"]["proofs"]
    assert alarms(runs["explicitly_sharded"]) == []


@pytest.mark.parametrize("name", PROVED)
def test_a_right_loss_is_proved_however_it_is_written(losses, name):
    assert alarms(losses[name]) == []
    assert PROOF in losses[name]["proofs"]


@pytest.mark.parametrize("name", UNCHECKED)
def test_a_loss_that_cannot_be_checked_is_said_to_be_so(losses, name):
    run = losses[name]
    assert (alarms(run), PROOF in run["proofs"]) == ([], False)
    assert any(each["message"].startswith("The loss's value was not") for each in run["findings"])


@pytest.mark.parametrize(("name", "code"), WRONG.items())
def test_a_wrong_loss_is_named(losses, name, code):
    assert alarms(losses[name])[0] == code


def test_a_misreported_loss_is_recorded_as_the_mean_over_the_targets(losses):
    assert losses["divided_by_all"]["losses"][0] == pytest.approx(
        losses["by_hand"]["own_losses"][0]
    )
    assert min(losses["divided_by_all"]["losses"]) > max(losses["divided_by_all"]["own_losses"])
