"""Which weights a run trains: a LoRA adapter with any new tokens' rows, or all of them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn

from truetune.engine.survey import Survey
from truetune.findings import UsageError
from truetune.options import Options
from truetune.progress import Choice


def add_adapter(
    model: Any, found: Survey, options: Options, token_ids: list[int]
) -> tuple[Any, list[Choice]]:
    targets = _targets(found, options.target_modules)
    alpha = options.alpha or options.rank
    tokens = None
    if token_ids:
        embeddings = model.get_input_embeddings()
        tokens = {name: token_ids for name, m in model.named_modules() if m is embeddings}
        if model.get_output_embeddings().weight is not embeddings.weight:
            tokens[found.head] = token_ids
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=options.dropout,
        target_modules=targets,
        trainable_token_indices=tokens,
    )
    with warnings.catch_warnings(action="ignore"):  # peft announces what it sets right itself
        model = get_peft_model(model, config)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast does it, without a float32 copy
    for parameter in trained(model).values():
        parameter.data = parameter.data.float()
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in targets))
    why = "as asked" if options.target_modules else "every linear layer that text passes through"
    return model, [
        Choice("alpha", alpha, "as asked" if options.alpha else "the rank"),
        Choice("target_modules", list(options.target_modules or kinds), why),
    ]


def _targets(found: Survey, wanted: tuple[str, ...] | None) -> list[str]:
    if wanted in (None, ("all-linear",)):
        # Fused Mamba kernels read this layer's weight without calling it, so peft refuses it.
        return [
            name
            for name in found.linears
            if not name.endswith(("mixer.out_proj", "mamba.out_proj"))
        ]
    offered = [*found.linears, found.head]
    chosen = set()
    for suffix in wanted or ():
        matches = {name for name in offered if f".{name}".endswith(f".{suffix}")}
        if not matches:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in offered))
            raise UsageError(f"--target-modules: this model has no {suffix}. It has {kinds}.")
        chosen |= matches
    return [name for name in offered if name in chosen]


def freeze_unreached(model: Any) -> list[str]:
    """Weights that text never passes through, such as a vision tower's, are left as they are."""
    ids = torch.arange(3, 9, device=model.device)[None]
    model(input_ids=ids, use_cache=False).logits.sum().backward()
    unreached = [name for name, parameter in trained(model).items() if parameter.grad is None]
    for name in unreached:
        model.get_parameter(name).requires_grad_(False)
    return unreached


def unlearned_tokens(model: Any, candidates: list[int]) -> list[int]:
    """Rows that pre-training never reached are near zero, or all but equal to each other."""
    padding = model.get_input_embeddings().padding_idx  # its row is meant to stay at zero
    candidates = [token for token in candidates if token != padding]
    unlearned = torch.zeros(len(candidates), dtype=torch.bool, device=model.device)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        table = layer.weight.detach()
        rows = table[candidates].float()
        lacking = rows.norm(dim=1) < 0.01 * table.norm(dim=1).float().median()
        directions = F.normalize(rows).T
        twins = sum(
            (F.normalize(part.float()) @ directions > 0.999).sum(0) for part in table.split(8192)
        )
        lacking |= torch.as_tensor(twins) > 1  # each row is its own twin
        unlearned |= lacking
    return [token for token, flag in zip(candidates, unlearned.tolist(), strict=True) if flag]


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def adapter_perturbed(model: nn.Module) -> Iterator[None]:
    """LoRA's B starts at zero, which would hide A's gradient from a proof."""
    generator = torch.Generator().manual_seed(0)
    originals = {}
    for module in model.modules():
        if isinstance(module, LoraLayer):
            for adapter, layer in module.lora_B.items():
                b = layer.weight.data
                originals[layer] = b.clone()
                size = 0.04 / (b.shape[1] ** 0.5 * module.scaling[adapter])
                b += size * torch.randn(b.shape, generator=generator).to(b.device)
    try:
        yield
    finally:
        for layer, original in originals.items():
            layer.weight.data.copy_(original)
