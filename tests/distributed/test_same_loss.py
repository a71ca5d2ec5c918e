"""Every layout gives the losses and the model of one process."""

from functools import cache

import pytest

from mesh_kit import assert_same, run
from training_kit import SUMS, chosen

LAYOUTS = {
    "replicas": {"devices": 2},
    "fsdp": {"devices": 2, "shard": "on"},
    "tensor": {"tensor_parallel": 2},
    "2x2": {"devices": 4, "shard": "on", "tensor_parallel": 2},
}


@pytest.fixture(scope="module")
def alone(llama, tmp_path_factory):
    return cache(lambda method: run(llama, tmp_path_factory.mktemp("alone"), **settings(method)))


def settings(method):
    return {"method": method, "eval": SUMS[-3:], "weight_decay": 0.1}


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_steps_match_one_process(llama, tmp_path, alone, layout, method):
    together = run(llama, tmp_path, **settings(method), **LAYOUTS[layout])
    assert_same(together, alone(method))
    assert chosen(together, "engine") == "fast"
    assert chosen(together, "devices") == LAYOUTS[layout].get("devices", 2)
