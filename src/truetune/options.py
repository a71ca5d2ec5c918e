"""The one options class behind flags, YAML, Python and the reference page."""

import difflib
import os
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from truetune.config_file import ConfigFile
from truetune.findings import UsageError
from truetune.kinds import (
    COLUMNS,
    COUNT,
    EVALUATION,
    MODULES,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    SEED,
    SHARD,
    SHARE,
    SIZE,
    SWITCH,
    TEMPLATE_ARGS,
    TEXT,
    TRACKERS,
    WARMUP,
    Kind,
    Shard,
    one_of,
)

Task = Literal["chat", "text", "classify"]
TrainOn = Literal["answers", "last", "all"]
Method = Literal["lora", "full"]
Schedule = Literal["cosine", "linear", "constant"]
Overlong = Literal["stop", "drop", "truncate"]
Keep = Literal["start", "end", "both"]
BadRows = Literal["stop", "drop"]
Precision = Literal["fp32", "bf16", "fp16"]
Quantize = Literal["auto", "none", "4bit", "8bit"]
OptimizerName = Literal["auto", "adamw", "adamw-8bit"]
EngineName = Literal["auto", "fast", "plain"]
DeviceName = Literal["cuda", "cpu", "mps", "tpu"]

TRAINER_NAMES = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "r": "rank",
    "lora_r": "rank",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    "lr_scheduler_type": "schedule",
    "resume_from_checkpoint": "resume",
    "load_in_4bit": "quantize",
    "bf16": "precision",
    "fp16": "precision",
}
"""Of transformers and peft, where the spelling would lead to no option or to a wrong one."""


