"""The model of a job, loaded and made ready to train."""

from dataclasses import dataclass
from typing import Any

import torch

from truetune.engine import loading, memory, trainable
from truetune.engine.machine import Machine
from truetune.engine.survey import Survey, survey
from truetune.options import Options
from truetune.progress import Choice


@dataclass(frozen=True)
class Needs:
    """What the data asks of the model."""

    longest: int
    vocab_size: int
    new_token_ids: list[int]
    special_token_ids: list[int]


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
    name: str, needs: Needs, options: Options, machine: Machine, budget: int
) -> Subject:
    full = options.method == "full"
    dtype = torch.float32 if full else machine.dtype
    outline = loading.outline(name)
    # A trained weight brings a gradient and two moments.
    least = outline.num_parameters() * dtype.itemsize * (4 if full else 1)
    if least > budget:
        raise memory.does_not_fit(least, budget, needs.longest)

    model = loading.load_base(name, machine.device, dtype, needs.vocab_size)
    found = survey(model, needs.longest)
    if found.attention_capped:  # transformers' default attention leaves the cap out
        model.set_attn_implementation("eager")
    if full:
        choices = []
        if unreached := trainable.freeze_unreached(model):
            why = f"text does not pass through them, as with {unreached[0]}"
            choices.append(Choice("frozen", f"{len(unreached):,} tensors", why))
    else:
        unlearned = trainable.unlearned_tokens(model, needs.special_token_ids)
        tokens = sorted({*needs.new_token_ids, *unlearned})
        model, choices = trainable.add_adapter(model, found, options, tokens)
        if tokens:
            choices.append(Choice("trained tokens", tokens, "the base model never learnt them"))
        found.random |= options.dropout > 0
    model.train()
    count = sum(parameter.numel() for parameter in trainable.trained(model).values())
    choices.append(
        Choice("trained weights", f"{count:,}", f"the base has {outline.num_parameters():,}")
    )
    resized = needs.vocab_size > outline.get_input_embeddings().num_embeddings
    return Subject(model, found, dtype, resized, choices)
