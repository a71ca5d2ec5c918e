"""What a resumed run accepts, what it refuses, and that it loses nothing."""

import datetime
import shutil
from types import SimpleNamespace

import pytest
import yaml

import tiny
from run_kit import contents, interrupt, jsonl, lines, names, result, resume
from training_kit import SUMS, chosen, codes, train
from truetune import Options, Stopped, UsageError
from truetune.cli import main
from truetune.data import template
from truetune.engine.machine import Machine
from truetune.engine.one_device import OneDevice
from truetune.training.resume import request

SETTINGS = {"rank": 4, "seed": 3, "max_length": 5000, "eval": 0.1, "dropout": 0.1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl")


@pytest.fixture(scope="module")
def unbroken(llama, data, tmp_path_factory):
    return train(llama, tmp_path_factory.mktemp("unbroken"), data, **SETTINGS)


@pytest.fixture(scope="module")
def original(llama, data, tmp_path_factory):
    return interrupt(llama, tmp_path_factory.mktemp("half"), 3, data, save_every=2, **SETTINGS)


@pytest.fixture
def half(original, tmp_path):
    """A run of six steps that was cut off after three, and has since been moved."""
    return shutil.copytree(original, tmp_path / "run")


def refusal(folder, *job, **options):
    before = contents(folder)
    with pytest.raises(UsageError) as raised:
        resume(folder, *job, **options)
    assert contents(folder) == before
    return str(raised.value)


def edit_record(folder, **facts):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["run"] |= facts
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def test_the_command_needs_only_the_folder(half, unbroken, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--resume", "--out", str(half)])
    assert result(half) == result(unbroken.folder)
    assert "restored to step 3" in capsys.readouterr().err


def test_the_first_call_can_be_repeated_with_harmless_changes(half, llama, data, unbroken):
    run = resume(half, llama, data, steps=6, save_every=1, keep_checkpoints=1, **SETTINGS)
    assert result(half) == result(unbroken.folder)
    assert names(half / "checkpoints") == ["step-000006"]
    reasons = [{c.name: c.why for c in each.choices}["batch_size"] for each in (run, unbroken)]
    assert reasons[0] == reasons[1]
    assert set(unbroken.proofs) < set(run.proofs)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.02}, "--lr was 0.01, and is now 0.02"),
        ({"seed": 0}, "--seed was 3, and is now 0"),  # though that is the default
        ({"rank": 16, "steps": 9}, "--rank was 4, and is now 16; --steps was 6, and is now 9"),
        ({"batch_size": 2}, "--batch-size was 4, and is now 2"),
        ({"system": "Be brief."}, "--system was not set, and is now 'Be brief.'"),
        ({"eval": 0.2}, "evaluation rows from 6 to 13"),
        ({"data": SUMS[1:]}, "rows from 58 to 57"),
        ({"data": SUMS[::-1]}, "The data has changed"),
        ({"data": [SUMS[0] | {"answer": "It is 1."}, *SUMS[1:]]}, "as many rows and tokens"),
    ],
)
def test_a_change_that_would_alter_the_run_is_refused_by_name(half, change, words):
    assert words in refusal(half, **change)


def test_another_base_model_is_refused(half, llama, tmp_path):
    other = tiny.model()
    other.model.layers[1].mlp.down_proj.weight.data *= 1.05
    other.save_pretrained(shutil.copytree(llama, tmp_path / "other"))
    assert "The model has changed" in refusal(half, tmp_path / "other")
    deeper = tiny.save(tmp_path / "deeper", num_hidden_layers=3)
    assert "the checkpoint has no base_model.model.model.layers.2" in refusal(half, deeper)