def _option(group: str, kind: Kind, help: str, default: Any = None, *, derived: str = "") -> Any:
    """`derived` says where the value comes from when it is left as None."""
    metadata = {"group": group, "kind": kind, "help": help, "derived": derived}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A job's settings. None means: derive it from the model, the data and the machine."""

    out: str | None = _option(
        "Run",
        replace(PATH, metavar="DIR"),
        "The run folder. An earlier run is never overwritten.",
        derived="a new folder under runs/",
    )
    seed: int = _option("Run", SEED, "Seeds the order, the evaluation split and the adapter.", 0)
    resume: bool = _option(
        "Run", SWITCH, "Carry on the run in --out, or start it if there is none.", False
    )
    save_every: int | None = _option(
        "Run", COUNT, "Steps between checkpoints.", derived="about every five minutes"
    )
    keep_checkpoints: int = _option("Run", COUNT, "How many of the latest checkpoints to keep.", 2)
    eval_every: int | None = _option(
        "Run", COUNT, "Steps between evaluations.", derived="as costs a few percent of the run"
    )
    patience: int | None = _option(
        "Run", COUNT, "Stop after this many evaluations without a new best, and save the best."
    )
    report_to: tuple[str, ...] | None = _option(
        "Run",
        TRACKERS,
        "Also send the metrics to tensorboard or wandb.",
    )

    trust_remote_code: bool = _option("Run", SWITCH, "Run the code that the model brings.", False)

    task: Task | None = _option(
        "Data", one_of(Task), "What the rows are.", derived="from the data's shape"
    )
    columns: dict[str, str] | None = _option(
        "Data",
        COLUMNS,
        "Which column plays which role, as in prompt=A,answer=B.",
        derived="from the column names",
    )
    system: str | None = _option("Data", TEXT, "A system prompt for rows that have none.")
    train_on: TrainOn = _option(
        "Data", one_of(TrainOn), "Every answer of a chat, its last, or all its tokens.", "answers"
    )
    chat_template: str | None = _option(
        "Data",
        Kind("FILE|MODEL|plain|none", "a file, a model, plain or none", PATH.read),
        "The chat template. plain is a simple one that needs no new token. With none, prompt and "
        "answer are joined as they are.",
        derived="the model's",
    )
    template_args: dict[str, Any] | None = _option(
        "Data",
        TEMPLATE_ARGS,
        "Arguments for the chat template, such as enable_thinking=false.",
        derived="thinking as the data has it",
    )
    max_length: int | None = _option(
        "Data",
        COUNT,
        "The most tokens in a row.",
        derived="the model's context; text windows of 2,048",
    )
    overlong: Overlong = _option(
        "Data",
        one_of(Overlong),
        "What to do with a row that does not fit. Truncating drops a chat's trailing turns.",
        "stop",
    )
    keep: Keep = _option(
        "Data", one_of(Keep), "What stays of a classifier's text when it is truncated.", "start"
    )
    bad_rows: BadRows = _option(
        "Data", one_of(BadRows), "What to do with a row that cannot be read or rendered.", "stop"
    )
    eval: Any = _option(
        "Data",
        EVALUATION,
        "The rows to evaluate on.",
        derived="the dataset's validation split, else a small seeded share",
    )

    method: Method = _option("Method", one_of(Method), "Train an adapter, or all weights.", "lora")
    rank: int = _option("Method", COUNT, "LoRA's rank.", 16)
    alpha: float | None = _option(
        "Method", POSITIVE, "LoRA's update is scaled by alpha / rank.", derived="the rank"
    )
    dropout: float = _option("Method", SHARE, "LoRA's dropout.", 0.0)
    target_modules: tuple[str, ...] | None = _option(
        "Method",
        MODULES,
        "The modules that LoRA adapts, as in q_proj,v_proj.",
        derived="all linear layers but the output head",
    )
    dora: bool = _option("Method", SWITCH, "Train each output's magnitude too (DoRA).", False)
    rslora: bool = _option("Method", SWITCH, "Scale LoRA by alpha / sqrt(rank) (rsLoRA).", False)
    adapter: str | None = _option(
        "Method",
        Kind("RUN|ADAPTER", "a run's folder or a peft adapter", PATH.read),
        "Train on from this LoRA adapter, with its own rank and targets.",
    )
    quantize: Quantize = _option(
        "Method",
        one_of(Quantize),
        "The frozen base. auto is 4bit only if nothing else fits.",
        "auto",
    )

    optimizer: OptimizerName = _option(
        "Optimiser",
        one_of(OptimizerName),
        "adamw-8bit holds a full fine-tune in bf16, rounded stochastically, with 8-bit state. "
        "auto takes it only if float32 does not fit.",
        "auto",
    )
    epochs: float | None = _option(
        "Optimiser", POSITIVE, "Passes over the data.", derived="by the data's size"
    )
    steps: int | None = _option("Optimiser", COUNT, "Optimiser steps. Wins over --epochs.")
    batch_size: int | None = _option(
        "Optimiser", COUNT, "Rows per optimiser step.", derived="by the data's size"
    )
    lr: float | None = _option(
        "Optimiser", POSITIVE, "The peak learning rate.", derived="by method and the run's length"
    )
    warmup: float | None = _option(
        "Optimiser",
        WARMUP,
        "Warm-up steps or, below 1, a share of the run.",
        derived="5% of the run",
    )
    schedule: Schedule = _option(
        "Optimiser", one_of(Schedule), "How the rate falls after the warm-up.", "cosine"
    )
    final_lr: float = _option("Optimiser", NOT_NEGATIVE, "The rate that the decay tends to.", 0.0)
    weight_decay: float = _option(
        "Optimiser", NOT_NEGATIVE, "AdamW's weight decay. Norms and biases are spared.", 0.0
    )
    max_grad_norm: float = _option(
        "Optimiser", NOT_NEGATIVE, "Clip the gradient to this norm; 0 turns clipping off.", 1.0
    )

    device: DeviceName | None = _option(
        "Machine", one_of(DeviceName), "Where to run.", derived="an accelerator if there is one"
    )
    devices: int | None = _option(
        "Machine", COUNT, "How many devices to train on.", derived="all accelerators present"
    )
    shard: Shard = _option(
        "Machine",
        SHARD,
        "Spread weights and optimiser state over the devices. auto does if a replica does not fit.",
        "auto",
    )
    tensor_parallel: int = _option(
        "Machine", COUNT, "How many devices split each layer's products between them.", 1
    )
    precision: Precision | None = _option(
        "Machine",
        one_of(Precision),
        "Of the arithmetic. Trained weights are float32.",
        derived="the fastest in which the model does not overflow",
    )
    fp32_modules: tuple[str, ...] | None = _option(
        "Machine",
        MODULES,
        "Parts of the layers that stay in float32 under fp16, as in layers.1.mlp.",
        derived="those that overflow, if --precision is left out",
    )
    engine: EngineName = _option(
        "Machine", one_of(EngineName), "With fast, fail rather than take the plain path.", "auto"
    )
    max_memory: int | None = _option(
        "Machine",
        SIZE,
        "The most memory to use on a device.",
        derived="what is free",
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, kind = getattr(self, option.name), option.metadata["kind"]
            read = option.default if value is None else kind.take(flag(option.name), value)
            object.__setattr__(self, option.name, read)

    @classmethod
    def gather(cls, config: str | os.PathLike[str] | None = None, **given: Any) -> Self:
        """Options from a YAML file, overridden by those of `given` that are not None."""
        return cls(**cls.named(config=config, **given))

    @classmethod
    def named(
        cls, *sources: Any, config: str | os.PathLike[str] | None = None, **given: Any
    ) -> dict[str, Any]:
        """The values that `gather` takes, without the defaults. `sources` are MODEL and DATA."""
        given = {name: value for name, value in given.items() if value is not None}
        known = vars(cls())
        values = {}
        if config is not None:
            values = ConfigFile.read(PATH.take("--config", config)).for_job(sources, given, known)
        if "epochs" in given:
            values.pop("steps", None)  # or the file's steps would beat the flag
        values |= given
        for name in values.keys() - known.keys():
            close = TRAINER_NAMES.get(name) or "".join(difflib.get_close_matches(name, known, n=1))
            hint = f"Did you mean {close}?" if close else "See `truetune train --help`."
            raise UsageError(f"There is no option {name!r}. {hint}")
        return {name: value for name, value in values.items() if value is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
