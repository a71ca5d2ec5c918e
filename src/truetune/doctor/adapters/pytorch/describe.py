"""What a model and the objects around it say about the run."""

import copy
import inspect
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Adagrad, Adam, Optimizer, RMSprop

from truetune.doctor.evidence import Setup, Task, Vocabulary

PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
LAZY = "the model's device is lazy, or its weights are offloaded"
DEEPSPEED = "DeepSpeed scales and applies the gradients itself"
SHARDED = "the model is sharded over several processes"
ANSWER = "\N{SNOWMAN}"


def is_transformers(model: nn.Module) -> bool:
    """Or peft's wrapper of one, which passes attributes through."""
    return hasattr(model, "base_model_prefix") and hasattr(model, "config")


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def stock_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def unwrapped(model: Any) -> nn.Module:
    if hasattr(model, "_orig_mod"):  # compiled
        return unwrapped(model._orig_mod)
    origin = type(model).__module__
    parallel = origin.startswith(("torch.nn.parallel", "torch.distributed", "deepspeed"))
    return unwrapped(model.module) if parallel and "module" in dir(model) else model


def shares_rows(model: nn.Module) -> bool:
    """Under tensor parallelism, several processes rightly read the same batch."""
    meshes = [w.device_mesh.ndim for w in model.parameters() if hasattr(w, "device_mesh")]
    return bool(meshes) and (max(meshes) > 1 or "FSDP" not in type(model).__name__)


def obstacle(outer: nn.Module) -> str:
    """Why the weights cannot be read, or the model run, by one process alone."""
    weights = list(outer.parameters())
    if any(weight.device.type in ("xla", "lazy", "meta") for weight in weights):
        return LAZY
    kinds = {type(each).__name__ for each in (*weights, *outer.modules())}
    if any("DeepSpeed" in kind for kind in kinds):
        return DEEPSPEED
    if "DTensor" in kinds or any(hasattr(m, "_is_fsdp_managed_module") for m in outer.modules()):
        return SHARDED
    return ""


def describe(setup: Setup, model: nn.Module, tokenizer: Any) -> None:
    if is_transformers(model):
        setup.task = _task(stock_model(model))
        attention = [part.is_causal for part in model.modules() if hasattr(part, "is_causal")]
        setup.causal = all(attention) if attention else None
        if setup.task == "classify":
            setup.classes = stock_model(model).config.num_labels
    setup.vocabulary = _vocabulary(model, tokenizer)
    adapters = (part for part in model.modules() if "lora_A" in part._modules)
    scales = [vars(part).get("scaling") for part in adapters]
    setup.adapter_scale = max((s for d in scales if type(d) is dict for s in d.values()), default=0)
    if setup.task in ("next-token", "other") and is_transformers(model):
        head = stock_model(model).get_output_embeddings()
        setup.classes = getattr(head, "out_features", None)


def positional_names(model: nn.Module) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(type(model).forward).parameters.values()
    return [each.name for each in parameters if each.kind in kinds][1:]


def autocast_dtype(model: nn.Module) -> torch.dtype | None:
    device = device_of(model).type
    on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if on else None


def precision(model: nn.Module, autocast: torch.dtype | None) -> str:
    if autocast in PRECISIONS:
        return PRECISIONS[autocast]
    if "_original_forward" in vars(model) and "accelerate" in sys.modules:
        state = sys.modules["accelerate"].state.AcceleratorState._shared_state
        if (mixed := state.get("_mixed_precision")) in PRECISIONS.values():
            return mixed
    return min(PRECISIONS.get(weight.dtype, "fp32") for weight in model.parameters())


def dropout_of(model: nn.Module) -> float:
    rates = (
        part.p if isinstance(part, nn.Dropout) else vars(part).get("attention_dropout")
        for part in model.modules()
        if part.training
    )
    return max((rate for rate in rates if isinstance(rate, int | float)), default=0.0)


