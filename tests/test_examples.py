"""Each example at a small size, and the settings under which two of the original jobs failed."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import nn

import tiny
import truetune
from training_kit import chosen, stopping_finding, train
from truetune.progress import Observer

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, model, out, **options):
    data, config = (EXAMPLES / f"{name}.{kind}" for kind in ("jsonl", "yaml"))
    options = {"steps": 6, "lr": 3e-3, "batch_size": 4} | options
    run = truetune.train(model, data, config=config, out=out, observer=Observer(), **options)
    assert [finding for finding in run.findings if finding.severity != "note"] == []
    assert chosen(run, "engine") == "fast"
    assert run.eval_losses[options["steps"]] < run.eval_losses[0]
    return run


def fp16_checkpoint(folder, change=lambda model: None):
    model = tiny.model()
    model.score = nn.Linear(32, 2, bias=False)  # a new head may be drawn otherwise in fp16
    change(model)
    model.half().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_the_data_is_what_its_scripts_write(tmp_path):
    for script in EXAMPLES.glob("make_*.py"):
        runpy.run_path(shutil.copy(script, tmp_path), run_name="__main__")
    written, kept = (
        {p.name: p.read_text() for p in f.glob("*.jsonl")} for f in (tmp_path, EXAMPLES)
    )
    assert written == kept


def test_comments_share_their_system_prompt(llama, tmp_path):
    assert example("comments", llama, tmp_path).data["shared_share"] > 0.5


def test_instructions_train_all_weights(llama, tmp_path):
    run = example("instructions", llama, tmp_path)
    before, after = (load_file(Path(f, "model.safetensors")) for f in (llama, run.model_dir))
    assert before.keys() == after.keys()
    assert not any(before[name].equal(after[name]) for name in before)


def test_the_logbook_adapts_attention_and_leaves_a_checkpoint(llama, tmp_path):
    run = example("logbook", llama, tmp_path, steps=12)
    assert all(
        ".self_attn." in name for name in load_file(run.model_dir / "adapter_model.safetensors")
    )
    assert any((run.folder / "checkpoints").iterdir())


def test_renames_are_scored_by_exact_match(llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = example("renames", llama, tmp_path)
    scores = truetune.evaluate(run.folder, max_new_tokens=4, observer=Observer())
    assert scores["tuned"]["loss"] < scores["base"]["loss"]
    assert scores["tuned"]["exact_match"] == 0  # no answer fits in four tokens


def test_defects_are_classified(llama, tmp_path):
    run = example("defects", llama, tmp_path, steps=40, batch_size=16, lr=1e-2)
    config = json.loads((run.model_dir / "config.json").read_text())
    assert config["id2label"] == {"0": "0", "1": "1"}


@pytest.mark.parametrize(
    ("name", "options"),
    [("renames", {"method": "full", "lr": 5e-4}), ("defects", {"rank": 8, "lr": 3e-4})],
    ids=str,
)
def test_fp16_trains_as_float32_does_or_stops_with_the_cause(tmp_path, name, options):
    data, options = EXAMPLES / f"{name}.jsonl", options | {"steps": 4, "batch_size": 4}
    model = fp16_checkpoint(tmp_path / "model")
    half, true = (
        train(model, tmp_path / precision, data, precision=precision, **options).metrics
        for precision in ("fp16", "fp32")
    )
    assert [step.loss for step in half] == pytest.approx([step.loss for step in true], abs=0.01)

    fp16_checkpoint(model, lambda m: m.model.layers[1].mlp.up_proj.weight.data.mul_(1e5))
    finding = stopping_finding(model, tmp_path / "overflow", data, precision="fp16", **options)
    assert finding.code == "activation-overflow"
    assert finding.evidence["module"].startswith("model.layers.1.mlp")
