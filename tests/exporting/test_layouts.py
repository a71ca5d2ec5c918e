"""Models whose tensors are laid out in one way in memory, and in another in their checkpoint."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import tiny
import truetune
from export_kit import as_trained, assert_same_model, export, logits, quick_run, save_base, tensors
from truetune.exporting import stored

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = EXPERTS | tiny.SHARED_EXPERT
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PROPHET = {"num_decoder_layers": 1, "num_decoder_attention_heads": 4, "decoder_ffn_dim": 48}


def shapes(folder):
    return {name: tensor.shape for name, tensor in tensors(folder).items()}


def save_known(folder, family, **changes):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return save_base(folder, family, **changes)


def pack(base, method, packed):
    """Makes a quantised checkpoint, with the tensors that `packed` gives for each of the base's."""
    weights = {k: v for name, old in tensors(base).items() for k, v in packed(name, old).items()}
    save_file(weights, base / "new", {"format": "pt"})
    (base / "new").replace(base / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": method}))


def save_adapter(base, folder, parameters):
    """Someone else's, with an update in it."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        target_modules=[],
        target_parameters=parameters,
        init_lora_weights=False,
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("quantize", "options"),
    [("4bit", {}), ("4bit", {"dora": True}), ("4bit", {"target_modules": "c_attn"}), ("8bit", {})],
)
def test_quantised_conv1d_layers_are_turned_back(tmp_path, quantize, options):
    base = save_base(tmp_path / "base", "gpt2", hidden_size=64)
    run = quick_run(base, tmp_path / "run", quantize=quantize, **options)
    done = export(run, tmp_path / "out")
    assert shapes(done.path) == shapes(base)
    assert done.comparison.share < 1e-3
    square = "transformer.h.0.attn.c_proj.weight"
    assert (
        torch.cosine_similarity(*(tensors(f)[square].flatten() for f in (done.path, base)), 0) > 0.9
    )
    if quantize == "4bit":  # in 8 bits, bitsandbytes rounds the activations too
        torch.testing.assert_close(logits(done.path), as_trained(run, quantize), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"target_modules": "k_proj"}])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("hrm_text", {"head_dim": 8, "H_cycles": 1, "L_cycles": 1}),
        ("sarvam_moe", EXPERTS | {"head_dim": 8, "n_group": 1, "topk_group": 1}),
    ],
)
def test_layers_that_were_split_from_one_tensor_are_joined(tmp_path, family, changes, options):
    base = save_known(tmp_path / "base", family, **changes)
    run = quick_run(base, tmp_path / "run", **options)
    out = export(run, tmp_path / "out").path
    assert shapes(out) == shapes(base)
    assert_same_model(out, run)


def test_experts_that_loading_rounded_are_exported_as_they_trained(tmp_path):
    base = save_base(tmp_path / "base", "qwen3_moe", hidden_size=64)
    run = quick_run(base, tmp_path / "run", quantize="4bit", precision="bf16", lr=1e-5)
    assert export(run, tmp_path / "out").comparison.divergence < 1e-12


@pytest.mark.parametrize("grows", [False, True])
def test_a_table_keeps_the_rows_that_its_model_adds_to_the_vocabulary(tmp_path, grows):
    base = save_base(tmp_path / "base", "moshi", vocab_size=258, ffn_dim=48, head_dim=8)
    (template := tmp_path / "chat.jinja").write_text(tiny.CHATML.replace("im_start", "turn"))
    run = quick_run(base, tmp_path / "run", chat_template=template if grows else None)
    out = export(run, tmp_path / "out").path
    size = 260 if grows else 258
    assert json.loads((out / "config.json").read_text())["vocab_size"] == size
    assert shapes(out)["model.embed_tokens.weight"][0] == size + 1
    torch.testing.assert_close(logits(out), as_trained(run), atol=2e-5, rtol=0)


@pytest.mark.parametrize("head", [False, True])
def test_a_table_that_is_stored_under_a_third_name(tmp_path, head):
    config = CONFIG_MAPPING["prophetnet"](vocab_size=tiny.VOCAB, hidden_size=32, **PROPHET)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    if not head:
        model.get_input_embeddings().weight.data[1] = 0  # so that training takes this row on
    model.save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    run = quick_run(base, tmp_path / "run", target_modules="query_proj" + ",lm_head" * head)
    out = export(run, tmp_path / "out").path
    _, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert (shapes(out) == shapes(base)) == (not head)
    assert_same_model(out, run)


def test_the_empty_adapters_that_peft_adds_to_experts_change_nothing(tmp_path):
    base = save_base(tmp_path / "base", "qwen2_moe", **SHARED)
    run = quick_run(base, tmp_path / "run")
    file = run.model_dir / "adapter_config.json"
    config = json.loads(file.read_text())
    suffixes = {name.split(".")[-3] for name in tensors(run.model_dir) if ".lora_" in name}
    expected = logits(run.model_dir)
    file.write_text(json.dumps(config | {"target_modules": sorted(suffixes)}))
    out = export(run, tmp_path / "out").path
    torch.testing.assert_close(logits(out), expected, atol=2e-5, rtol=0)
    before, after = tensors(base), tensors(out)
    for name in (name for name in before if name.endswith("_proj.weight")):
        assert torch.equal(before[name], after[name]) == (".experts." in name), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "parameters"),
    [("qwen3_moe", STACKS), ("gpt_oss", [*STACKS, "router.weight"]), ("llama", ["q_proj.weight"])],
)
def test_an_adapter_on_parameters_is_merged_in_float32(tmp_path, family, parameters, dtype):
    base = save_base(tmp_path / "base", family, dtype)
    run = quick_run(base, tmp_path / "run", adapter=save_adapter(base, tmp_path / "a", parameters))
    done = export(run, tmp_path / "out", dtype="f32")
    assert shapes(done.path) == shapes(base)
    assert_same_model(done.path, run)
    assert done.comparison.share < 1e-4


def test_a_stack_of_experts_is_merged_once_for_all_of_its_parts(tmp_path, monkeypatch):
    base = save_base(tmp_path / "base", "qwen3_moe")
    run = quick_run(base, tmp_path / "run", adapter=save_adapter(base, tmp_path / "a", STACKS))
    revert, read = stored.revert_weight_conversion, []

    def noting(model, given):
        read.extend(name for name, tensor in given.items() if not tensor.is_meta)
        return revert(model, given)

    monkeypatch.setattr(stored, "revert_weight_conversion", noting)
    export(run, tmp_path / "out")
    assert sum(".experts." in name for name in read) == 4


def test_mxfp4_experts_stay_packed_and_take_no_adapter(tmp_path):
    def packed(name, tensor):
        if not name.endswith(tuple(STACKS)):
            return {name: tensor}
        shape = len(tensor), tensor.shape[2], 1
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.full(shape, 122, dtype=torch.uint8),
        }

    base = save_base(tmp_path / "base", "gpt_oss", torch.bfloat16, intermediate_size=32)
    adapter = save_adapter(base, tmp_path / "a", STACKS)
    pack(base, {"quant_method": "mxfp4"}, packed)
    done = export(quick_run(base, tmp_path / "usual"), tmp_path / "out", dtype="f32")
    assert shapes(done.path) == shapes(base)
    assert done.comparison.share < 1e-4
    run = quick_run(base, tmp_path / "run", adapter=adapter)
    with pytest.raises(truetune.UsageError, match="in MXFP4, into which an adapter cannot"):
        export(run, tmp_path / "refused")


def test_fp8_weights_take_no_adapter(tmp_path):
    def packed(name, tensor):
        if not name.endswith("_proj.weight"):
            return {name: tensor}
        scales = torch.ones(len(tensor) // 16, tensor.shape[1] // 16)
        return {name: tensor.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    pack(base, {"quant_method": "fp8", "weight_block_size": [16, 16]}, packed)
    with pytest.raises(truetune.UsageError, match="float8_e4m3fn, into which an adapter cannot"):
        export(quick_run(base, tmp_path / "run"), tmp_path / "out")
