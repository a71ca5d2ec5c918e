"""Under FSDP2, in two processes. The script also asserts that watched weights are bit-identical."""

import json

import doctor_kit as kit
from script_runs import SCRIPTS


def test_a_sharded_model_gets_its_updates_checked_and_its_experiments():
    done = kit.in_two_processes(SCRIPTS / "torch_sharded.py")
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout.splitlines()[-1])
    alarms = {
        name: [(f["code"], f["confirmed"]) for f in findings if f["severity"] != "note"]
        for name, findings in runs.items()
    }
    assert alarms == {
        "case": [
            ("half-precision-weights", True),
            ("learning-rate-too-high", True),
            ("precision-conflict", False),
        ],
        "mended": [],
        "adapter": [],
        "alpha": [("no-gradient", False)],
        "rate": [("learning-rate-too-high", True)],
        "stale": [("gradient-mismatch", False)],
        "bf16": [("updates-lost", False)],
        "packed": [("attention-leak", True)],
    }
    assert any("other processes' shards was not checked" in f["message"] for f in runs["mended"])
