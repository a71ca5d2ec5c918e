"""Every format gives the same curve, and `explain` shows it."""

import io
import json
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from truetune import UsageError, explain
from truetune.cli import main
from truetune.doctor.logs import console, events, reading

LOSSES = {10: 2.5, 20: 2.0, 30: 1.5, 40: 1.25}
HISTORY = [{"step": step, "loss": loss, "epoch": step / 100} for step, loss in LOSSES.items()]
STATE = {"log_history": [*HISTORY, {"step": 40, "train_loss": 1.8, "train_runtime": 9}]}
BROKEN = "step,loss\n10,2.5\n20,2.4\n30,nan\n40,nan\n"


def lines(pattern, head=""):
    return head + "".join(pattern.format(s=s, x=x) + "\n" for s, x in LOSSES.items())


def with_bars():
    """As the Trainer prints, through the real tqdm, with a bar that lags."""
    out = io.StringIO()
    for _ in tqdm(range(2), desc="Loading checkpoint shards", file=out):
        pass
    with tqdm(total=40, file=out, mininterval=99) as bar:
        for step in range(1, 41):
            bar.update()
            if step in LOSSES:
                bar.write(str({"loss": str(LOSSES[step]), "epoch": "0.01"}), file=out)
        bar.write(str({"train_runtime": 9, "train_loss": 1.8}), file=out)
    return out.getvalue()


FORMATS = {
    "trainer state": json.dumps(STATE, indent=2),
    "log_history alone": json.dumps(HISTORY),
    "LLaMA-Factory": lines('{{"current_steps": {s}, "loss": {x}, "eval_loss": null}}') + '{"cur',
    "Lightning": lines("0,{s},{x},,9", "epoch,step,train_loss_step,val_loss,aux_loss\n"),
    "semicolons": lines("{s};{x}", "Step;Loss\n").replace(".", ","),
    "Trainer's console": with_bars(),
    "notebook table": lines(
        "{s}\t{x}\tNo log", "[40/40 00:09]\nStep\tTraining Loss\tValidation Loss\n"
    ),
    "model card": lines(
        "| {x} | 0.1 | {s} | No log | {{'f1': 0.3}} |",
        "Results\n\n| Training Loss | Epoch | Step | Validation Loss | F1 |\n|:-:|:-:|:-:|:-:|\n",
    ),
    "table with spaces": lines("{s}   {x}", "Step Training Loss\n"),
    "a loss of another name": lines("{s},{x},7,9", "step,train/mlm_loss,best_loss,loss_scale\n"),
    "bar with a loss of another name": lines("steps: 5%|█▎ | {s}/40 [00:01, avr_loss={x}]"),
    "litgpt": lines("Epoch 1 | iter {s} step {s} | loss train: {x}, val: n/a | iter time: 9 ms"),
    "own loop": lines("2025-01-02 10:11:12 INFO step {s} | aux_loss 9 | loss {x} | lr 1e-4"),
    "settings in JSON first": lines("step {s} loss {x}", '{"lr": 0.001, "aux_loss": 0.01}\n'),
    "nested JSON lines": lines('{{"step": {s}, "metrics": {{"loss": {x}}}}}'),
    "colours": lines("\x1b[32mIter {s}:\x1b[0m Train loss {x}, Learning Rate 1.000e-05"),
    "Megatron": lines(" iteration   {s}/  40 | lm loss: {x:E} | loss scale: 1.0 | grad norm: 1"),
    "bar with postfix": lines("\r 5%|#  | {s}/40 [00:01<00:09, 2.0it/s, loss={x}]"),
    "two processes": lines("[rank0] step={s} loss=tensor({x})\n[rank1] step={s} loss=tensor({x})"),
    "resumed": "step,loss\n10,2.5\n20,2.0\n30,9\n20,2.0\n30,1.5\n40,1.25\n",
    "counted within epochs": "".join(
        f"epoch {s // 30} step {(s - 1) % 20 + 1} loss {x}\n" for s, x in LOSSES.items()
    ),
}


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*args, given=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
        with pytest.raises(SystemExit) as ending:
            main(["explain", *map(str, args)])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_losses(name):
    result = explain(io.StringIO(FORMATS[name]))
    assert (result.losses, result.unit, result.findings) == (LOSSES, "step", [])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["Trainer's console", "notebook table", "counted within epochs"])
def test_console_output_may_be_cut_into_blocks_anywhere(name, newline, monkeypatch):
    for size in range(1, 40):
        monkeypatch.setattr(console, "BLOCK", size)
        assert explain(io.StringIO(FORMATS[name].replace("\n", newline))).losses == LOSSES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["trainer state", "Lightning", "Trainer's console"])
