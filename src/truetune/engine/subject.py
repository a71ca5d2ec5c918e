"""The model of a job, loaded and made ready to train."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from truetune.engine import adapters, loading, memory, quantization, token_rows, trainable
from truetune.engine.machine import Machine
from truetune.engine.objectives import NextToken, Objective
from truetune.engine.survey import Survey, survey
from truetune.findings import Finding, Stopped, UsageError
from truetune.options import Options
from truetune.progress import Choice

# A trained weight brings a gradient and two moments.
BYTES_PER_TRAINED_WEIGHT = {"adamw": 16, "adamw-8bit": 6}


@dataclass(frozen=True)
class Needs:
    """What the data asks of the model."""

    longest: int
    vocab_size: int
    new_token_ids: list[int]
    special_token_ids: list[int]
    objective: Objective = field(default_factory=NextToken)


@dataclass(frozen=True)
class Subject:
    model: Any
    """peft's wrapper, or the transformers model itself."""
    found: Survey
    dtype: torch.dtype
    """Of the base's weights."""
    resized: bool
    choices: list[Choice]


def load_subject(
    name: str,
    needs: Needs,
    options: Options,
    machine: Machine,
    budget: int,
    reader: loading.Reader = loading.Checkpoint,
) -> Subject:
    """`options.quantize` and `options.optimizer` are settled by now."""
    full = options.method == "full"
    dtype = machine.dtype if not full or options.optimizer == "adamw-8bit" else torch.float32
    checkpoint = reader(name, needs.objective, options.trust_remote_code)
    outline = checkpoint.outline()
    least = outline.num_parameters() * BYTES_PER_TRAINED_WEIGHT[options.optimizer]
    if not full:
        head = needs.objective.head(outline)
        least = quantization.weight_bytes(outline, head, options.quantize, dtype)
    if least > budget:
        raise memory.does_not_fit(least, budget, needs.longest)

    model, new_modules = checkpoint.load(machine.device, dtype, options.quantize)
    resized = loading.grow_embeddings(model, needs.vocab_size)
    found = _surveyed(model, name, needs, options)
    if found.sees_ahead:
        raise Stopped(
            Finding(
                code="attention-leak",
                severity="error",
                message=f"{name} reads text both ways, so it would see the tokens that it is to "
                "predict.",
                fix="Use a causal (decoder) model, or give texts with labels and --task classify.",
                confirmed=True,
            )
        )
    if found.attention_capped:  # transformers' default attention leaves the cap out
        model.set_attn_implementation("eager")
    idle = trainable.idle_layers(model, found.linears)
    if full:
        choices = []
        if unreached := trainable.freeze_unreached(model, idle):
            why = f"the loss gives them no gradient, as with {unreached[0]}"
            choices.append(Choice("frozen", f"{len(unreached):,} tensors", why))
    else:
        unlearned = token_rows.unlearned(model, needs.special_token_ids)
        tokens = sorted({*needs.new_token_ids, *unlearned})
        model, choices = adapters.add_adapter(model, found, options, tokens, new_modules, idle)
        choices += _experts(model, options)
    model.train()
    count = sum(parameter.numel() for parameter in trainable.trained(model).values())
    why = f"the base has {outline.num_parameters():,}"
    return Subject(
        model, found, dtype, resized, [*choices, Choice("trained weights", f"{count:,}", why)]
    )


def _surveyed(model: Any, name: str, needs: Needs, options: Options) -> Survey:
    try:
        return survey(model, needs.longest, needs.objective)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # this is the model's first run, and it can fail in any way
        quantised = options.quantize in quantization.BYTES_PER_WEIGHT
        other = "--quantize none" if quantised else "--precision fp32"
        raise UsageError(
            f"{name} fails on a few tokens of text ({type(error).__name__}: {str(error)[:200]}). "
            f"If it needs no other input, try {other}."
        ) from error


def _experts(model: Any, options: Options) -> Iterator[Choice]:
    """Experts are mostly stacked in plain tensors, which LoRA and bitsandbytes both pass over."""
    stacked = trainable.stacked_experts(model)
    if stacked and not model.active_peft_config.target_parameters:
        left = "frozen" if options.quantize == "none" else "frozen, and not quantised"
        yield Choice("experts", left, f"{stacked:,} weights; --method full trains them")
