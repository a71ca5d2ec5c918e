"""What only a real card can show."""

import copy

import pytest
import torch

import tiny
import truetune
from engine_kit import (
    chats,
    fast_path,
    gradient_error,
    path_step,
    subject,
    subject_in_4_bits,
    true_step,
)
from truetune.doctor.agreement import FLOORS
from truetune.engine.machine import Machine
from truetune.engine.memory import Plan
from truetune.engine.paths import Workload
from truetune.engine.plain import PlainPath

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.03}


def on_card(family, method, precision, **changes):
    model, found = subject(family, method, **SHAPE | changes)
    machine = Machine(torch.device("cuda", 0), precision)
    for parameter in model.cuda().parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(machine.dtype)
    return model, found, machine


@pytest.mark.parametrize(
    ("family", "method", "precision", "changes", "tuned"),
    [
        ("llama", "lora", "bf16", {}, True),
        ("qwen2", "full", "bf16", {}, True),
        ("gemma3_text", "lora", "bf16", {"head_dim": 256, "sliding_window": 200}, True),
        ("phi3", "lora", "fp16", {"hidden_size": 384}, False),
        ("gpt2", "lora", "bf16", {"num_attention_heads": 8}, False),
        ("gpt_oss", "full", "bf16", {"head_dim": 64, "num_experts_per_tok": 4}, False),
    ],
)
def test_16_bit_gradients_are_as_close_to_float32_as_plain_ones(
    family, method, precision, changes, tuned
):
    model, found, machine = on_card(family, method, precision, **changes)
    steps = [chats(count, count, prompt=300, turn=80) for count in (2, 5, 9)]
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager" if found.attention_sinks else "sdpa")
    path = fast_path(
        model, found, machine, flash=family != "gpt_oss", compiled=tuned, graphed=tuned
    )
    path.prepare(Workload(steps, 3, longest=1000), budget=2**33, state_bytes=0)
    assert bool(path.shapes) == tuned
    for rows in [*steps, chats(20, prompt=100, turn=80)]:
        true = true_step(reference, rows)
        noise = gradient_error(path_step(PlainPath(reference, found, machine), rows), true)
        got = path_step(path, rows)
        assert got[0] == pytest.approx(true[0], abs=5e-3)
        assert gradient_error(got, true) < 1.5 * noise


@pytest.mark.parametrize("shortcut", ["the trunk read once", "padded rows by SDPA"])
def test_a_shortcut_is_as_close_to_float32_as_the_plain_path(shortcut):
    model, found, machine = on_card("llama", "lora", "bf16")
    steps = [chats(count, count, prompt=300, turn=80) for count in (2, 5, 9)]
    reference = copy.deepcopy(model)
    path = fast_path(
        model, found, machine, flash=True, compiled=True, graphed=True, shortcut=shortcut
    )
    path.prepare(Workload(steps, 3, longest=1000), budget=2**33, state_bytes=0)
    assert path.shapes
    for rows in [*steps, [*steps[0], *steps[1]], steps[0][:1]]:
        true = true_step(reference, rows)
        noise = gradient_error(path_step(PlainPath(reference, found, machine), rows), true)
        assert gradient_error(path_step(path, rows), true) < 1.5 * noise


def test_a_compiled_run_leaves_no_model_on_the_card(tmp_path):
    model = tiny.save(tmp_path / "model", hidden_size=1024, intermediate_size=32768)  # 0.4 GiB
    rows = [{"prompt": f"{a} + 1", "answer": f"{a + 1}"} for a in range(200)]
    before = torch.cuda.memory_allocated()
    run = truetune.train(model, rows, out=tmp_path / "run", steps=16)
    assert "compiled" in {choice.name: choice.value for choice in run.choices}["accelerators"]
    assert torch.cuda.memory_allocated() - before < 2**28  # cuBLAS keeps its workspaces


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_float32_is_exact_by_sdpa(family):
    model, found, machine = on_card(family, "lora", "fp32")
    rows = chats(9, prompt=300, turn=80)
    true = true_step(model, rows)
    path = fast_path(model, found, machine)
    path.plan = Plan(2000, checkpointed=1)
    assert gradient_error(path_step(path, rows), true) < 1e-5


@pytest.mark.parametrize(
    ("family", "options", "uses"),
    [
        ("llama", {}, "CUDA graphs"),
        ("llama", {"precision": "fp16", "dropout": 0.1}, "CUDA graphs"),
        ("llama", {"method": "full", "max_memory": "600MiB", "batch_size": 64}, "CUDA graphs"),
        ("llama", {"quantize": "4bit"}, "folded LoRA, CUDA graphs"),
        ("qwen3_moe", {"method": "full"}, "flash"),
    ],
)
def test_a_run_follows_the_plain_path(tmp_path, family, options, uses):
    model = tiny.save(tmp_path / "model", family, **SHAPE)
    rows = [
        {"prompt": "Add these. " * 9 + f"{a} + {a % 7}", "answer": f"{a + a % 7}. " * 20}
        for a in range(200)
    ]
    fast, plain = (
        truetune.train(model, rows, out=tmp_path / engine, engine=engine, steps=24, **options)
        for engine in ("fast", "plain")
    )
    assert not fast.findings
    assert uses in {choice.name: choice.value for choice in fast.choices}["accelerators"]
    assert fast.eval_losses[24] < 0.9 * fast.eval_losses[0]
    assert fast.eval_losses[24] == pytest.approx(plain.eval_losses[24], rel=0.02)


def test_a_4_bit_base_is_folded_compiled_and_captured(tmp_path):
    machine = Machine(torch.device("cuda", 0), "bf16")
    model, found = subject_in_4_bits(tmp_path, machine, **SHAPE)
    rows = chats(9, prompt=300, turn=80)
    plain = path_step(PlainPath(model, found, machine), rows)
    path = fast_path(model, found, machine, flash=True, compiled=True, graphed=True)
    path.prepare(Workload([rows], 1, longest=1000), budget=2**33, state_bytes=0)
    assert path.shapes and path.using.folding
    assert gradient_error(path_step(path, rows), plain) < FLOORS["bf16"].gradient
