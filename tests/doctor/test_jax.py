"""The doctor on a jitted step with sharded weights. The runs are in scripts/jax_runs.py."""

import pytest

from script_runs import alarms, needs, results, under_watch

pytestmark = needs("jax", "optax")

HEALTHY = ["shuffled", "other_seed", "accumulated", "partly_frozen", "with_a_state"]
FAULTY = {
    "in_order": "data-not-shuffled",
    "updates_round_away": "updates-lost",
    "state_thrown_away": "optimizer-state-lost",
    "result_thrown_away": "weights-not-updated",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return results(tmp_path_factory.mktemp("jax"), "jax_runs.py", [*HEALTHY, *FAULTY, "no_step"])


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
