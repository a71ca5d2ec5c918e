"""Real interpreters, started by torchrun and by a Jupyter kernel."""

import os
import socket
import subprocess
import sys

import pytest

from mesh_kit import SETTINGS, UNEVEN, assert_same, run
from run_kit import jsonl, resume
from truetune.options import flag
from truetune.training.launcher.crew import LOOPBACK


@pytest.fixture(scope="module")
def alone(llama, tmp_path_factory):
    return run(llama, tmp_path_factory.mktemp("alone"))


def test_two_torchrun_nodes_match_one_process_and_only_the_first_speaks(llama, tmp_path, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    train = ["-m", "truetune", "train", llama, jsonl(tmp_path / "rows.jsonl", UNEVEN), "--out=run"]
    train += ["--eval=none", *(f"{flag(name)}={value}" for name, value in SETTINGS.items())]
    nodes = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        nodes.append(
            subprocess.Popen(
                [*launch, f"--node-rank={rank}", *train],
                cwd=tmp_path / rank,
                env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    try:
        first, second = (node.communicate(timeout=600)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], first + second
    assert "as torchrun started them" in first
    assert "proved" not in second
    assert not list((tmp_path / "1").iterdir())
    assert_same(resume(tmp_path / "0" / "run"), alone)


def test_a_notebook_starts_the_processes_for_rows_in_memory(llama, tmp_path, alone):
    manager = pytest.importorskip("jupyter_client.manager")
    options = SETTINGS | {"out": str(tmp_path), "eval": "none", "devices": 2}
    cell = f"""
import psutil, truetune
run = truetune.train({llama!r}, {UNEVEN!r}, **{options!r})
assert any(choice.name == "devices" for choice in run.choices)
assert not psutil.Process().children()
"""
    with manager.run_kernel() as kernel:
        reply = kernel.execute_interactive(cell, timeout=600, output_hook=lambda message: None)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert_same(resume(tmp_path), alone)
