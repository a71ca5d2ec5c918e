"""Where an export goes, what is refused, and what the command prints."""

import errno
import shlex
import shutil
from types import SimpleNamespace

import pytest

import truetune
from export_kit import export, quick_run, save_base
from truetune.cli import main
from truetune.exporting import merged


@pytest.mark.parametrize(
    ("out", "taken"),
    [("out", "out"), ("out", "out/notes.txt"), ("a.gguf", "a.gguf"), ("a.gguf", "a.Modelfile")],
)
def test_nothing_is_overwritten(run, tmp_path, out, taken):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("mine")
    with pytest.raises(truetune.UsageError, match=r"never overwritten.*--out"):
        export(run, tmp_path / out)
    assert (tmp_path / taken).read_text() == "mine"


def test_nor_is_what_appears_meanwhile(run, tmp_path):
    class Intruding(truetune.progress.Observer):
        def proved(self, claim):
            (tmp_path / "a.gguf").write_text("mine")

    with pytest.raises(truetune.UsageError, match="never overwritten"):
        truetune.export(run, tmp_path / "a.gguf", observer=Intruding())
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.gguf": "mine"}


def test_an_empty_folder_is_filled(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(run, ".")
    assert (tmp_path / "config.json").exists()
    assert not list(tmp_path.glob(".*"))


def test_a_disk_without_room_is_refused_before_anything_is_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(truetune.UsageError, match=r"needs \d+ MB.* 1 MB free"):
        export(run, tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), truetune.UsageError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_an_export_that_fails_midway_leaves_nothing(run, tmp_path, monkeypatch, failure, raised):
    def fail(path, content):
        assert not (tmp_path / "out").exists()
        raise failure

    monkeypatch.setattr(merged, "_write_json", fail)
    with pytest.raises(raised):
        export(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "options", "words"),
    [
        ("out", {"format": "onnx"}, "merged or gguf"),
        ("out", {"dtype": "q8_0"}, "--format merged, --dtype takes bf16"),
        ("a.gguf", {"format": "merged"}, "writes a folder"),
        ("out", {"public": True}, "without --push-to-hub"),
        ("", {}, "--out is empty"),
    ],
)
def test_a_wrong_call_names_its_cause(run, tmp_path, monkeypatch, out, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(truetune.UsageError, match=words):
        export(run, out, **options)


def test_a_damaged_adapter_or_base_is_named(tmp_path):
    base = save_base(tmp_path / "base")
    run = quick_run(base, tmp_path / "run")
    for damaged in (run.model_dir / "adapter_model.safetensors", base / "model.safetensors"):
        damaged.write_bytes(b"cut")
        with pytest.raises(truetune.UsageError, match=str(damaged.parent)):
            export(run, tmp_path / "out")
    shutil.rmtree(base)
    with pytest.raises(truetune.UsageError, match=f"Cannot find the model {base}"):
        export(run, tmp_path / "out")


@pytest.mark.parametrize(("format", "program"), [("merged", "vllm"), ("gguf", "ollama")])
def test_the_command_prints_the_difference_and_how_to_serve(run, tmp_path, capsys, format, program):
    out = tmp_path / "My $model"
    with pytest.raises(SystemExit) as ended:
        main(["export", str(run.folder), "--format", format, "--out", str(out)])
    printed = capsys.readouterr()
    assert ended.value.code == 0
    assert "the run's evaluation rows" in printed.err
    assert "of what training changed" in printed.out
    command = shlex.split(printed.out.splitlines()[-1])
    assert command[0] == program
    assert str(out if format == "merged" else out / "Modelfile") in command