def test_files_saved_on_windows(name, encoding, tmp_path):
    (tmp_path / "log").write_text(FORMATS[name], encoding, newline="\r\n")
    assert explain(tmp_path / "log").losses == LOSSES


def test_console_output_without_bars_is_counted_by_epoch_or_entry():
    text = "".join(f"{{'loss': {x}, 'epoch': {s / 100}}}\n" for s, x in LOSSES.items())
    assert explain(io.StringIO(text)).losses == {s / 100: x for s, x in LOSSES.items()}
    (found,) = explain(io.StringIO("loss: 2\nloss: nan\n")).findings
    assert (found.evidence["step"], found.evidence["counted_by"]) == (2, "entry")


def test_keras_running_mean_is_undone():
    losses = [4, 2, 3, 1]
    bars = [f"\x1b[1m{n}/4\x1b[0m ━━ 0s - loss: {sum(losses[:n]) / n:.4f}" for n in range(1, 5)]
    result = explain(io.StringIO("Epoch 1/1\n" + "\b\b\r".join(bars) + " - val_loss: 1.5\n"))
    assert list(result.losses.values()) == pytest.approx(losses)
    assert result.eval_losses == {4: 1.5}


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_events(tmp_path, new_style):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "runs" / "today") as writer:
        writer.add_text("args", "loss: 7")
        for step, loss in LOSSES.items():
            writer.add_scalar("train/loss", loss, step, new_style=new_style)
        writer.add_scalar("eval/loss", 1.5, 40, new_style=new_style)
        writer.add_scalar("train/train_loss", 1.8, 40, new_style=new_style)
    result = explain(tmp_path)
    assert (result.losses, result.eval_losses) == (LOSSES, {40: 1.5})
    (file,) = tmp_path.rglob("*tfevents*")
    assert explain(io.BytesIO(file.read_bytes()[:-9])).losses == LOSSES


@pytest.mark.parametrize("new_style", [False, True])
def test_a_tags_events_are_parsed_once(tmp_path, monkeypatch, new_style):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    losses = {step: 3 - step / 256 for step in range(1, 400)}
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("eval/loss", 0.1, 1, new_style=True, double_precision=True)
        for step, loss in losses.items():
            writer.add_scalar("train/loss", loss, step, new_style=new_style)
        writer.add_scalar("eval/loss", 0.2, 399, new_style=True, double_precision=True)
    parsed, scalars = [], events._scalars
    monkeypatch.setattr(events, "_scalars", lambda event: parsed.append(event) or scalars(event))
    result = explain(tmp_path)
    assert (result.losses, result.eval_losses) == (losses, {1: 0.1, 399: 0.2})
    assert len(parsed) < 10


def test_events_with_steps_of_any_length_among_other_records(tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    losses = {step: 8 - n / 2 for n, step in enumerate([0, 1, 127, 128, 20_000, 3_000_000, 2**40])}
    with SummaryWriter(tmp_path) as writer:
        for step, loss in losses.items():
            writer.add_histogram("loss", np.arange(9), step)
            writer.add_scalar("train/loss", loss, step)
            writer.add_scalar("train/accuracy", 0.5, step)
    assert explain(tmp_path).losses == losses


@given(st.binary(max_size=40))
def test_a_damaged_event_file_gives_no_traceback(record):
    def framed(content):
        return struct.pack("<QI", len(content), 0) + content + bytes(4)

    with pytest.raises(UsageError, match=r"damaged|holds no loss"):
        explain(io.BytesIO(framed(b"\x1a\x0dbrain.Event:2") + framed(record)))


WORDS = ["loss", "val_loss", "epoch", "step", "nan", "no log", "1", "2.5", "0/0", "3/4", "9" * 400]
MARKS = [" ", ": ", " - ", "|", " [", ",", "\t", "\n", "\n", " - loss: ", "{}", "█"]


@given(st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(MARKS)), max_size=30))
def test_any_text_gives_losses_or_a_refusal(pieces):
    try:
        result = explain(io.StringIO("".join(map("".join, pieces))))
    except UsageError as error:
        refusal = str(error)
    else:
        refusal = None
    assert "holds no loss" in refusal if refusal else result.losses or result.eval_losses


def test_lines_that_differ_only_in_their_digits_are_searched_once(monkeypatch):
    searched, named = [], console._named
    monkeypatch.setattr(console, "_named", lambda shape: searched.append(shape) or named(shape))
    losses = {step: round(3 - step / 4000, 4) for step in range(1, 4000)}
    text = "".join(f"step {step} | loss {loss}\n" for step, loss in losses.items())
    assert explain(io.StringIO(text)).losses == losses
    assert searched == ["step 0 | loss 0.0"]


