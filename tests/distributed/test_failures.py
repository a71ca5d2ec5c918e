"""What ends a job on one rank ends it on all, and the run carries on with any number of devices."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import tiny
import truetune
from mesh_kit import SETTINGS, UNEVEN, assert_same, children, run
from run_kit import forked, interrupt, resume, status
from training_kit import codes, stopping_finding
from truetune.engine.fast import FastPath
from truetune.engine.mesh.replicas import Replicas
from truetune.progress import Observer

JOB = SETTINGS | {"steps": 6, "eval": "none"}


class Killing(Observer):
    def __init__(self, step, victim):
        self.step, self.victim = step, victim

    def stepped(self, metrics):
        if metrics.step == self.step:
            self.at = time.monotonic()
            os.kill(self.victim(), signal.SIGKILL)


def newest_child():
    return max(children(), key=lambda child: (child.create_time(), child.pid)).pid


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    return run(llama, tmp_path_factory.mktemp("unbroken"), **JOB)


def test_a_killed_rank_ends_the_job_and_one_device_carries_on(llama, tmp_path, unbroken):
    killing, sharded = Killing(3, newest_child), {"devices": 2, "shard": "on", "save_every": 2}
    with pytest.raises(truetune.Stopped) as raised:
        truetune.train(llama, UNEVEN, out=tmp_path, observer=killing, **JOB, **sharded)
    assert time.monotonic() - killing.at < 60
    (finding,) = raised.value.findings
    assert "device 1 was killed by SIGKILL" in finding.message
    assert_same(resume(tmp_path, llama, UNEVEN, devices=1), unbroken)


def test_two_devices_carry_on_from_one(llama, tmp_path, unbroken):
    interrupt(llama, tmp_path, 2, UNEVEN, **JOB)
    assert_same(resume(tmp_path, llama, UNEVEN, tensor_parallel=2), unbroken)


def test_ctrl_c_saves_and_each_ranks_dropout_carries_on_exactly(llama, tmp_path):
    job = JOB | {"steps": 3, "devices": 2, "dropout": 0.5}
    wanted = run(llama, tmp_path / "unbroken", **job)
    interrupt(llama, tmp_path / "cut", 1, UNEVEN, **job)
    assert_same(resume(tmp_path / "cut", llama, UNEVEN), wanted, tolerance=0)


def in_third_step_of_second_rank(monkeypatch, fault):
    steps = []

    def step(self, *args, step=Replicas.step):
        steps.append(None)
        return step(self, *args)

    def losses(self, rows, weight, losses=FastPath.losses):
        return losses(
            self, rows, fault(weight) if (len(steps), dist.get_rank()) == (3, 1) else weight
        )

    monkeypatch.setattr(Replicas, "step", step)
    monkeypatch.setattr(FastPath, "losses", losses)


def test_one_ranks_error_is_told_once_while_the_other_waits_for_it(llama, tmp_path, monkeypatch):
    def run_out(weight):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    in_third_step_of_second_rank(monkeypatch, run_out)
    with pytest.raises(truetune.Stopped) as raised:
        run(llama, tmp_path, **JOB, devices=2)
    (finding,) = raised.value.findings
    assert "device 1 failed: OutOfMemoryError: Tried to allocate 2 GiB" in finding.message


def test_one_ranks_bad_gradient_reaches_no_ranks_weights(llama, tmp_path, monkeypatch):
    in_third_step_of_second_rank(monkeypatch, lambda weight: weight * torch.nan)
    result = run(llama, tmp_path, **JOB | {"steps": 10}, tensor_parallel=2)
    assert [metrics.step for metrics in result.metrics if metrics.skipped] == [3]
    assert [severity for _, severity in codes(result)] == ["warning"]


def test_a_sharded_run_names_the_module_and_the_rows_that_are_not_finite(tmp_path):
    model, folder = tiny.model(), tiny.save(tmp_path / "model")
    model.model.embed_tokens.weight.data[tiny.tokenizer().convert_tokens_to_ids("~")] = torch.nan
    model.save_pretrained(folder)
    rows = [row | {"prompt": row["prompt"] + "~"} for row in UNEVEN]
    finding = stopping_finding(folder, tmp_path / "run", rows, **JOB, devices=2, shard="on")
    assert (finding.code, finding.evidence["module"]) == ("loss-not-finite", "model.embed_tokens")
    assert finding.evidence["rows"]


def test_no_rank_outlives_a_killed_loop(llama, tmp_path):
    def myself():
        (tmp_path / "ranks").write_text(" ".join(str(child.pid) for child in children()))
        return os.getpid()

    job = JOB | {"out": tmp_path / "run", "devices": 2, "observer": Killing(1, myself)}
    assert status(forked(lambda: truetune.train(llama, UNEVEN, **job))) == -signal.SIGKILL
    ranks = [int(pid) for pid in (tmp_path / "ranks").read_text().split()]
    assert len(ranks) == 2
    deadline = time.monotonic() + 60
    while any(map(is_alive, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(pid):
    try:  # an orphan stays a zombie where nobody reaps it
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
