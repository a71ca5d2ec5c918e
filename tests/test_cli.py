import io
import json
import os
import re
import subprocess
import sys
from dataclasses import field, fields, make_dataclass
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

import tiny
from truetune import Options, api
from truetune.cli import flags, main
from truetune.options import flag

ROWS = [{"prompt": f"What follows {n}?", "answer": f"Là: {n + 1}"} for n in range(8)]
NO_ROOM = ("--max-length", "12")


@pytest.fixture
def truetune(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(arg) for arg in args])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def job(llama, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return llama, data


def test_help_lists_every_option_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "truetune", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "matplotlib", "jinja2"}
    words = re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
    assert all(flag(option.name) in words for option in fields(Options))


def test_version(truetune):
    assert truetune("--version") == (0, f"truetune {version('truetune')}\n", "")


@pytest.mark.parametrize(
    ("args", "expected"), [([], None), (["--dry-run"], True), (["--no-dry-run"], False)]
)
def test_a_boolean_option_becomes_a_switch(monkeypatch, args, expected):
    switch = field(default=False, metadata={"group": "Run", "help": "Do nothing."})
    monkeypatch.setattr(flags, "Options", make_dataclass("Options", [("dry_run", bool, switch)]))
    app, given = typer.Typer(), {}
    app.command()(flags.takes_options(lambda **options: given.update(options)))
    CliRunner().invoke(app, args)
    assert given == {"config": None, "dry_run": expected}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["tune"], "No such command"),
        (["train", "model"], "DATA"),
        (["train", "model", "data", "--epoch", "1"], "epochs"),
        (["check", "model", "data", "--lr", "x"], "error: --lr takes a number above 0, not 'x'."),
        (["show", "model", "data", "--config", "a\x1b.yaml"], r"--config file a\x1b.yaml"),
        (["show", "model", "data", "--limit", "0"], "limit"),
    ],
)
def test_a_wrong_call_is_status_2_with_its_cause(truetune, args, words):
    status, out, err = truetune(*args)
    assert (status, out) == (2, "")
    assert words in err


@pytest.mark.parametrize(
    ("raised", "ending"),
    [
        (KeyboardInterrupt(), (130, "", "")),
        (OSError(28, "No space left"), (2, "", "error: [Errno 28] No space left\n")),
    ],
)
def test_an_interruption_leaves_no_traceback(truetune, monkeypatch, raised, ending):
    def train(*args, **options):
        raise raised

    monkeypatch.setattr(api, "train", train)
    assert truetune("train", "model", "data") == ending


def test_show_json_is_a_line_for_each_sequence_in_file_order(truetune, job):
    status, out, _ = truetune("show", *job, "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0
    assert [line["row"] for line in lines] == list(range(1, 9))
    for line, row in zip(lines, ROWS, strict=True):
        assert list(line) == ["row", "input_ids", "labels"]
        pairs = zip(line["input_ids"], line["labels"], strict=True)
        targets = [token for token, label in pairs if label == token]
        assert tiny.tokenizer().decode(targets) == row["answer"] + "<|im_end|>"


@pytest.mark.parametrize(
    ("args", "rows", "more"),
    [([], [1, 2, 3], True), (["--start", 7], [7, 8], False), (["--limit", 1], [1], True)],
)
def test_show_prints_a_few_rows_and_says_how_to_see_more(truetune, job, args, rows, more):
    status, out, err = truetune("show", *job, *args)
    assert status == 0
    assert re.findall("⟦(Là.*)⟧", out) == [f"Là: {row}<|im_end|>" for row in rows]
    assert ("--limit N" in err) == more


@pytest.mark.parametrize(
    ("overlong", "status", "severity"), [("stop", 1, "error"), ("drop", 0, "warning")]
)
def test_show_reports_a_row_beyond_those_that_it_prints(truetune, job, overlong, status, severity):
    with job[1].open("a") as data:
        data.write(json.dumps({"prompt": "long " * 50, "answer": "yes"}))
    ending, out, err = truetune("show", *job, "--max-length", 100, "--overlong", overlong)
    assert (ending, out.count("⟦Là"), err.count(f"{severity}[")) == (status, 3, 1)


def test_show_past_the_end_says_so(truetune, job):
    assert truetune("show", *job, "--start", 9)[::2] == (
        2,
        "error: No row from 9 on is trained. Give a lower --start.\n",
    )


def test_show_on_an_ascii_terminal(truetune, job, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert truetune("show", *job)[0] == 0
    assert rb"[[L\xe0: 1<|im_end|>]]" in written.getvalue()


@pytest.mark.parametrize("args", [[], ["--json"]])
def test_show_into_a_closed_pipe_ends_quietly(truetune, job, monkeypatch, args):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert truetune("show", *job, "--limit", 8, *args) == (0, "", "")


@pytest.mark.parametrize("command", ["train", "check", "show"])
def test_an_error_finding_is_status_1_and_printed_once(truetune, job, command):
    status, out, err = truetune(command, *job, *NO_ROOM)
    assert status == 1
    assert (out + err).count("error[answer-truncated]") == 1


@pytest.mark.parametrize("command", ["train", "check", "show"])
def test_missing_data_is_status_2(truetune, llama, command):
    status, out, err = truetune(command, llama, "absent.jsonl")
    assert (status, out) == (2, "")
    assert re.search(r"^error: .*absent\.jsonl", err, re.MULTILINE)


def test_check_json_is_one_object_and_no_run_is_written(truetune, job, tmp_path):
    (tmp_path / "c.yaml").write_text("batch_size: 2\nlr: 0.5\n")
    status, out, _ = truetune("check", *job, "--json", "--config", "c.yaml", "--lr", "0.001")
    report = json.loads(out)
    chosen = {choice["name"]: choice["value"] for choice in report["choices"]}
    assert (status, set(report)) == (0, {"findings", "data", "choices", "proofs"})
    assert (chosen["batch_size"], chosen["lr"]) == (2, 0.001)
    assert report["data"]["rows"] + report["data"]["eval_rows"] == len(ROWS)
    assert not (tmp_path / "runs").exists()


def test_check_json_holds_an_error_finding(truetune, job):
    status, out, _ = truetune("check", *job, "--json", *NO_ROOM)
    assert status == 1
    assert "answer-truncated" in [finding["code"] for finding in json.loads(out)["findings"]]


def test_train_puts_its_result_on_stdout_and_its_progress_on_stderr(truetune, job, tmp_path):
    status, out, err = truetune("train", *job, "--steps", 3, "--eval", 0.25, "--out", "my run")
    assert status == 0
    assert re.match(r"Evaluation loss: [\d.]+ before training, [\d.]+ after 3 steps\n", out)
    assert "my run/model\n" in out
    for words in ("Choices", "⟦Là", "sharing", "proved: ", "step 3/3"):
        assert words in err
    assert "Training loss" in (tmp_path / "my run" / "report.html").read_text(encoding="utf-8")
