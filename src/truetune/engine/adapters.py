"""A LoRA adapter, new or from an earlier run, with the rows of any tokens that need training."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from peft import (
    LoraConfig,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from truetune.engine import token_rows
from truetune.engine.loading import quiet
from truetune.engine.survey import Survey
from truetune.engine.trainable import stacked_experts, trained
from truetune.findings import UsageError
from truetune.options import Options
from truetune.progress import Choice

# Fused Mamba kernels read these layers' weights without calling them, so peft refuses them.
NEVER_CALLED = ("mixer.out_proj", "mamba.out_proj")


def add_adapter(
    model: Any,
    found: Survey,
    options: Options,
    token_ids: Sequence[int] = (),
    new_modules: Sequence[str] = (),
    idle: Sequence[str] = (),
) -> tuple[Any, list[Choice]]:
    """`new_modules` have no weights in the checkpoint, and are trained whole unless `idle`."""
    with quiet():
        if options.adapter:
            model, choices = _earlier(model, options.adapter, found.objective.pools)
        else:
            live = [name for name in new_modules if name not in idle]
            new = partial(_new, found=found, options=options, token_ids=token_ids, new_modules=live)
            with token_rows.tables_unchanged(model) if token_ids else nullcontext():
                model, choices = new(model, passed_over=idle)
            if lost := _load(model, get_peft_model_state_dict(model, save_embedding_layers=False)):
                model, choices = new(model.unload(), passed_over=[*idle, *lost])
            choices += _left_out(lost, "peft could not load their adapters again")
            choices += _left_out(idle, "the loss gives them no gradient")
    on_cpu_in_8_bits = getattr(model, "is_loaded_in_8bit", False) and model.device.type == "cpu"
    if on_cpu_in_8_bits and model.active_peft_config.use_dora:  # peft drops the weights' scales
        raise UsageError("DoRA cannot read an 8-bit base on a CPU. Pass --quantize 4bit.")
    if stacked_experts(model):
        # peft shortens the names to their ends, and on loading takes those for the experts' too.
        model.active_peft_config.target_modules = set(model.targeted_module_names)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast does it, without a float32 copy
    for parameter in trained(model).values():
        parameter.data = parameter.data.float()
    found.random |= model.active_peft_config.lora_dropout > 0
    return model, choices


def _load(model: Any, saved: dict[str, Tensor]) -> list[str]:
    """Gives the layers that got nothing, as when peft takes their names for an old checkpoint's."""
    missing = set_peft_model_state_dict(model, saved).missing_keys
    layers = (key.partition(".lora_")[0] for key in missing if ".lora_" in key)
    return list(dict.fromkeys(name.removeprefix("base_model.model.") for name in layers))


def _left_out(layers: Sequence[str], why: str) -> Iterator[Choice]:
    if layers:
        count = f"{len(layers):,} layer{'s' * (len(layers) > 1)}"
        yield Choice("left out", count, f"{why}, as with {layers[0]}")


def _new(
    model: Any,
    found: Survey,
    options: Options,
    token_ids: Sequence[int],
    new_modules: Sequence[str],
    passed_over: Sequence[str],
) -> tuple[Any, list[Choice]]:
    pools = found.objective.pools
    beside_head = {name for name in new_modules if not name.startswith(f"{found.head}.")}
    whole = sorted({*beside_head, found.head}) if pools else []
    targets = _targets(found, options.target_modules, whole, passed_over)
    if token_ids and found.head in targets:
        raise UsageError(
            f"{found.head} has new tokens' rows to train, so it cannot take an adapter too. "
            "Leave it out of --target-modules."
        )
    if options.rank > (width := model.get_input_embeddings().embedding_dim) * 8:
        raise UsageError(
            f"--rank {options.rank} is far above the model's width, {width}. Lower it."
        )
    alpha = options.alpha or options.rank
    tables = [name for name, m in model.named_modules() if m is model.get_input_embeddings()]
    if (
        not pools
        and model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    ):
        tables.append(found.head)
    # With no task, peft records the model's own class, which a vision wrapper needs.
    usual = pools or type(model) is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model))
    config = LoraConfig(
        task_type=found.objective.peft_task if usual else None,
        r=options.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=options.dropout,
        use_dora=options.dora,
        use_rslora=options.rslora,
        target_modules=targets,
        modules_to_save=whole or None,
        trainable_token_indices={name: [*token_ids] for name in tables} if token_ids else None,
    )
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in targets))
    why = "as asked" if options.target_modules else "every linear layer that text passes through"
    choices = [
        Choice("alpha", alpha, "as asked" if options.alpha else "the rank"),
        Choice("target_modules", list(options.target_modules or kinds), why),
    ]
    if token_ids:
        choices.append(Choice("trained tokens", token_ids, "the base model never learnt them"))
    return get_peft_model(model, config), choices


def _targets(
    found: Survey, wanted: tuple[str, ...] | None, whole: list[str], passed_over: Sequence[str]
) -> list[str]:
    linears = [n for n in found.linears if n not in passed_over]
    # peft trains every module with one of these names whole, under SEQ_CLS.
    linears = [n for n in linears if not any(f"{n}.".startswith(f"{w}.") for w in whole)]
    linears = [n for n in linears if not (whole and n.endswith(("classifier", "score")))]
    if wanted in (None, ("all-linear",)):
        return [name for name in linears if not name.endswith(NEVER_CALLED)]
    offered = linears if whole else [*linears, found.head]
    chosen = set()
    for suffix in wanted or ():
        matches = {name for name in offered if f".{name}".endswith(f".{suffix}")}
        if not matches:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in offered))
            raise UsageError(f"--target-modules: this model has no {suffix}. It has {kinds}.")
        chosen |= matches
    return [name for name in offered if name in chosen]


def _earlier(model: Any, adapter: str, pools: bool) -> tuple[Any, list[Choice]]:
    if (in_run := Path(adapter, "model")).is_dir():
        adapter = str(in_run)
    base = model.name_or_path
    try:
        config = LoraConfig.from_pretrained(adapter)
        if not isinstance(config, LoraConfig):
            raise ValueError("it is not a LoRA adapter")
        if pools != (config.task_type == "SEQ_CLS"):  # or a head would go untrained and unsaved
            raise ValueError(
                "only one of the two jobs is a classifier's. Merge it with `truetune export`, and "
                "give the result as MODEL."
            )
        config.inference_mode = False
        model = get_peft_model(model, config)
        saved = load_peft_weights(adapter, device="cpu")
        expected = get_peft_model_state_dict(model, save_embedding_layers=False)
        if strays := sorted(key for key in saved.keys() ^ expected.keys() if "lora_" in key):
            raise ValueError(f"{len(strays)} tensors do not match, such as {strays[0]}")
        if lost := _load(model, saved):
            raise ValueError(f"peft loads nothing into {len(lost)} layers, such as {lost[0]}")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"--adapter {adapter} does not load onto {base}: {reason}") from None
    settings = {"rank": config.r, "alpha": config.lora_alpha, "dropout": config.lora_dropout}
    return model, [
        Choice(f"adapter's {name}", value, "as saved") for name, value in settings.items()
    ]
