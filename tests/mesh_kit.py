"""Jobs on several CPU processes, and their twins on one."""

import gc
import os
import signal
import sys
import traceback

import numpy as np
import psutil
import torch
from safetensors.torch import load_file

from training_kit import SUMS, train
from truetune.engine.mesh import worker

UNEVEN = [
    {"prompt": row["prompt"] + " Think." * (index % 5), "answer": row["answer"]}
    for index, row in enumerate(SUMS[:41])
]
"""With a batch size of 5, an epoch ends in a step of one row."""
SETTINGS = {"steps": 10, "batch_size": 5, "lr": 2e-3, "precision": "fp32", "device": "cpu"}


def forbid_coalesced_collectives():
    """Over gloo they corrupt the heap, too rarely for a test to see: `Cut.joined` says how."""

    def refuse(*_):
        raise AssertionError("a coalesced collective ran, as those of DTensor do")

    for name in ("allgather", "allgather_into_tensor", "allreduce", "reduce_scatter_tensor"):
        torch.library.impl(f"c10d::{name}_coalesced_", "BackendSelect", refuse)


class Forked:
    """Stands in for `crew.spawn`, whose new interpreter would spend seconds on imports."""

    def __init__(self, descriptor, env):
        self.pid, self._status = os.fork(), None
        if not self.pid:
            try:
                gc.freeze()  # nothing that owned a descriptor closes it again
                captured = sys.stderr.fileno()
                os.closerange(3, descriptor)
                os.closerange(descriptor + 1, 1024)
                os.dup2(2, captured)  # or a socket would take its number, and get the warnings
                os.environ.update(env)
                forbid_coalesced_collectives()
                worker.main(descriptor)
            finally:
                traceback.print_exc()
                os._exit(1)

    def kill(self):
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


def run(model, out, data=UNEVEN, **options):
    return train(model, out, data, **SETTINGS | options)


def children():
    return set(psutil.Process().children(recursive=True))


def assert_same(got, wanted, tolerance=1e-4):
    """Each step's loss and gradient norm, the evaluations, and the saved model."""
    for name in ("loss", "grad_norm"):
        curves = ([getattr(m, name) for m in each.metrics] for each in (got, wanted))
        np.testing.assert_allclose(
            *curves, rtol=tolerance if name == "grad_norm" else 0, atol=tolerance
        )
    assert got.eval_losses.keys() == wanted.eval_losses.keys()
    for step, loss in wanted.eval_losses.items():
        assert abs(got.eval_losses[step] - loss) < tolerance
    assert_same_model(got.model_dir, wanted.model_dir, tolerance)


def assert_same_model(got, wanted, tolerance=1e-4):
    assert {path.name for path in got.iterdir()} == {path.name for path in wanted.iterdir()}
    for path in wanted.glob("*config.json"):
        assert sorted((got / path.name).read_text().replace(",", "").splitlines()) == sorted(
            path.read_text().replace(",", "").splitlines()
        )
    (path,) = wanted.glob("*.safetensors")
    ours, theirs = load_file(got / path.name), load_file(path)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, rtol=0, atol=tolerance, err_msg=name)
