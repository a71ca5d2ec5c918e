"""A compiled model is watched like any other, and compiles and trains as it would unwatched."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import doctor_kit as kit
import tiny
import truetune
from doctor_kit import alarms, loop, watched
from truetune.progress import Observer

ROWS = [{name: ids[-14:] for name, ids in row.items()} for row in kit.rows(96)]
ROWS = [row for row in ROWS if len(row["input_ids"]) == 14]
"""Of one length, so that one graph serves."""


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def small():
    return tiny.model(num_hidden_layers=1)


def in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model


def by_layer(model, backend):
    for layer in model.model.layers:
        layer.compile(backend=backend)
    return model


def wrapped(model, backend):
    return torch.compile(model, backend=backend)


def as_a_script(model, compiled, job, folder):
    return watched(lambda: job(compiled(model)))


def compiled_first(model, compiled, job, folder):
    called = compiled(model)
    return watched_first(model, lambda model: called, job, folder)


def watched_first(model, compiled, job, folder):
    with truetune.watch(model, out=folder, observer=Observer()) as watch:
        job(compiled(model))
    return watch.run


def unshifted(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def weights(model):
    return [weight.detach().numpy().tobytes() for weight in model.parameters()]


@pytest.mark.parametrize("way", [in_place, by_layer, wrapped])
@pytest.mark.parametrize("start", [as_a_script, compiled_first, watched_first])
def test_a_wrong_loss_is_named_with_one_compilation(way, start, tmp_path):
    counter = CompileCounterWithBackend("eager")
    run = start(
        small(), lambda m: way(m, counter), lambda m: loop(m, ROWS, loss=unshifted), tmp_path
    )
    assert [finding.code for finding in run.findings] == ["labels-misaligned"]
    assert (len(run.metrics), counter.frame_count) == (6, 1)


@pytest.mark.parametrize("way", [in_place, by_layer, wrapped])
def test_a_healthy_run_is_proved_and_has_the_same_graphs_and_weights(way):
    def job(losses):
        def loss(model, batch):
            value = model(**batch).loss
            losses.append(value.item())
            return value

        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        model, _ = loop(way(small(), counter), ROWS, loss=loss)
        ends.append((weights(model), counter.frame_count, counter.op_count))

    ends, losses = [], []
    job(losses)
    run = watched(job, [])
    assert (run.findings, len(run.proofs)) == ([], 2)
    assert [each.loss for each in run.metrics] == pytest.approx(losses, rel=1e-5)
    assert ends[0] == ends[1]


def test_a_model_may_be_compiled_between_steps():
    def compile_later(model, step):
        if step == 2:
            in_place(model, "eager")

    run = watched(loop, small(), ROWS, after=compile_later)
    assert (run.findings, len(run.metrics)) == ([], 6)


def test_a_loss_inside_the_graph_is_still_weighed():
    def undivided(model, batch):
        halves = ({name: value[half::2] for name, value in batch.items()} for half in (0, 1))
        return sum(model(**half).loss for half in halves)

    run = watched(loop, in_place(small(), "aot_eager"), ROWS, loss=undivided)
    assert [(f.code, f.evidence["kind"]) for f in run.findings] == [
        ("loss-mismatch", "not divided")
    ]


def test_a_relu_before_a_loss_inside_the_graph_is_named():
    model = small()
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits.relu())
    run = watched(loop, in_place(model, "aot_eager"), ROWS)
    assert [f.evidence["kind"] for f in run.findings] == ["relu"]


def test_a_term_added_to_a_loss_inside_the_graph_is_not_taken_for_all_of_it():
    def regularised(model, batch):
        output = model(**batch)
        return output.loss + 1e-3 * output.logits.logsumexp(-1).square().mean()

    run = watched(loop, in_place(small(), "aot_eager"), ROWS, loss=regularised)
    assert not alarms(run) and len(run.proofs) == 2, run.findings


def test_experiments_confirm_a_cause_without_compiling():
    counter = CompileCounterWithBackend("eager")
    run = watched(loop, by_layer(small(), counter), ROWS, lr=1.0, steps=10)
    assert alarms(run) == ["learning-rate-too-high"] and run.findings[0].confirmed
    assert counter.frame_count == 1


def test_a_trainer_is_checked_without_compiling_and_then_watched(tmp_path):
    counter = CompileCounterWithBackend("aot_eager")
    model = in_place(small(), counter)
    trainer = kit.trainer(tmp_path, model, ROWS, gradient_accumulation_steps=2)
    assert len(truetune.check(trainer, observer=Observer()).proofs) == 2
    assert counter.frame_count == 0
    run = watched(trainer.train)
    assert (alarms(run), len(run.proofs), counter.frame_count) == ([], 2, 1)


def test_a_model_inside_a_compiled_function_keeps_its_whole_graph_and_gets_a_note(tmp_path):
    loss = torch.compile(kit.own_loss, backend="eager", fullgraph=True)
    run = watched_first(small(), lambda m: m, lambda m: loop(m, ROWS, loss=loss), tmp_path)
    assert [finding.code for finding in run.findings] == ["not-checked"]
