"""Works out each device's memory and traffic for large models, by the memory plan. Needs no GPU.

python -m benchmarks.device_memory
"""

from dataclasses import replace
from functools import cache

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from truetune.engine import adapters, memory
from truetune.engine.fast import HEAD_CHUNK, Accelerators, FastPath
from truetune.engine.machine import Machine
from truetune.engine.mesh.shards import gathered_bytes
from truetune.engine.one_device import USABLE_SHARE
from truetune.engine.survey import survey
from truetune.findings import Stopped
from truetune.options import Options

VOCABULARY, TOKENS, CARD = 128_256, 2048, 80 * memory.GIB
SHAPES = {"3B": (3072, 8192, 24, 28), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 64, 80)}
"""Llama 3's: width, feed-forward width, heads and layers."""
JOBS = [(size, method, 8) for size in SHAPES for method in ("lora", "full")] + [("70B", "full", 64)]


def outline(size: str, method: str, layers: int, vocabulary: int):
    width, inner, heads, _ = SHAPES[size]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        tie_word_embeddings=size == "3B",
    )
    dtype = torch.bfloat16 if method == "lora" else torch.float32
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


@cache
def one_layer(size: str, method: str):
    """The plan's costs for a real layer of this shape, and the layer's trained weights."""
    model = outline(size, method, 1, 64).to_empty(device="cpu")
    found = survey(model, TOKENS)
    if method == "lora":
        adapters.add_adapter(model, found, Options())
    path = FastPath(model, found, Machine(torch.device("cpu"), "bf16"), Accelerators())
    trained = sum(p.numel() for p in path.layers[0].parameters() if p.requires_grad)
    return path._costs(0, token=0, head=16 * VOCABULARY), trained


def cells(size: str, method: str, devices: int, sharded: bool) -> list[str]:
    layers = SHAPES[size][-1]
    model, (costs, trained) = outline(size, method, layers, VOCABULARY), one_layer(size, method)
    model.requires_grad_(method == "full")
    weights, others = model.num_parameters(), (devices - 1) / devices
    trained = weights if method == "full" else layers * trained
    state = 16 * trained + 2 * weights * (method == "lora")
    if sharded:
        state //= devices
        fixed = state + gathered_bytes(model) + costs.fixed
        within = sum(p.numel() for p in model.model.layers.parameters())
        outer = (weights - within) * model.dtype.itemsize
        adapter = 4 * trained * (method == "lora")
        sent = others * (2 * (2 * within + adapter) + outer + 4 * trained)
    else:
        fixed, sent = state + layers * costs.fixed, 2 * others * 4 * trained
    costs = replace(costs, fixed=fixed, layers=layers)
    try:
        plan = memory.plan(costs, int(USABLE_SHARE * CARD), TOKENS, TOKENS, HEAD_CHUNK["cuda"])
    except Stopped:
        return [f"{state / memory.GIB:,.1f}", "does not fit", ""]
    recomputed = f", {plan.checkpointed} layers checkpointed" if plan.checkpointed else ""
    peak = f"{plan.peak / memory.GIB:.0f}{recomputed}"
    return [f"{state / memory.GIB:,.1f}", peak, f"{sent / memory.GIB:.3g}"]


def main() -> None:
    print("| model | method | layout | weights and state | peak | sent |\n" + "|---" * 6 + "|")
    for size, method, devices in JOBS:
        for sharded in (False, True) if devices == 8 else (True,):
            layout = f"FSDP on {devices}" if sharded else f"{devices} replicas"
            row = [size, method, layout, *cells(size, method, devices, sharded)]
            print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
