"""The doctor leaves a run as it would have been, and is reached in each way that is promised."""

import gc
import io
import json
import random
import weakref

import numpy as np
import pytest
import torch

import doctor_kit as kit
import script_runs
import tiny
import truetune
from doctor_kit import alarms, collate, loop, rows, watched
from script_runs import SCRIPTS
from truetune import cli
from truetune.doctor.adapters.pytorch import describe
from truetune.doctor.adapters.pytorch.subject import TorchSubject
from truetune.progress import Observer


def noisy_model():
    return tiny.model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)


def fingerprint(job):
    """The weights that a job ends with, and the next draw of each random stream."""
    random.seed(0)
    np.random.seed(0)
    weights = [weight.detach().numpy().tobytes() for weight in job().parameters()]
    return weights, random.random(), np.random.rand(), torch.rand(1).item()


def trained(job):
    job.train()
    return job.model


def saving(folder):
    return lambda model, step: step == 3 and model.save_pretrained(folder)


JOBS = {
    "dropout and a save": lambda f: loop(noisy_model(), after=saving(f), steps=10)[0],
    "trials of the rate": lambda f: loop(noisy_model(), lr=1.0, steps=10)[0],
    "trials in float32": lambda f: loop(noisy_model().half())[0],
    "trainer": lambda f: trained(
        kit.trainer(f, kit.lora(lora_dropout=0.1), bf16=True, gradient_accumulation_steps=2)
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_weights_and_random_streams_are_bit_identical(name, tmp_path):
    seen = []
    watched(lambda: seen.append(fingerprint(lambda: JOBS[name](tmp_path))))
    assert seen == [fingerprint(lambda: JOBS[name](tmp_path))]


def test_every_hook_is_taken_out(tmp_path):
    def patched():
        return torch.nn.Module.__call__, torch.autograd.backward, torch.optim.Optimizer.__init__

    model, before = tiny.model(), patched()
    watched(loop, model)
    assert patched() == before
    assert not (model._forward_hooks or model._forward_pre_hooks)
    assert "save_pretrained" not in vars(type(model))


def test_a_fault_of_the_doctor_is_only_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(TorchSubject, "_logits", lambda *args: 1 / 0)
    model = noisy_model()
    with truetune.watch(model, out=tmp_path, observer=Observer()) as watch:
        seen = fingerprint(lambda: loop(model)[0])
    assert seen == fingerprint(lambda: loop(noisy_model())[0])
    assert not alarms(watch.run)
    assert "ZeroDivisionError" in watch.findings[0].message


def test_a_model_pickled_under_watch_carries_no_doctor(tmp_path):
    model, kept = tiny.model(), io.BytesIO()
    with truetune.watch(model, out=tmp_path, observer=Observer()):
        loop(model, steps=2)
        torch.save(model, kept)
    assert b"truetune.doctor" not in kept.getvalue()
    loaded = torch.load(io.BytesIO(kept.getvalue()), weights_only=False)
    assert loaded(**collate(rows(2))).loss == model(**collate(rows(2))).loss


@pytest.mark.parametrize("job", [lambda f: loop()[0], lambda f: trained(kit.trainer(f))])
def test_a_model_that_the_script_deletes_is_freed(job, tmp_path):
    def script():
        weight = weakref.ref(next(job(tmp_path).parameters()))
        torch.cuda.empty_cache()
        gc.collect()
        assert weight() is None

    assert not alarms(watched(script))


def test_the_watch_goes_on_after_an_update_is_interrupted():
    def interrupt(*args):
        raise KeyboardInterrupt

    def cell_run_again():
        model = tiny.model()
        optimizer = torch.optim.AdamW(model.parameters())
        loop(model, optimizer=optimizer, steps=2)
        with optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            loop(model, optimizer=optimizer, seed=1)
        optimizer.zero_grad()
        loop(model, optimizer=optimizer, steps=5, seed=2)

    run = watched(cell_run_again)
    assert (alarms(run), len(run.metrics)) == ([], 7)


def test_stop_ends_the_run_at_the_first_error(tmp_path):
    model, steps = tiny.model(), []
    optimizer = torch.optim.AdamW(tiny.model().parameters())
    watch = truetune.watch(model, optimizer, out=tmp_path, stop=True, observer=Observer())
    with pytest.raises(truetune.Stopped, match="weights-not-updated"), watch:
        loop(model, optimizer=optimizer, after=lambda model, step: steps.append(step))
    assert steps == [1]


def test_a_watched_trainer_writes_true_losses_where_its_own_log_is_wrong(tmp_path):
    def job(accepts):
        made = kit.trainer(tmp_path, gradient_accumulation_steps=3, learning_rate=0.0, max_steps=12)
        made.args.logging_steps, made.model_accepts_loss_kwargs = 1, accepts
        return made

    wrong, right = job(False), job(True)
    with truetune.watch(wrong, out=tmp_path / "out", observer=Observer()) as watch:
        wrong.train()
        assert (tmp_path / "out" / "report.html").exists()
    right.train()
    true, logged = ([e["loss"] for e in each.state.log_history[:12]] for each in (right, wrong))
    assert [each.loss for each in watch.run.metrics] == pytest.approx(true, rel=1e-5)
    assert logged != pytest.approx(true, rel=1e-4)
    norms = [entry["grad_norm"] for entry in wrong.state.log_history[:12]]
    assert [each.grad_norm for each in watch.run.metrics] == pytest.approx(norms, rel=1e-5)


def test_the_gradient_norm_is_that_before_clipping_which_is_not_seen():
    clip, norms = torch.nn.utils.clip_grad_norm_, []

    def update(model, optimizer, loss):
        loss.backward()
        norms.append(clip(model.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad()

    run = watched(loop, update=update, steps=12)
    assert [each.grad_norm for each in run.metrics] == pytest.approx(norms, rel=1e-5)


def test_check_answers_before_training_and_changes_nothing(tmp_path):
    def job(checked):
        made = kit.trainer(tmp_path, noisy_model(), gradient_checkpointing=True, warmup_steps=2)
        if checked:
            report = truetune.check(made, observer=Observer())
            assert not alarms(report) and len(report.proofs) == 2
        return trained(made)

    assert fingerprint(lambda: job(True)) == fingerprint(lambda: job(False))


@pytest.mark.parametrize(
    ("code", "job"),
    [
        ("half-precision-weights", lambda f: kit.trainer(f, tiny.model().half())),
        ("answer-truncated", lambda f: kit.sft(f, kit.chats(), max_length=32)),
        (
            "labels-missing",
            lambda f: kit.trainer(f, data=[{"input_ids": [n, 5]} for n in range(9)]),
        ),
        ("learning-rate-too-high", lambda f: kit.trainer(f, learning_rate=1.0)),
    ],
)
def test_check_names_the_fault(code, job, tmp_path):
    assert alarms(truetune.check(job(tmp_path), observer=Observer()))[0] == code


def test_where_weights_cannot_be_read_the_data_is_still_checked(monkeypatch):
    monkeypatch.setattr(describe, "obstacle", lambda model: describe.LAZY)
    run = watched(loop, tiny.model().bfloat16(), rows(end=()))
    assert alarms(run) == ["stop-token-untrained"]
    assert any("device is lazy" in finding.message for finding in run.findings)


def test_an_experiment_that_does_not_fit_is_skipped_and_said_to_be(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 0}))
    run = watched(loop, lr=1.0, steps=14)
    assert alarms(run) == ["loss-spikes"]
    assert not run.findings[0].confirmed
    assert any("no room" in finding.message for finding in run.findings)


def test_wrong_calls_are_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(truetune.UsageError, match="Cannot watch str"):
        truetune.watch("model")
    with pytest.raises(truetune.UsageError, match="no option tokeniser"):
        truetune.watch(tiny.model(), tokeniser=kit.tokenizer())
    with pytest.raises(truetune.UsageError, match="as processing_class"):
        truetune.watch(kit.trainer(tmp_path), tokenizer=kit.tokenizer())
    with pytest.raises(truetune.UsageError, match="Give a Trainer"):
        truetune.check(tiny.model())
    (tmp_path / "script.py").write_text("raise SystemExit(7)")
    for args, status in (["absent.py"], 2), (["--out", ".", "script.py"], 2), (["script.py"], 7):
        with pytest.raises(SystemExit, match=str(status)):
            cli.main(["watch", *args])
    assert "never overwritten" in capsys.readouterr().err


def test_an_adapter_may_be_the_first_to_import_its_framework(tmp_path):
    source = "import truetune.doctor.adapters.pytorch.hooks as hooks\nassert hooks.Hooks._by_watch"
    (tmp_path / "script.py").write_text(source)
    done = script_runs.python(tmp_path, "-m", "truetune", "watch", "--out", "run", "script.py")
    assert done.returncode == 0 and "itself failed" not in done.stderr, done.stderr


def test_under_torchrun_the_processes_are_compared(tmp_path):
    script = ["-m", "truetune", "watch", "--out", tmp_path, SCRIPTS / "torch_processes.py"]
    done = kit.in_two_processes(*script)
    codes = set(script_runs.alarms(script_runs.recorded(tmp_path)))
    assert codes == {"replicas-diverge", "duplicate-rows"}, done.stderr
    healthy, faulty = done.stderr.split("The healthy run is over.")
    assert all(code in faulty and code not in healthy for code in codes)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    means = list(map(float, done.stdout.split()))
    assert [line["loss"] for line in lines] == pytest.approx(means, rel=1e-5)
