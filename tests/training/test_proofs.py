"""Each proof fires when the thing that it guards is broken."""

import gc
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

import tiny
import truetune
from training_kit import SUMS, check, chosen, codes, stopping_finding, train
from truetune.engine import attention, fast, folding, loading, one_device, subject
from truetune.engine.optimizer import AdamW
from truetune.engine.tree import Tree


def after(monkeypatch, owner, name, change):
    """Passes the result of `owner.name`, and its arguments, through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(original(*a, **k), *a))


def with_weights(folder, change, **changes):
    model = tiny.model(**changes)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("data", "options", "code", "way_on"),
    [
        (SUMS, {"max_length": 40}, "answer-truncated", "--max-length"),
        ([{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 4, {}, "no-targets", ""),
    ],
)
def test_a_data_fault_stops_the_job_before_any_weights_load(
    llama, tmp_path, monkeypatch, data, options, code, way_on
):
    monkeypatch.delattr(loading.Checkpoint, "load")
    finding = stopping_finding(llama, tmp_path / "run", data, **options)
    assert (finding.code, way_on in finding.fix) == (code, True)
    assert code in (tmp_path / "run" / "findings.json").read_text()


BREAKAGES = {
    "loss-mismatch": (Tree, "grow", lambda tree, *_: replace(tree, positions=tree.positions * 2)),
    "attention-leak": (
        Tree,
        "grow",
        lambda tree, *_: replace(tree, ends=tree.ends * 0 + len(tree.ends)),
    ),
    "gradient-mismatch": (
        fast,
        "chunked_losses",
        lambda r, *_: (r[0], None if r[1] is None else r[1] * 1.01),
    ),
    "fast-path-unfit": (attention, "_by_blocks", lambda *_: 1 / 0),
}


@pytest.mark.parametrize("code", BREAKAGES)
def test_a_wrong_fast_path_is_never_taken(llama, tmp_path, monkeypatch, code):
    true = [step.loss for step in train(llama, tmp_path / "true").metrics]
    after(monkeypatch, *BREAKAGES[code])
    run = train(llama, tmp_path / "auto")
    assert (chosen(run, "engine"), codes(run)) == ("plain", [(code, "note")])
    assert [step.loss for step in run.metrics] == pytest.approx(true, abs=1e-5)
    assert stopping_finding(llama, tmp_path / "fast", engine="fast").code == code


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrong_accelerator_is_dropped_and_the_tree_kept(llama, monkeypatch, precision):
    monkeypatch.setattr(folding.Folding, "refresh", lambda self: None)
    report = check(llama, precision=precision)
    assert chosen(report, "accelerators") in ("tree attention by oneDNN", "tree attention by SDPA")
    assert "folded LoRA" in report.findings[0].message


@pytest.mark.parametrize(("later_noise", "engine"), [(0.02, "fast"), (0.0, "plain")])
def test_one_quiet_sample_of_noise_does_not_cost_the_fast_path(
    llama, monkeypatch, later_noise, engine
):
    """The fast path is off by 0.045 of each loss, which 3 times the later samples' noise covers."""
    noises = iter([0, later_noise, later_noise])

    def skew(measured, layout, rows, reading):
        is_fast = reading == "chosen" and isinstance(layout._path, fast.FastPath)
        share = next(noises) if reading == "plain-otherwise" else 0.045 * is_fast
        return replace(measured, losses=measured.losses * (1 + share))

    after(monkeypatch, one_device.OneDevice, "measure", skew)
    assert chosen(check(llama, precision="fp16"), "engine") == engine


def test_a_model_on_the_plain_path_gets_quicker_layers_that_are_proved(tmp_path, monkeypatch):
    model = tiny.save(tmp_path / "model", "qwen3_5_text")
    quick, stock = (train(model, tmp_path / engine, engine=engine) for engine in ("auto", "plain"))
    assert (chosen(quick, "engine"), "folded LoRA" in chosen(quick, "accelerators")) == (
        "plain",
        True,
    )
    assert [m.loss for m in quick.metrics] == pytest.approx(
        [m.loss for m in stock.metrics], abs=1e-4
    )
    monkeypatch.setattr(folding.Folding, "refresh", lambda self: None)
    refused = check(model)
    assert "folded LoRA" in refused.findings[-1].message
    assert all("accelerators" not in {c.name for c in each.choices} for each in (stock, refused))


