"""Models from and to disk, by the stock libraries."""

import copy
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from truetune.engine import quantization
from truetune.engine.objectives import ClassLabel, NextToken, Objective
from truetune.findings import Finding, Stopped, UsageError

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@contextmanager
def quiet() -> Iterator[None]:
    """What matters in the libraries' reports is checked, and said, by the callers."""
    level, bars = (
        transformers_logging.get_verbosity(),
        transformers_logging.is_progress_bar_enabled(),
    )
    transformers_logging.set_verbosity(logging.ERROR)
    transformers_logging.disable_progress_bar()
    # peft imports bitsandbytes, which complains of optional kernels that training never uses.
    quantiser = logging.getLogger("bitsandbytes")
    quantiser_level = quantiser.level
    quantiser.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers_logging.set_verbosity(level)
        quantiser.setLevel(quantiser_level)
        if bars:
            transformers_logging.enable_progress_bar()


@dataclass(frozen=True)
class Checkpoint:
    """A Hub name or a folder, and what it is to be loaded as."""

    name: str
    objective: Objective = field(default_factory=NextToken)
    trust_remote_code: bool = False

    def config(self) -> Any:
        config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        # A checkpoint's own choice of these suits another machine, or another caller.
        config._attn_implementation, config.return_dict = None, True
        self.objective.configure(config)
        return config

    def outline(self) -> Any:
        """The model with no weights behind it, to size a job before anything is loaded."""
        try:
            with quiet():
                config = self.config()
                with torch.device("meta"):
                    build = self.objective.auto_class(config).from_config
                    model = build(config, trust_remote_code=self.trust_remote_code)
            with suppress(NotImplementedError):
                if hasattr(model.get_input_embeddings(), "num_embeddings"):
                    return model
            raise ValueError("it has no ordinary table of token embeddings.")
        except (OSError, ValueError, ImportError, KeyError) as error:
            reason = str(error).splitlines()[0]
            if self.objective.pools:
                reason += " Any causal language model can learn labels as answers: --task chat."
            raise UsageError(f"{self.name} is not {self.objective.description}: {reason}") from None

    def load(
        self, device: torch.device, dtype: torch.dtype, quantize: str = "none", **arguments: Any
    ) -> tuple[Any, list[str]]:
        """The model, and the modules of a new head, for which the checkpoint has no weights."""
        outline, objective = self.outline(), self.objective
        outside = [
            name for name, child in outline.named_children() if child is not outline.base_model
        ]
        try:
            with quiet():
                config = self.config()
                model, info = objective.auto_class(config).from_pretrained(
                    # An adapter records its base's name, which has to work from any folder.
                    str(Path(self.name).resolve()) if Path(self.name).is_dir() else self.name,
                    config=config,
                    dtype=dtype,
                    device_map=device,
                    trust_remote_code=self.trust_remote_code,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    **quantization.arguments(config, quantize, dtype, [*outside, ".*pooler"]),
                    **arguments,
                )
        except (torch.OutOfMemoryError, UsageError):
            raise
        except Exception as error:  # each file format fails in its own way
            raise UsageError(f"Cannot load the weights of {self.name}: {error}") from None
        quantization.settle(model, dtype)
        absent = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        new = {key for key in absent if key.split(".")[0] in outside or ".pooler." in key}
        if lacking := sorted(absent - new if objective.pools else absent):
            raise _weights_missing(self.name, lacking)
        return model, sorted({key.rpartition(".")[0] for key in new})


Reader = Callable[[str, Objective, bool], Checkpoint]
"""`Checkpoint`, or something that loads in another way."""


def _weights_missing(name: str, tensors: list[str]) -> Stopped:
    return Stopped(
        Finding(
            code="weights-missing",
            severity="error",
            message=f"{name} has no weights of the right shape for {len(tensors)} of the model's "
            "tensors, which would start as noise.",
            evidence={"tensors": tensors[:5]},
            fix="Name a complete checkpoint, whose config.json belongs to its weights.",
        )
    )


def grow_embeddings(model: Any, rows: int) -> bool:
    if grows := rows > model.get_input_embeddings().num_embeddings:
        with quiet():
            model.resize_token_embeddings(rows)
    return bool(grows)


def unwrapped(model: Any) -> Any:
    """The transformers model, with any adapter in place inside it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def save(
    model: Any,
    folder: Path,
    stop_token_ids: list[int],
    resized: bool,
    state: dict[str, torch.Tensor] | None = None,
) -> None:
    """`state` stands in for the model's own tensors, where those are spread over devices."""
    base = unwrapped(model)
    if generates := base.can_generate():
        base.generation_config = _saveable(base.generation_config, stop_token_ids)
    with quiet():
        if base is model:
            model.save_pretrained(folder, state_dict=state)
            for name in PROCESSOR_FILES:  # a vision wrapper is served only with these
                if file := cached_file(
                    base.name_or_path, name, _raise_exceptions_for_missing_entries=False
                ):
                    shutil.copyfile(file, folder / name)
        else:
            model.save_pretrained(folder, save_embedding_layers=resized, state_dict=state)
            # An adapter's own config has no place for stop tokens or label names.
            (base.generation_config if generates else _stored_config(base)).save_pretrained(folder)


def _stored_config(model: Any) -> Any:
    """With the run's own quantisation in it, a loader would take the base's files for packed."""
    config = copy.deepcopy(model.config)
    if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.pre_quantized:
        del config.quantization_config
    return config


def _saveable(generation: Any, stop_token_ids: list[int]) -> Any:
    known = generation.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else known
    generation.eos_token_id = list(dict.fromkeys([*stop_token_ids, *known])) or None
    try:
        generation.validate(strict=True)
    except ValueError:  # many checkpoints carry settings that transformers refuses to save again
        tokens = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id")}
        return GenerationConfig(**tokens)
    return generation


def saved_objective(folder: Path) -> Objective:
    if (folder / "generation_config.json").exists():
        return NextToken()
    config = PreTrainedConfig.get_config_dict(folder)[0]
    labels = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
    return ClassLabel(labels, config["pad_token_id"])


def load_saved(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    attention: str | None,
    quantize: str = "none",
    trust_remote_code: bool = False,
    reader: Reader = Checkpoint,
) -> Any:
    """A run's `model` folder. `quantize` is how its base was held in training."""
    adapter = (folder / "adapter_config.json").exists()
    name = (
        PeftConfig.from_pretrained(str(folder)).base_model_name_or_path if adapter else str(folder)
    )
    checkpoint = reader(name, saved_objective(folder), trust_remote_code)
    model = checkpoint.load(device, dtype, quantize, attn_implementation=attention)[0]
    if not adapter:
        return model
    with quiet():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # A table that grew for new tokens is saved whole. Some tokenizers are longer all the same.
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            heights = {file.get_slice(name).get_shape()[0] for name in file.keys()}  # noqa: SIM118
        if len(tokenizer) in heights:
            grow_embeddings(model, len(tokenizer))
        return PeftModel.from_pretrained(model, str(folder), torch_device=str(device))
