"""Runs Keras and JAX in processes of their own: back end and devices are set at import."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "doctor" / "scripts"
VIRTUAL_DEVICES = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0",
    "OMP_NUM_THREADS": "1",
}


def needs(*modules):
    absent = [name for name in modules if find_spec(name) is None]
    return pytest.mark.skipif(bool(absent), reason=f"{', '.join(absent)} is not installed")


def python(folder, *args, backend="jax"):
    environment = os.environ | VIRTUAL_DEVICES | {"KERAS_BACKEND": backend}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def results(folder, script, names, backend="jax"):
    done = python(folder, SCRIPTS / script, *names, backend=backend)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def under_watch(folder, script, backend="jax"):
    """What `truetune watch` leaves of an unchanged script."""
    done = python(
        folder, "-m", "truetune", "watch", "--out", "run", SCRIPTS / script, backend=backend
    )
    assert "Traceback" not in done.stderr, done.stderr
    return recorded(folder / "run")


def recorded(run):
    return json.loads((run / "findings.json").read_text())


def alarms(result):
    """The codes of errors and warnings, from a doctor that had no fault of its own."""
    assert not [f["message"] for f in result["findings"] if "itself failed" in f["message"]]
    return [each["code"] for each in result["findings"] if each["severity"] != "note"]