def settings_of(optimizers: Sequence[Optimizer]) -> dict[str, float]:
    """For `Setup.optimizer`. Outside Adam's family, "eps" means other things."""
    found: dict[str, float] = {}
    for owner, group in ((each, group) for each in optimizers for group in each.param_groups):
        divides = "betas" in group or isinstance(owner, Adagrad | RMSprop)
        for name in ("weight_decay", "momentum", "maximize", *["eps"] * divides):
            if isinstance(value := group.get(name), int | float):
                found[name] = max(value, found.get(name, 0))
    for adam in (each for each in optimizers if isinstance(each, Adam)):
        found["beta1"], found["beta2"] = map(float, adam.param_groups[0]["betas"])
    return found


def _task(model: Any) -> Task:
    config, names = model.config, [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith("ForSequenceClassification") for name in names):
        return "classify"
    both_ways = getattr(config, "use_bidirectional_attention", False)
    if config.is_encoder_decoder or both_ways or getattr(config, "is_causal", True) is False:
        return "other"
    if any(
        name.endswith(("ForCausalLM", "LMHeadModel", "ConditionalGeneration")) for name in names
    ):
        return "next-token"
    return "other" if type(model).__module__.startswith("transformers.") else "unknown"


def _vocabulary(model: Any, tokenizer: Any) -> Vocabulary:
    table = next((part for part in model.modules() if isinstance(part, nn.Embedding)), None)
    sources = [tokenizer] if tokenizer is not None else []
    if is_transformers(model):
        with suppress(NotImplementedError):
            table = model.get_input_embeddings()
        sources += [model.config.get_text_config(), getattr(model, "generation_config", None)]
    elif table is not None:
        tables = (part for part in model.modules() if isinstance(part, nn.Embedding))
        table = max(tables, key=lambda part: part.num_embeddings)

    def ids(name: str, among: Sequence[Any]) -> list[int]:
        values = (getattr(source, f"{name}_token_id", None) for source in among)
        lists = (value if isinstance(value, list) else [value] for value in values)
        return [each for found in lists for each in found if each is not None]

    # Encoding resets a tokenizer's padding and truncation, which the user may have set.
    tokenizer = copy.deepcopy(tokenizer)
    opening, closing = _turn_marks(tokenizer)
    return Vocabulary(
        size=getattr(getattr(table, "original_module", table), "num_embeddings", None),
        start=next(iter(ids("bos", sources[:1])), None),
        stops=list(dict.fromkeys(ids("eos", sources) + closing)),
        pad=next(iter(ids("pad", sources)), None),
        unknown=next(iter(ids("unk", sources[:1])), None),
        blank=_blank_rows(model, table),
        answer_opening=opening,
        encode=tokenizer and (lambda text: _encode(tokenizer, text)),
        decode=tokenizer
        and (lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False)),
    )


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _turn_marks(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that open an assistant's turn, and the one that ends it."""
    if not getattr(tokenizer, "chat_template", None):
        return [], []
    asked = [{"role": "user", "content": "?"}]
    with suppress(Exception):  # a template is the user's code, and may refuse anything
        bare, prompt, whole = (
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=opened)
            for chat, opened in (
                (asked, False),
                (asked, True),
                ([*asked, {"role": "assistant", "content": ANSWER}], False),
            )
        )
        opening = prompt[len(bare) :] if prompt.startswith(bare) else ""
        after = _encode(tokenizer, whole.rpartition(ANSWER)[2])
        ends = [token for token in after if token in tokenizer.added_tokens_decoder]
        return _encode(tokenizer, opening), ends[:1]
    return [], []


@torch.no_grad()
def _blank_rows(model: Any, table: Any) -> list[int]:
    """Frozen rows that are zero, at the table's mean, or newer than the checkpoint."""
    if not isinstance(table, nn.Embedding) or table.weight.requires_grad or obstacle(table):
        return []
    rows = table.weight[:, :64].float()
    sizes, spreads = rows.norm(dim=1), (rows - rows.mean(0)).norm(dim=1)
    blank = (sizes <= 1e-6 * sizes.median()) | (spreads <= 1e-2 * spreads.median())
    if source := getattr(model, "name_or_path", ""):
        with suppress(OSError, ValueError, KeyError):
            blank[json.loads(Path(source, "config.json").read_bytes())["vocab_size"] :] = True
    if table.padding_idx is not None:
        blank[table.padding_idx] = False
    return blank.nonzero().flatten().tolist()
