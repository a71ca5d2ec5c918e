"""Runs that end by a signal or a full disk, and are resumed."""

import errno
import os
import random
import resource
import shutil
import signal
import sys
from functools import partial
from itertools import count

import pytest

import truetune
from run_kit import Signalling, contents, forked, lines, names, result, resume, status
from training_kit import SUMS, train
from truetune import UsageError
from truetune.progress import Observer

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
JOB = {"steps": 24, "batch_size": 2, "dropout": 0.2, "eval": 0.05, "eval_every": 5, "lr": 0.03}


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    return result(train(llama, tmp_path_factory.mktemp("unbroken"), **JOB).folder)


def die_at(moment):
    """SIGKILL at that one of the process's dealings with files, or a little after it."""
    events, delay = count(), random.Random(moment).choice([0, 0.002, 0.01])

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def heard(event, args):
        ours = event.startswith(("open", "os.", "shutil.")) and "/killed" in str(args[:1])
        if ours and next(events) == moment:
            signal.setitimer(signal.ITIMER_VIRTUAL, delay) if delay else die()

    signal.signal(signal.SIGVTALRM, die)
    sys.addaudithook(heard)


def test_twenty_kills_change_no_bit(llama, tmp_path, unbroken):
    out, draws, kills, mid_save = tmp_path / "killed", random.Random(0), 0, 0

    def sitting(moment):
        die_at(moment)
        train(llama, out, resume=True, save_every=1, **JOB)

    moments = [*range(2, 40, 12), *(draws.randrange(40, 130) for _ in range(100))]
    while kills < 20:
        ending = status(forked(partial(sitting, moments.pop(0))))
        if ending == 0:  # the run was over before its moment came
            assert result(out) == unbroken
            shutil.rmtree(out)
            continue
        assert ending == -signal.SIGKILL
        kills += 1
        mid_save += any(out.glob("checkpoints/.*.partial"))
    assert mid_save >= 3
    run = resume(out, llama, SUMS)
    assert result(out) == unbroken
    assert [each.step for each in run.metrics] == list(range(1, 25))
    assert not list(out.rglob(".*.partial"))


@pytest.mark.parametrize("stage", ["Saving the model", "Loading what was saved"])
def test_a_model_counts_only_once_it_is_proved(llama, tmp_path, unbroken, stage):
    class Dying(Observer):
        def stage(self, doing):
            if doing == stage:
                os.kill(os.getpid(), signal.SIGKILL)

    def sitting():
        truetune.train(llama, SUMS, out=tmp_path, observer=Dying(), save_every=11, **JOB)

    assert status(forked(sitting)) == -signal.SIGKILL
    assert "loaded afresh" in resume(tmp_path, data=SUMS).proofs[-1]
    assert result(tmp_path) == unbroken


@pytest.mark.parametrize(
    ("signals", "step", "ending"),
    [
        ([signal.SIGINT], 10, KeyboardInterrupt()),  # with an evaluation due
        ([signal.SIGTERM, signal.SIGTERM], 24, SystemExit(143)),
    ],
)
def test_a_signal_saves_and_exits(llama, tmp_path, unbroken, signals, step, ending):
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    observer = Signalling(step, *signals)
    with pytest.raises(type(ending)) as raised:
        truetune.train(llama, SUMS, out=tmp_path, observer=observer, **JOB)
    assert raised.value.args == ending.args
    assert handlers == list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    assert observer.said[-1].endswith(f"truetune train --resume --out {tmp_path}")
    assert f"step-{step:06}" in names(tmp_path / "checkpoints")
    assert (tmp_path / "report.html").exists()
    resume(tmp_path, data=SUMS)
    assert result(tmp_path) == unbroken


def test_a_second_ctrl_c_quits_at_once(llama, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        truetune.train(
            llama, SUMS, out=tmp_path, observer=Signalling(2, signal.SIGINT, signal.SIGINT), **JOB
        )
    assert names(tmp_path / "checkpoints") == []


class Filling(Observer):
    """From `step` on, the system refuses to let any file grow past `size`."""

    def __init__(self, step, size):
        self.step, self.size = step, size

    def stepped(self, metrics):
        if metrics.step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.size))


@pytest.mark.parametrize(
    ("step", "size", "file", "whole"),
    [
        (12, 40_000, "checkpoints/step-000014", 7),
        (24, 40_000, "", 21),
        (8, 1_500, "metrics.jsonl", 7),
    ],
)
def test_a_full_disk_leaves_the_last_checkpoint_whole_and_says_so(
    llama, tmp_path, unbroken, step, size, file, whole
):
    out, message = tmp_path / "run", tmp_path / "message"

    def sitting():
        with pytest.raises(UsageError) as raised:
            truetune.train(llama, SUMS, out=out, observer=Filling(step, size), save_every=7, **JOB)
        message.write_text(str(raised.value))

    assert status(forked(sitting)) == 0
    said = message.read_text()
    assert said.startswith(f"Cannot write {out}/{file}")
    assert f": {os.strerror(errno.EFBIG)}. The checkpoint of step {whole} is whole." in said
    assert said.endswith(f"truetune train --resume --out {out}")
    assert lines(out)
    assert not [*out.rglob(".*.partial"), *out.glob("model")]
    resume(out, data=SUMS)
    assert result(out) == unbroken


def test_a_second_process_cannot_write_a_live_run(llama, tmp_path):
    refusals = []

    def second():
        before = contents(tmp_path)
        with pytest.raises(UsageError, match="Another process is writing"):
            train(llama, tmp_path, resume=True)
        assert contents(tmp_path) == before

    class Joined(Observer):
        def stage(self, doing):
            if doing in ("Reading the data", "Saving the model"):
                refusals.append(status(forked(second)))

    truetune.train(llama, SUMS, out=tmp_path, steps=2, observer=Joined())
    assert refusals == [0, 0]
