"""Symptoms in a loss curve, and what an experiment with the rate says of their cause."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truetune.findings import Finding

WINDOW = 10
"""Steps for which a symptom must last."""
LEARNT = 0.05
"""A loss below this has little left to fall."""
SCALER_STEPS = 16
"""fp16's loss scale finds its level by overflowing, for up to this many steps."""
RECKLESS_RATE = 0.1
"""Adam moves each weight by about the rate, and few weights are larger than this."""


def is_clearly_worse(loss: float, before: float) -> bool:
    return not loss <= 1.1 * before + 0.1


def far_above(level: Any) -> Any:
    """The loss that counts as a jump from a level, or from each of an array of them."""
    return 2 * level + 0.5


def has_risen(losses: Sequence[float], base: float | None = None) -> bool:
    """Every one of the latest steps is clearly worse than the base model, or the first step."""
    base = losses[0] if base is None else base
    return len(losses) > WINDOW and all(is_clearly_worse(x, base) for x in losses[-WINDOW:])


def check_zero(losses: Sequence[float], step: int) -> Finding | None:
    """`losses` end at `step`."""
    if len(losses) < WINDOW or any(losses[-WINDOW:]):
        return None
    always = not any(losses)
    return Finding(
        code="loss-zero",
        severity="error" if always else "warning",
        message=f"The loss has been exactly zero since step {step - WINDOW + 1}, so these steps "
        "teach nothing.",
        evidence={"step": step - WINDOW + 1},
        fix="Look at the targets with `truetune show`: the model already predicts them all."
        if always
        else "The rows are learnt by heart: give fewer --epochs, or more varied data.",
    )


def check_jump(losses: Sequence[float], step: int) -> Finding | None:
    """The loss stays far above a level that it had reached."""
    if len(losses) < 3 * WINDOW:
        return None
    before, recent = losses[-3 * WINDOW : -WINDOW], min(losses[-WINDOW:])
    earlier = np.median(before)
    # Small batches of easy and hard rows swing this much by themselves.
    if recent <= max(far_above(earlier), np.quantile(before, 0.9)):
        return None
    return Finding(
        code="loss-spikes",
        severity="warning",
        message=f"At step {step - WINDOW + 1} the loss jumped from about {earlier:.3g} and stayed "
        f"above {recent:.3g}.",
        evidence={"step": step - WINDOW + 1, "before": float(earlier), "after": recent},
        fix="Lower --lr, or lengthen --warmup.",
    )


def is_flat(losses: Sequence[float]) -> bool:
    """No fall beyond the noise, from the first quarter of the curve, or its start, to the last."""
    return len(losses) // 4 >= WINDOW // 2 and not has_fallen(losses, 1e-3)


def noise(losses: Sequence[float]) -> float:
    return float(np.diff(losses).std() / 2**0.5)


def has_fallen(losses: Sequence[float], least: float) -> bool:
    """By more than the noise, and by more than the share `least` of where the curve ends."""
    quarter = max(len(losses) // 4, 1)
    last = np.mean(losses[-quarter:])
    for count in (1, min(WINDOW // 2, quarter), quarter):
        fall = np.mean(losses[:count]) - last
        if fall > 2 * noise(losses) * (1 / count + 1 / quarter) ** 0.5 and fall > least * last:
            return True
    return False


def flat(losses: Sequence[float], step: int) -> Finding:
    return Finding(
        code="loss-flat",
        severity="warning",
        message=f"In {step:,} steps the loss has not fallen beyond its noise.",
        evidence={"step": step, "first": losses[0], "latest": float(np.mean(losses[-WINDOW:]))},
        fix="Raise --lr tenfold, and look at the targets with `truetune show`.",
    )


def diverged(before: float, now: float, step: int) -> Finding:
    return Finding(
        code="loss-spikes",
        severity="error",
        message=f"The run diverged: by step {step} the loss on the first rows had risen "
        f"from {before:.3g} to {now:.3g}.",
        evidence={"step": step, "before": before, "now": now},
        fix="Lower --lr, or lengthen --warmup.",
    )


def overshoots() -> Finding:
    message = "Each step moves the weights by more than their own size."
    return Finding(code="loss-spikes", severity="warning", message=message, fix="Lower --lr.")


def reckless(lr: float, symptom: Finding) -> Finding:
    """Such a rate is the likely cause even where a short experiment does not show it."""
    return Finding(
        code="learning-rate-too-high",
        severity="error" if lr >= 10 * RECKLESS_RATE else symptom.severity,
        message=f"The learning rate of {lr:g} is too high. {symptom.message}",
        evidence={**symptom.evidence, "symptom": symptom.code, "lr": lr},
        fix="Leave --lr out, or pass a rate such as 2e-4.",
    )


def skipped(step: int, what: str, rows: list[int]) -> Finding:
    return Finding(
        code="steps-skipped",
        severity="warning",
        message=f"The {what} was not finite at step {step}, so that step was skipped.",
        evidence={"step": step, "rows": rows},
        fix="Look at those rows. The run stops if this keeps happening.",
    )


def not_finite(
    step: int, what: str, module: str, rows: list[int], where: str, fp16: bool
) -> Finding:
    """`where` names the place of the first of `rows`."""
    origin = f" It first appears in {module}, on {where}." if module else ""
    return Finding(
        code="activation-overflow" if fp16 and module else "loss-not-finite",
        severity="error",
        message=f"The {what} is not finite {f'at step {step}' if step else 'before any training'}."
        f"{origin} No such step reached the weights.",
        evidence={"step": step, "module": module, "rows": rows},
        fix="The model overflows in fp16: leave --precision out, or pass bf16 or fp32."
        if fp16
        else ("Lower --lr; or check" if step > 1 else "Check")
        + " the model's weights for NaN, remove those rows, or pass --precision fp32.",
    )


def blame_rate(
    symptom: Finding, lr: float, trials: Mapping[float, Sequence[float]]
) -> Finding | None:
    """`trials` hold the losses of a few steps on one batch, from the base model, by rate.

    The rate is the cause if it raises the loss or barely lowers it, where a smaller one does well.
    """

    def fall(rate: float) -> float:
        start, *later = trials[rate]
        return (
            -np.inf if any(is_clearly_worse(loss, start) for loss in later) else start - later[-1]
        )

    better = [rate for rate in trials if rate < lr and fall(rate) > max(0, 2 * fall(lr))]
    if not better:
        return None
    rate = max(better, key=fall)
    start, worst = trials[lr][0], float(np.max(trials[lr][1:]))
    return Finding(
        code="learning-rate-too-high",
        severity="error",
        message=f"The learning rate of {lr:g} is too high. {symptom.message} Tried afresh on one "
        f"batch, this rate took its loss from {start:.3g} to {worst:.3g}, and {rate:g} took it "
        f"down to {trials[rate][-1]:.3g}.",
        evidence={**symptom.evidence, "symptom": symptom.code, "lr": lr, "better_lr": rate},
        fix=f"Pass --lr {rate:g}.",
        confirmed=True,
    )
