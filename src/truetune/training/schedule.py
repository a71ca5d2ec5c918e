"""How long a run is, how many rows a step takes, and each step's learning rate."""

import math
from dataclasses import dataclass

from truetune.data.order import steps_per_epoch
from truetune.findings import UsageError
from truetune.options import Options
from truetune.options import Schedule as Decay
from truetune.progress import Choice

STEPS_TO_LEARN = 100
"""A small set is passed over until it has given about this many steps."""
MOST_EPOCHS = 10
CLASSIFIER_STEPS, CLASSIFIER_EPOCHS = 1000, 3
"""A classifier has a new head and one target in a row: it takes more passes, up to these."""
MOST_TOKENS_IN_A_STEP = 32_768


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    steps: int
    peak: float
    final: float
    warmup: int
    decay: Decay

    def lr(self, step: int) -> float:
        """From step 1. Neither the first step nor the last is wasted on a rate of zero."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.final + (self.peak - self.final) * left[self.decay]


def default_lr(method: str, steps: int, width: int) -> float:
    """A short run needs longer strides. All weights move less than an adapter, more so if wide."""
    rate = min(1e-3, max(2e-4, 8e-3 / math.sqrt(steps)))
    if method == "full":
        rate *= 0.1 * min(1, 1024 / width)
    return float(f"{rate:.1g}")


def encoder_lr(method: str, width: int) -> float:
    """The usual rates for BERT-base. A narrower encoder needs more, and a wider one bears less."""
    return float(f"{(1e-3 if method == 'lora' else 4e-5) * min(2, 768 / width):.1g}")


def plan_schedule(
    options: Options,
    rows: int,
    tokens: int,
    width: int,
    *,
    classifier: bool = False,
    encoder: bool = False,
) -> tuple[Schedule, list[Choice]]:
    choices = []

    def settle(name: str, derived: float, why: str) -> float:
        given: float | None = getattr(options, name)
        choices.append(
            Choice(name, derived, why) if given is None else Choice(name, given, "as asked")
        )
        return derived if given is None else given

    by_rows = 4 if rows < 100 else 8 if rows < 500 else 16 if rows < 5000 else 32
    by_tokens = max(1, MOST_TOKENS_IN_A_STEP * rows // tokens)
    why = f"for {rows:,} rows of about {tokens // rows:,} tokens"
    batch_size = int(settle("batch_size", min(by_rows, by_tokens, rows), why))
    per_epoch = steps_per_epoch(rows, batch_size)
    epochs = 0.0
    if options.steps is None:
        wanted = min(MOST_EPOCHS, math.ceil(STEPS_TO_LEARN / per_epoch))
        why = "one pass gives enough steps" if wanted == 1 else "a small set needs several passes"
        more = min(CLASSIFIER_EPOCHS, math.ceil(CLASSIFIER_STEPS / per_epoch))
        if classifier and more > wanted:
            wanted, why = more, "a classifier's new head needs several passes"
        epochs = settle("epochs", wanted, why)
    whole_steps = math.ceil(round(min(epochs, 1e9) * per_epoch, 6))
    steps = int(settle("steps", max(1, whole_steps), f"{per_epoch:,} in an epoch"))
    kind = "LoRA" if options.method == "lora" else "a full fine-tune"
    if encoder:
        peak = settle("lr", encoder_lr(options.method, width), f"for {kind} of an encoder")
    else:
        rate = default_lr(options.method, steps, width)
        peak = settle("lr", rate, f"for {kind} of {steps:,} step{'s' * (steps != 1)}")
    warmup = settle("warmup", min(100, round(0.05 * steps)), "5% of the steps, and at most 100")
    warmup = math.ceil(round(warmup * steps, 6)) if warmup < 1 else int(warmup)
    if warmup > steps:
        raise UsageError(
            f"--warmup {warmup} is longer than the run's {steps} steps, so the rate would never "
            "reach --lr. Shorten it, or give a share such as 0.05."
        )
    if options.final_lr > peak:
        raise UsageError(
            f"--final-lr {options.final_lr:g} is above the rate of {peak:g}. Lower it."
        )
    return Schedule(batch_size, steps, peak, options.final_lr, warmup, options.schedule), choices
