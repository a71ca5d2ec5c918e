"""A merged export is the trained model, for everything that a run can hold."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

import tiny
import truetune
from export_kit import assert_same_model, export, logits, quick_run, save_base, share_lost, tensors
from training_kit import codes
from truetune.exporting import checkpoint, merging

HEAD = {"target_modules": "q_proj,lm_head"}
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", TIED, {"alpha": 48}),
        ("llama", {}, HEAD | {"rslora": True}),
        ("qwen2", {}, {"dora": True}),
        ("llama", TIED, {"method": "full"}),
        ("gpt2", {}, {"dora": True}),
        ("qwen3_moe", {}, {}),
        ("gpt_oss", {}, {}),
    ],
)
def test_it_gives_the_trained_outputs_under_the_bases_names(tmp_path, family, changes, options):
    base = save_base(tmp_path / "base", family, **changes)
    run = quick_run(base, tmp_path / "run", **options)
    done = export(run, tmp_path / "out")
    assert_same_model(done.path, run)
    assert (logits(done.path) - logits(base)).abs().max() > 0.01
    assert tensors(done.path).keys() == tensors(base).keys()
    assert done.comparison.same == done.comparison.predictions
    assert done.comparison.share < 1e-4


def test_an_adapted_head_is_parted_from_the_embeddings(tmp_path):
    base = save_base(tmp_path / "base", **TIED)
    run = quick_run(base, tmp_path / "run", **HEAD)
    out = export(run, tmp_path / "out").path
    assert_same_model(out, run)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    table = "model.embed_tokens.weight"
    assert torch.equal(tensors(out)[table], tensors(base)[table])


@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_keep_their_rows(tmp_path, tied):
    changes = {"vocab_size": 259, "tie_word_embeddings": tied}
    base = save_base(tmp_path / "base", dtype=torch.bfloat16, **changes)
    (template := tmp_path / "chat.jinja").write_text(tiny.CHATML.replace("im_start", "turn"))
    run = quick_run(base, tmp_path / "run", chat_template=template)
    out = export(run, tmp_path / "out", dtype="f32").path
    assert AutoTokenizer.from_pretrained(out).encode("<|turn|>") == [259]
    assert_same_model(out, run, torch.tensor([[259, 50, 51, 259, 52]]))
    assert ("lm_head.weight" in tensors(out)) == (not tied)


def test_names_without_the_usual_prefix_in_a_pickled_checkpoint_are_kept(tmp_path):
    base = save_base(tmp_path / "base", "gpt2")
    bare = {key.removeprefix("transformer."): value for key, value in tensors(base).items()}
    torch.save(bare, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    run = quick_run(base, tmp_path / "run")
    out = export(run, tmp_path / "out").path
    assert tensors(out).keys() == bare.keys()
    assert_same_model(out, run)


def test_a_large_model_is_written_in_shards(run, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 50_000)
    out = export(run, tmp_path / "out").path
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    assert_same_model(out, run)


def test_tensors_of_any_dtype_are_written_as_the_library_reads_them(tmp_path):
    kinds = torch.uint8, torch.bfloat16, torch.int64, torch.float8_e4m3fn, torch.bool
    given = {str(kind): torch.arange(15).view(3, 5).T.to(kind) for kind in kinds}
    given["scalar"] = torch.tensor(0.5)
    checkpoint.write_weights({k: checkpoint.Weight.of(v) for k, v in given.items()}, tmp_path)
    for name, read in tensors(tmp_path).items():
        assert read.dtype == given[name].dtype
        assert torch.equal(read.float(), given.pop(name).float())
    assert not given


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"lr": 3e-2}, torch.bfloat16),
        ({"lr": 4e-4}, torch.float16),
        ({"lr": 1e-5}, torch.float32),
        ({"lr": 1e-5, "method": "full"}, torch.float32),
        ({"lr": 1e-2, "method": "full"}, torch.bfloat16),
    ],
)
def test_a_bf16_base_gets_the_smallest_float_that_keeps_the_update(tmp_path, options, dtype):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    run = quick_run(base, tmp_path / "run", **options)
    done = export(run, tmp_path / "out")
    assert {tensor.dtype for tensor in tensors(done.path).values()} == {dtype}
    assert f"torch.{json.loads((done.path / 'config.json').read_text())['dtype']}" == str(dtype)
    assert done.commands["vLLM"].endswith(str(dtype).replace("torch.", "--dtype "))
    assert share_lost(logits(done.path), logits(run.model_dir), logits(base)) < 0.1  # on other text
    assert not done.findings


def test_f16_is_passed_over_for_a_model_that_overflows_in_it(tmp_path):
    model = tiny.model()
    model.model.layers[1].post_attention_layernorm.weight.data *= 1000
    model.bfloat16().save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    run = quick_run(base, tmp_path / "run", lr=4e-4)
    assert export(run, tmp_path / "auto").dtype == "f32"
    asked = export(run, tmp_path / "asked", dtype="f16")
    assert codes(asked) == [("activation-overflow", "warning")]


def test_a_dtype_that_loses_the_update_is_given_only_on_request_and_with_its_cost(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    run = quick_run(base, tmp_path / "run", lr=1e-6)
    done = export(run, tmp_path / "out", dtype="bf16")
    assert codes(done) == [("export-lossy", "warning")]
    lost = share_lost(logits(done.path), logits(run.model_dir), logits(base))
    assert done.comparison.share == pytest.approx(lost, abs=0.1)
    assert lost > 0.9


def test_a_full_fine_tune_needs_no_base_and_then_stays_in_float32(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    run = quick_run(base, tmp_path / "run", method="full")
    shutil.rmtree(base)
    done = export(run, tmp_path / "out")
    assert (done.dtype, done.comparison.share) == ("f32", None)
    assert_same_model(done.path, run)


def test_a_wrong_merge_is_caught_and_leaves_nothing(run, tmp_path, monkeypatch):
    halved = lambda layer, weight: weight + layer.get_delta_weight("default") / 2  # noqa: E731
    monkeypatch.setattr(merging, "_add_update", halved)
    with pytest.raises(truetune.Stopped, match="saved-model-differs"):
        export(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_unchanged_files_and_tensors_are_copied_as_they_are(tmp_path):
    base = save_base(tmp_path / "base")
    extra = {"mtp.weight": torch.randn(3, 3)}  # a module that transformers does not load
    save_file(tensors(base) | extra, base / "new", {"format": "pt"})
    (base / "new").replace(base / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()), indent=5))
    (base / "LICENSE").write_text("Terms")
    run = quick_run(base, tmp_path / "run")
    out = export(run, tmp_path / "out").path
    for name in ("tokenizer.json", "tokenizer_config.json", "LICENSE"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert torch.equal(tensors(out)["mtp.weight"], extra["mtp.weight"])
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [2]


def test_the_bases_template_does_not_outlive_the_runs(tmp_path):
    base = save_base(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": tiny.CHATML})
    )
    run = quick_run(base, tmp_path / "run", chat_template="plain")
    out = export(run, tmp_path / "out").path
    template = (run.model_dir / "chat_template.jinja").read_text()
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == template
    assert AutoTokenizer.from_pretrained(out).chat_template == template
