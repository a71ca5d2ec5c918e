"""A close look adds no copy of the logits or of a gradient to the run's peak of memory."""

from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import doctor_kit as kit
import tiny
from doctor_kit import alarms, loop, watched
from truetune.doctor.adapters.pytorch import logits, samples
from truetune.doctor.adapters.pytorch.kept import Kept

VOCABULARY = 16_000
POSITION = 4 * 4 * VOCABULARY
"""The bytes of one position's logits in a batch of four rows, which are about 40 long."""


@pytest.fixture(autouse=True)
def pieces_in_proportion(monkeypatch):
    monkeypatch.setattr(logits, "CHUNK", 4 * VOCABULARY)


def peak(job, *args, **kwargs):
    """The most bytes that new tensors took at once, and the job's result."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = job(*args, **kwargs)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(accumulate(e.nbytes() for e in events if e.name() == "[memory]")), result


def sliced(model, batch):
    return F.cross_entropy(*kit.logits_and_labels(model, batch))


def transposed(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).logits[:, :-1].mT, batch["labels"][:, 1:])


def after_calls_that_are_dropped(model, batch):
    for _ in range(5):
        model(**batch)
    return model(**batch).loss


LOOPS = {
    "the model's loss": {},
    "bf16": {"autocast": torch.bfloat16},
    "a loss on a slice": {"loss": sliced},
    "a loss on the transpose": {"loss": transposed},
    "calls with no backward pass": {"loss": after_calls_that_are_dropped},
}


@pytest.mark.parametrize("name", LOOPS)
def test_watching_does_not_raise_the_peak(name):
    models = [kit.lora(tiny.model(vocab_size=VOCABULARY)) for _ in range(2)]
    alone, _ = peak(loop, models[0], steps=2, **LOOPS[name])
    beside, run = peak(watched, loop, models[1], steps=2, **LOOPS[name])
    assert not alarms(run) and len(run.proofs) == 2
    # A loss may leave out the last position, which the doctor then has in three tensors.
    assert beside - alone < 4 * POSITION


CHANGES = {
    "none": lambda x: x,
    "the last position cut": lambda x: x[:, :-1],
    "the first position cut": lambda x: x[:, 1:],
    "a temperature": lambda x: x / 2,
    "a token barred": lambda x: x.index_fill(-1, torch.tensor([7]), -torch.inf),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_logits_come_back_whatever_the_loss_did_to_them(name):
    made = torch.randn(2, 5, 50, requires_grad=True) + 3 * torch.arange(5)[:, None]
    kept = Kept(made)
    kept.lighten([CHANGES[name](made).log_softmax(-1)[..., 0].sum()])
    torch.testing.assert_close(kept.take(), made)


def test_an_offloading_hook_unpacks_each_tensor_once():
    def offloaded(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach()], list.pop):
            return model(**batch).loss

    assert len(watched(loop, loss=offloaded).proofs) == 2


LAYOUTS = {
    "bf16": torch.Tensor.bfloat16,
    "transposed": lambda dense: dense.T.contiguous().T,
    "sparse": lambda dense: dense.to_sparse(1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_gradient_is_sampled_and_measured_without_a_copy(name):
    dense = torch.zeros(VOCABULARY, 64)
    dense[::50] = torch.randn(VOCABULARY // 50, 64).bfloat16()
    gradient = LAYOUTS[name](dense)
    used, (taken, norm) = peak(lambda: (samples.sample({"": gradient}), samples._norm(gradient)))
    assert used < dense.nbytes / 8
    assert taken[""].any() and np.array_equal(taken[""], samples.sample({"": dense})[""])
    assert norm == pytest.approx(dense.double().norm().item(), rel=1e-5)
