"""Settings left on auto start at their best, and give way one at a time if the job cannot run."""

from collections.abc import Iterator
from dataclasses import replace

from truetune.engine import quantization
from truetune.findings import Finding, UsageError
from truetune.options import Options, flag
from truetune.progress import Choice

LORA_OPTIONS = ("rank", "alpha", "dropout", "target_modules", "dora", "rslora")


def first_choices(asked: Options, quantised_as: str | None) -> list[Choice]:
    """`quantised_as` is the checkpoint's own form."""
    full = asked.method == "full"
    if quantised_as and asked.quantize not in ("auto", quantised_as):
        raise UsageError(
            f"The model is quantised already, as {quantised_as}. Leave --quantize out."
        )
    packed = quantised_as and quantised_as not in quantization.UNPACKED
    if full and (packed or asked.quantize in quantization.BYTES_PER_WEIGHT):
        raise UsageError(
            "Quantised weights cannot be trained. Use --method lora, or no quantisation."
        )
    if full and asked.adapter:
        raise UsageError("--adapter trains an adapter on. Use --method lora, or export it merged.")
    if asked.optimizer == "adamw-8bit":
        quantization.require("--optimizer adamw-8bit")
        if not full or asked.precision not in (None, "bf16"):
            raise UsageError("--optimizer adamw-8bit is for --method full with --precision bf16.")

    choices = []
    if asked.quantize == "auto" and quantised_as in quantization.BYTES_PER_WEIGHT:
        choices.append(Choice("quantize", quantised_as, "as the checkpoint is"))
    elif asked.quantize == "auto" and not quantised_as:
        choices.append(Choice("quantize", "none", "the model fits as it is"))
    if asked.optimizer == "auto":
        choices.append(Choice("optimizer", "adamw", "float32 weights and state fit"))
    elif asked.optimizer == "adamw-8bit" and not asked.precision:
        choices.append(Choice("precision", "bf16", "the weights are bf16, rounded stochastically"))
    return choices


def idle_options(asked: Options) -> Iterator[Finding]:
    """LoRA's settings, where no new adapter is made."""
    given = [flag(name) for name in LORA_OPTIONS if getattr(asked, name) != getattr(Options, name)]
    if given and (asked.method == "full" or asked.adapter):
        yield Finding(
            code="option-unused",
            severity="warning",
            message=f"{', '.join(given)} can only shape a new adapter, and this run makes none.",
            fix="Leave them out, or use --method lora without --adapter.",
        )


def remedy(asked: Options, tried: Options, finding: Finding) -> list[Choice]:
    """Nothing where the user's own choice stands in the way."""
    if finding.code == "activation-overflow" and not asked.precision:
        return [Choice("precision", "fp32", f"{finding.evidence['module']} overflows in fp16")]
    if finding.code == "no-gradient" and tried.precision == "fp16" and not asked.precision:
        return [Choice("precision", "fp32", "some gradients are too small for fp16")]
    if finding.code != "out-of-memory" or not quantization.is_available():
        return []
    if asked.method == "lora" and (asked.quantize, tried.quantize) == ("auto", "none"):
        return [Choice("quantize", "4bit", "nothing else fits in memory")]
    lean = (asked.method, asked.optimizer, tried.optimizer) == ("full", "auto", "adamw")
    if lean and (tried.precision == "bf16" or (tried.device == "cpu" and not asked.precision)):
        return [
            Choice("optimizer", "adamw-8bit", "float32 weights and state do not fit in memory"),
            Choice("precision", "bf16", "the weights are bf16, rounded stochastically"),
        ]
    return []


def applied(options: Options, choices: list[Choice]) -> Options:
    return replace(options, **{choice.name: choice.value for choice in choices})
