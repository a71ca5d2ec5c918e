"""Models from and to disk, by the stock libraries. No remote code runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from truetune.findings import Finding, Stopped, UsageError


@contextmanager
def _quiet() -> Iterator[None]:
    """What matters in transformers' reports is checked and said by `load_base`."""
    level, bars = (
        transformers_logging.get_verbosity(),
        transformers_logging.is_progress_bar_enabled(),
    )
    transformers_logging.set_verbosity(logging.ERROR)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        if bars:
            transformers_logging.enable_progress_bar()


def outline(name: str) -> Any:
    """The model with no weights behind it, to size the job before anything is loaded."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with _quiet(), torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"{name} is not a causal language model: {reason}") from None


def width(name: str) -> int:
    """The hidden size."""
    return int(outline(name).get_input_embeddings().embedding_dim)


def load_base(name: str, device: torch.device, dtype: torch.dtype, vocab_size: int) -> Any:
    # An adapter records its base's name, which has to work from any folder.
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    try:
        with _quiet():
            model, info = AutoModelForCausalLM.from_pretrained(
                source,
                dtype=dtype,
                device_map=device,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            if vocab_size > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(vocab_size)
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"Cannot load the weights of {name}: {error}") from None
    if absent := sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}):
        raise Stopped(
            Finding(
                code="weights-missing",
                severity="error",
                message=f"{name} has no weights of the right shape for {len(absent)} of the "
                "model's tensors, which would start as noise.",
                evidence={"tensors": absent[:5]},
                fix="Name a complete checkpoint of a causal language model, whose config.json "
                "belongs to its weights.",
            )
        )
    return model


def unwrapped(model: Any) -> Any:
    """The transformers model, with any adapter in place inside it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def save(model: Any, folder: Path, stop_token_ids: list[int], resized: bool) -> None:
    generation = unwrapped(model).generation_config
    known = generation.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else known
    generation.eos_token_id = list(dict.fromkeys([*stop_token_ids, *known])) or None
    if not generation.do_sample:
        # Many checkpoints carry sampling settings that transformers then refuses to save.
        generation.update(temperature=None, top_p=None, top_k=None, min_p=None, typical_p=None)
    with _quiet():
        if isinstance(model, PeftModel):
            model.save_pretrained(folder, save_embedding_layers=resized)
            generation.save_pretrained(folder)
        else:
            model.save_pretrained(folder)


def load_saved(folder: Path, device: torch.device, dtype: torch.dtype, attention: str) -> Any:
    adapter = (folder / "adapter_config.json").exists()
    loader = AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM
    with _quiet():
        return loader.from_pretrained(
            str(folder), dtype=dtype, device_map=device, attn_implementation=attention
        )