def test_quicker_layers_leave_an_encoder_its_dropout(tmp_path):
    model = tiny.save_encoder(tmp_path / "model")
    rows = [{"text": f"Row {n}", "label": "xy"[n % 2]} for n in range(16)]
    quick, stock = (train(model, tmp_path / way, rows, engine=way) for way in ("auto", "plain"))
    assert "folded LoRA" in chosen(quick, "accelerators")
    assert [m.loss for m in quick.metrics] == pytest.approx(
        [m.loss for m in stock.metrics], abs=1e-4
    )


def test_a_recurrent_layer_that_the_survey_missed_is_caught_by_numbers(tmp_path, monkeypatch):
    after(monkeypatch, subject, "survey", lambda found, *_: replace(found, obstacle=""))
    assert chosen(check(tiny.save(tmp_path, "qwen3_5_text")), "engine") == "plain"


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    model = tiny.save(tmp_path / "model", "gemma3_text", use_bidirectional_attention=True)
    assert stopping_finding(model, tmp_path / "run").code == "attention-leak"


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_model_that_sees_later_tokens_only_without_padding_is_refused(tmp_path, engine):
    tiny.vision_wrapper("paligemma").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    finding = stopping_finding(tmp_path / "model", tmp_path / "run", engine=engine)
    assert finding.code == "attention-leak"


def test_a_tensor_without_a_gradient_is_named(tmp_path):
    model = with_weights(
        tmp_path / "m", lambda m: m.model.layers[1].post_attention_layernorm.weight.zero_()
    )
    finding = stopping_finding(model, tmp_path / "run")
    assert finding.code == "no-gradient"
    assert all("layers.1.mlp" in name for name in finding.evidence["tensors"])


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    file = tmp_path / "model" / "model.safetensors"
    tiny.save(file.parent)
    save_file({k: v for k, v in load_file(file).items() if "lm_head" not in k}, file)
    assert stopping_finding(file.parent, tmp_path / "run").evidence["tensors"] == ["lm_head.weight"]


def test_a_job_that_cannot_fit_is_refused(tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=256)
    assert stopping_finding(model, tmp_path / "run", max_memory="1MiB").code == "out-of-memory"


def test_running_out_of_memory_in_a_step_is_a_finding(llama, tmp_path, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError

    after(
        monkeypatch,
        AdamW,
        "step",
        lambda done, *_: monkeypatch.setattr(Tree, "grow", overflow) or done,
    )
    assert stopping_finding(llama, tmp_path / "run").code == "out-of-memory"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_kept_traceback_keeps_no_model(llama, tmp_path, monkeypatch, error):
    storages = []

    def fail(path, hidden, gradient):
        held = [*path.model.parameters(), *(p.grad for p in path._trained)]
        held += [hidden] * (error is torch.OutOfMemoryError)
        storages.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in held)
        del held
        raise error

    def break_the_next_step(done, *_):
        monkeypatch.setattr(fast.FastPath, "_add_gradients", fail)
        return done

    after(monkeypatch, AdamW, "step", break_the_next_step)
    with pytest.raises((truetune.Stopped, KeyboardInterrupt)) as kept:
        train(llama, tmp_path / "run", method="lora" if error is torch.OutOfMemoryError else "full")
    gc.collect()
    assert kept.tb and storages
    assert all(storage.expired() for storage in storages)


def test_an_overflow_in_fp16_names_the_module(tmp_path):
    model = with_weights(tmp_path / "m", lambda m: m.model.layers[1].mlp.up_proj.weight.mul_(1e5))
    finding = stopping_finding(model, tmp_path / "run", precision="fp16")
    assert finding.code == "activation-overflow"
    assert finding.evidence["module"].startswith("model.layers.1.mlp")


@pytest.fixture
def poisoned(tmp_path):
    """A model that gives NaN on a row with a tilde."""
    tilde = tiny.tokenizer().convert_tokens_to_ids("~")
    return with_weights(
        tmp_path / "m", lambda m: m.model.embed_tokens.weight[tilde].fill_(torch.nan)
    )