def test_files_may_move_and_the_day_may_change(llama, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    tiny.save(first / "model", chat_template="{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    jsonl(first / "a.jsonl", SUMS[4:])
    jsonl(first / "held.jsonl", SUMS[:4])
    monkeypatch.chdir(first)
    unbroken = train("model", tmp_path / "unbroken", "a*.jsonl", eval="held.jsonl")
    interrupt("model", "run", 2, "a*.jsonl", eval="held.jsonl")

    monkeypatch.chdir(tmp_path)
    run = first.rename(second) / "run"
    later = SimpleNamespace(
        today=lambda: datetime.date(2040, 1, 1), fromisoformat=datetime.date.fromisoformat
    )
    monkeypatch.setattr(template, "datetime", SimpleNamespace(**vars(datetime) | {"date": later}))
    assert f"MODEL of {run} is not at {first}/model" in refusal(run)
    assert "Give --eval" in refusal(run, "second/model", "second/a.jsonl")
    interrupt("second/model", run, 4, "second/a.jsonl", eval="second/held.jsonl", resume=True)
    monkeypatch.chdir(run)
    resume(".")
    assert result(run) == result(unbroken.folder)


def test_other_hardware_leaves_the_old_machines_settings_behind(half, unbroken):
    asked = yaml.safe_load((half / "config.yaml").read_text())["run"]["asked"]
    asked |= {"device": "cuda", "max_memory": 2**20}
    edit_record(half, hardware="a card", asked=asked, memory={"budget": 1, "peak": 1})
    run = resume(half, precision="bf16", engine="plain", device=None)
    assert (chosen(run, "precision"), chosen(run, "engine")) == ("bf16", "plain")
    losses = [[each.loss for each in ran.metrics] for ran in (run, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


def test_like_hardware_cuts_micro_batches_alike_whatever_is_free(llama, tmp_path, monkeypatch):
    rows = [row | {"prompt": f"{n} " + row["prompt"] * 5} for n, row in enumerate(SUMS)]
    with monkeypatch.context() as patch:
        patch.setattr(Machine, "free_memory", lambda _: 4 * 2**20)
        tight = train(llama, tmp_path / "tight", rows, batch_size=8, steps=3)
        out = interrupt(llama, tmp_path / "run", 1, rows, batch_size=8, steps=3)
    roomy = resume(shutil.copytree(out, tmp_path / "roomy"), data=rows, max_memory="1GiB")
    run = resume(out, data=rows)
    assert (
        chosen(run, "micro-batch") == chosen(tight, "micro-batch") != chosen(roomy, "micro-batch")
    )
    assert result(out) == result(tight.folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "full", "optimizer": "adamw-8bit", "weight_decay": 0.1, "lr": 1e-3},
        {"precision": "fp16", "engine": "plain", "dora": True},
    ],
)
def test_a_device_that_runs_ahead_is_caught_up_with(llama, tmp_path, monkeypatch, settings):
    settings = settings | {"eval": 0.1, "eval_every": 4}
    unbroken = train(llama, tmp_path / "unbroken", **settings)
    runs_ahead = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(OneDevice, "runs_ahead", runs_ahead, raising=False)
    out = interrupt(llama, tmp_path / "run", 2, **settings)
    assert [line["step"] for line in lines(out) if "loss" in line] == [1, 2, 3]
    assert "Give the same data again" in refusal(out)
    resume(out, data=SUMS)
    assert result(out) == result(unbroken.folder)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_cuda_graphs_carry_on_with_the_restored_tensors(tmp_path, dropout):
    model = tiny.save(tmp_path / "model", hidden_size=256, initializer_range=0.03)
    settings = {"steps": 20, "lr": 3e-3, "dropout": dropout, "eval": 0.1, "eval_every": 6}
    unbroken = train(model, tmp_path / "unbroken", **settings)
    run = resume(interrupt(model, tmp_path / "run", 9, **settings), data=SUMS)
    assert chosen(run, "accelerators") == chosen(unbroken, "accelerators")
    losses = [[each.loss for each in ran.metrics] for ran in (run, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)


def test_a_run_from_an_adapter_resumes(llama, tmp_path, unbroken):
    whole = train(llama, tmp_path / "whole", adapter=unbroken.folder)
    out = interrupt(llama, tmp_path / "run", 2, adapter=unbroken.folder)
    resume(out, data=SUMS, adapter=shutil.copytree(unbroken.folder, tmp_path / "moved"))
    assert result(out) == result(whole.folder)


def test_a_folder_cannot_give_leave_to_run_code(half):
    edit_record(half, asked={"trust_remote_code": True})
    options = Options(out=half, resume=True)
    assert not request(None, None, options, ["out", "resume"]).options.trust_remote_code


def test_skipped_steps_are_remembered(llama, tmp_path, monkeypatch):
    losses = OneDevice.step

    def failing(self, rows, lr):
        self._optimizer.loss_scale.fill_(float("nan"))
        return losses(self, rows, lr)

    monkeypatch.setattr(OneDevice, "step", failing)
    out = interrupt(llama, tmp_path, 2)
    assert [(line["grad_norm"], line["skipped"]) for line in lines(out)] == [("nan", True)] * 2
    with pytest.raises(Stopped) as raised:
        resume(out, data=SUMS)
    assert [(f.code, f.evidence["step"]) for f in raised.value.findings] == [
        ("steps-skipped", 1),
        ("loss-not-finite", 3),
    ]


def test_a_damaged_checkpoint_is_passed_over(half, unbroken):
    for step in (3, 2):
        path = half / f"checkpoints/step-00000{step}/optimizer-00001.safetensors"
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
        if step == 3:
            run = resume(shutil.copytree(half, half.with_name("copy")))
    assert codes(run) == [("checkpoint-damaged", "warning")]
    assert result(run.folder) == result(unbroken.folder)
    assert "step-000003/optimizer-00001.safetensors is not as it was written" in refusal(half)


def test_a_finished_run_is_left_as_it_is(unbroken, llama, data):
    before = contents(unbroken.folder)
    for run in (resume(unbroken.folder), resume(unbroken.folder, llama, data, **SETTINGS)):
        assert (run.metrics, run.eval_losses) == (unbroken.metrics, unbroken.eval_losses)
        assert chosen(run, "task") == "chat"
    assert contents(unbroken.folder) == before
    assert "--steps was 6" in refusal(unbroken.folder, steps=12)
    assert "The data has changed" in refusal(unbroken.folder, llama, SUMS[2:])


@pytest.mark.parametrize(
    ("out", "words"), [(None, "--resume needs --out"), ("new/run", "Give MODEL and DATA")]
)
def test_with_no_run_to_carry_on_nothing_is_left(tmp_path, monkeypatch, out, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=words):
        resume(out)
    assert names(tmp_path) == []
