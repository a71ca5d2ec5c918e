"""Runs that are cut off, and what their folders hold."""

import json
import os
import signal
import traceback

import pytest

import truetune
from training_kit import SUMS
from truetune.progress import Observer


class Signalling(Observer):
    """Sends this process the signals once it hears of `step`."""

    def __init__(self, step, *signals):
        self.step, self.signals, self.said = step, signals or [signal.SIGINT], []

    def stepped(self, metrics):
        for number in self.signals if metrics.step == self.step else ():
            signal.raise_signal(number)

    def stage(self, doing):
        self.said.append(doing)


def interrupt(model, out, after, data=SUMS, **options):
    """Ctrl-C after that step. The settings are those of `training_kit.train`."""
    options = {"steps": 6, "lr": 1e-2, "eval": "none"} | options
    with pytest.raises(KeyboardInterrupt):
        truetune.train(model, data, out=out, observer=Signalling(after), **options)
    return out


def resume(out, model=None, data=None, observer=None, **options):
    observer = observer or Observer()
    return truetune.train(model, data, out=out, resume=True, observer=observer, **options)


def forked(work):
    """Starts a process that has all imports behind it, and gives its id."""
    if process := os.fork():
        return process
    try:
        signal.alarm(300)  # a lock that was held at the fork must not hang the suite
        work()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def status(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def lines(folder):
    """Of metrics.jsonl, read as strict JSON, without the timings."""

    def refuse(constant):
        raise ValueError(constant)

    text = (folder / "metrics.jsonl").read_text()
    parsed = (json.loads(line, parse_constant=refuse) for line in text.splitlines())
    return [{name: x for name, x in line.items() if name != "seconds"} for line in parsed]


def result(folder):
    """All that two runs have in common if they are bit-identical."""
    weights = {
        str(path.relative_to(folder)): path.read_bytes()
        for kind in ("model", "best")
        for path in (folder / kind).glob("*.safetensors")
    }
    assert weights
    return lines(folder), weights


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def jsonl(path, rows=SUMS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