def with_tildes(*numbers):
    return [r | {"prompt": r["prompt"] + "~" * (n in numbers)} for n, r in enumerate(SUMS, 1)]


def test_a_non_finite_step_is_skipped_and_not_hidden(poisoned, tmp_path):
    run = train(poisoned, tmp_path / "run", with_tildes(40), steps=16, batch_size=4)
    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    (bad,) = [line for line in lines if line.get("skipped")]
    assert bad["loss"] == "nan"
    assert codes(run) == [("steps-skipped", "warning")]
    assert 40 in run.findings[0].evidence["rows"]
    assert all(
        w.isfinite().all() for w in load_file(run.model_dir / "adapter_model.safetensors").values()
    )


def test_a_lasting_non_finite_loss_names_the_module_and_the_rows(poisoned, tmp_path):
    tilded = range(10, 60, 4)
    finding = stopping_finding(poisoned, tmp_path / "run", with_tildes(*tilded), steps=30)
    assert (finding.code, finding.evidence["module"]) == ("loss-not-finite", "model.embed_tokens")
    assert set(finding.evidence["rows"]) <= set(tilded)
    assert not (tmp_path / "run" / "model").exists()


def test_an_optimiser_that_holds_other_tensors_is_caught(llama, tmp_path, monkeypatch):
    def on_copies(parameters, **options):
        AdamW(parameters, **options)
        optimizer = AdamW(
            {n: torch.nn.Parameter(p.clone()) for n, p in parameters.items()}, **options
        )
        for copy, parameter in zip(optimizer.parameters.values(), parameters.values(), strict=True):
            parameter.grad = copy.grad
        return optimizer

    monkeypatch.setattr(one_device, "AdamW", on_copies)
    assert stopping_finding(llama, tmp_path / "run").code == "weights-not-updated"


def test_updates_that_round_away_are_caught(llama, tmp_path):
    assert stopping_finding(llama, tmp_path / "run", method="full", lr=1e-12).code == "updates-lost"


@pytest.mark.parametrize("spread", [0.02, 0.1])
@pytest.mark.parametrize(
    ("method", "lr", "steps"),
    [
        ("full", 1, 40),
        ("full", 10, 3),
        ("full", 1e20, 20),
        ("lora", 10, 40),
        ("lora", 1e4, 12),
        ("lora", 1e20, 20),
    ],
)
def test_a_diverging_run_is_blamed_on_its_rate(tmp_path, method, lr, steps, spread):
    model = tiny.save(tmp_path / "model", initializer_range=spread)
    finding = stopping_finding(model, tmp_path / "run", method=method, lr=lr, steps=steps)
    assert (finding.code, finding.confirmed) == ("learning-rate-too-high", True)
    advised = float(finding.fix.removeprefix("Pass --lr ").removesuffix("."))
    assert not train(model, tmp_path / "again", method=method, lr=advised, steps=steps).findings


def test_a_flat_curve_is_reported(llama, tmp_path):
    assert codes(train(llama, tmp_path / "run", lr=1e-7, steps=24)) == [("loss-flat", "warning")]


def test_a_loss_that_was_always_zero_stops_the_run(tmp_path):
    def certain_of_token_5(model):
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight[5] = 100

    rows = [{"input_ids": [6 + n, 5, 5, 5]} for n in range(9)]
    finding = stopping_finding(
        with_weights(tmp_path / "m", certain_of_token_5), tmp_path / "run", rows, steps=12
    )
    assert finding.code == "loss-zero"


@pytest.mark.parametrize("fault", ["an empty adapter", "another scale"])
def test_a_saved_model_that_differs_is_caught(llama, tmp_path, monkeypatch, fault):
    def spoil(_, model, folder, *rest):
        weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
        if fault == "an empty adapter":
            save_file({k: v * 0 for k, v in load_file(weights).items()}, weights)
        else:
            config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 32}))

    after(monkeypatch, loading, "save", spoil)
    assert stopping_finding(llama, tmp_path / "run").code == "saved-model-differs"