def test_keras_events_lie_in_two_folders(tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    for folder, losses in {"train": [3, 2, 1, 0.5], "validation": [3, 2, 3, 4]}.items():
        with SummaryWriter(tmp_path / folder) as writer:
            for epoch, loss in enumerate(losses):
                writer.add_scalar("epoch_loss", loss, epoch)
    result = explain(tmp_path)
    assert (result.unit, result.eval_losses) == ("epoch", {0: 3, 1: 2, 2: 3, 3: 4})


def test_a_trainers_folder_gives_its_latest_checkpoint(tmp_path):
    for step, history in {900: HISTORY[:1], 1000: HISTORY}.items():
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert explain(tmp_path).losses == LOSSES


def test_several_runs_in_a_folder_are_not_mixed(tmp_path):
    for name in ("version_0", "version_1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.csv").write_text(BROKEN)
    with pytest.raises(UsageError, match=r"several runs \(version_0, version_1\)"):
        explain(tmp_path)


def test_a_run_folder_gives_its_recorded_cause_and_no_echo(tmp_path):
    recorded = {"code": "updates-lost", "severity": "error", "message": "", "fix": ""}
    (tmp_path / "findings.json").write_text(json.dumps({"findings": [recorded | {"confirmed": 1}]}))
    assert [f.code for f in explain(tmp_path).findings] == ["updates-lost"]
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": "nan"}\n')
    assert [(f.code, f.confirmed) for f in explain(tmp_path).findings] == [("updates-lost", False)]


@pytest.mark.parametrize(
    "damage", [{"evidence": None}, {"severity": "grave"}, {"code": []}, {"fix": 3}, {"more": 1}]
)
def test_a_damaged_record_of_findings_is_refused(command, tmp_path, damage):
    recorded = {"code": "updates-lost", "severity": "error", "message": "", "fix": ""}
    (tmp_path / "findings.json").write_text(json.dumps({"findings": [recorded | damage]}))
    status, _, err = command(tmp_path)
    assert status == 2
    assert "damaged" in err


def test_a_gradient_norm_that_watch_could_not_see_is_no_fault():
    line = '{{"step": {}, "loss": 2.0, "grad_norm": "nan", "skipped": false}}\n'
    found = explain(io.StringIO("".join(map(line.format, range(1, 40))))).findings
    assert [each.code for each in found] == ["loss-flat"]


def test_the_command_draws_the_curve_and_gives_causes(command):
    status, out, _ = command(given=BROKEN)
    assert status == 1
    assert re.search("[\u2801-\u28ff]", out)
    assert "error[loss-not-finite]: The loss is not finite from step 30 on." in out
    assert "1. half-precision-weights" in out
    assert "confirmed" not in out


def test_json(command):
    status, out, _ = command("-", "--json", given=BROKEN)
    (found,) = json.loads(out)["findings"]
    assert (status, found["code"], found["confirmed"]) == (1, "loss-not-finite", False)
    status, out, _ = command("--json", given=FORMATS["Lightning"])
    assert (status, json.loads(out)["findings"]) == (0, [])


def test_a_code_gives_its_page(command):
    status, out, _ = command("updates-lost")
    assert status == 0
    assert "mixed_bfloat16" in out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["loss-flatt"], "Did you mean loss-flat"),
        (["absent.json"], "Cannot read absent.json"),
        (["."], "holds none of metrics.jsonl"),
        (["-"], "holds no loss"),
    ],
)
def test_a_wrong_call_names_its_cause(command, args, words):
    status, out, err = command(*args, given="Hello")
    assert (status, out) == (2, "")
    assert words in err


def test_a_log_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 10)
    with pytest.raises(UsageError, match="grep loss"):
        explain(io.StringIO(BROKEN))


@given(st.lists(st.tuples(st.integers(-5, 50), st.floats(), st.floats()), min_size=1, max_size=40))
def test_any_numbers_are_drawn_and_judged(rows):
    from truetune.display.plot import plot

    text = "step,loss,val_loss\n" + "".join(f"{s},{x},{y}\n" for s, x, y in rows)
    result = explain(io.StringIO(text))
    assert max(line.cell_len for line in plot(result.losses, result.eval_losses, "step", 80)) <= 80


def test_it_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "truetune", "explain", "-"]
    done = subprocess.run(command, input=BROKEN, capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert done.returncode == 1
    assert not imported & {"torch", "transformers", "pyarrow", "jinja2", "tensorboard"}
