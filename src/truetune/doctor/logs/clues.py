"""What a log shows beside its loss. A clue is a phrase for a message, or None."""

import math

import numpy as np

from truetune.doctor.curve import SCALER_STEPS
from truetune.doctor.logs.history import History
from truetune.doctor.logs.shapes import LASTING, trailing

HIGH_RATE, LOW_RATE = 1e-3, 5e-7
HUGE_NORM = 1e4
IGNORANT = math.log(1000)
"""Tokens' frequencies alone give a language model a perplexity of about a thousand."""
EVEN_ODDS = {math.log(classes): classes for classes in (2, 3, 4, 5, 10)}


def scaler_patience(history: History) -> int:
    from_the_start = not history.grad_norm.finite()
    return SCALER_STEPS if from_the_start and history.unit == "step" else 0


def nan_gradients(history: History) -> str | None:
    norms = history.grad_norm
    if count := trailing(~np.isfinite(norms.values)):
        return f"the gradient norm is not finite from {history.unit} {norms.place(-count):,} on"
    return None


def nan_evaluation(history: History, step: float) -> str | None:
    later = history.eval_loss.since(step).values
    return "the evaluation loss is NaN" if len(later) and np.isnan(later[-1]) else None


def frozen_rate(history: History, step: float) -> str | None:
    """A rate that a person chose is round. One that stands at any other value is a stopped one."""
    rates = history.lr.since(step).values
    if len(rates) < 2 or (rates != rates[0]).any():
        return None
    rate = float(rates[0])
    chosen = float(f"{rate:.3g}")
    if rate and rate in (chosen, float(np.float32(chosen))):
        return None
    return f"the learning rate stands still at {rate!r}, as it does when updates are skipped"


def falling_scale(history: History) -> str | None:
    scales = history.loss_scale.values
    if len(scales) >= LASTING and scales[-1] <= min(scales[0] / 4, 16):
        return f"the loss scale falls to {scales[-1]:g}"
    return None


def high_rate(history: History) -> str | None:
    peak = history.lr.finite().values.max(initial=0)
    return f"the rate reaches {peak:.3g}" if peak >= HIGH_RATE else None


def low_rate(history: History) -> str | None:
    rates = history.lr.finite().values
    return (
        f"the rate never exceeds {rates.max():.3g}"
        if len(rates) and rates.max() < LOW_RATE
        else None
    )


def rising_rate(history: History) -> str | None:
    rates = history.lr.values
    rising = len(rates) > 1 and rates[-1] > rates[:-1].max()
    return "the rate is still warming up at the end" if rising else None


def is_warming_up(history: History) -> bool:
    early = (
        history.unit != "step" or not history.planned or history.lr.at[-1:] < history.planned / 4
    )
    return bool(rising_rate(history) and early)


def huge_gradients(history: History) -> str | None:
    norms = history.grad_norm.finite().values
    if len(norms) and (usual := np.median(norms)) > HUGE_NORM:
        return f"the gradient norm is about {usual:.2g}"
    return None


def no_gradients(history: History, step: float = -np.inf) -> str | None:
    norms = history.grad_norm.since(step).values
    return "the gradient norm is exactly zero" if len(norms) and not norms.any() else None


def gradients_grew(history: History, step: float) -> str | None:
    norms = history.grad_norm.finite()
    before, after = norms.values[norms.at < step], norms.since(step).values
    if len(before) >= LASTING:
        usual, peak = np.median(before), max(before[-LASTING:].max(), after.max(initial=0))
        if peak > 10 * usual:
            return f"the gradient norm grows from about {usual:.2g} to {peak:.2g}"
    return None


def gradients_calm(history: History, step: float) -> str | None:
    norms = history.grad_norm
    before, after = norms.values[norms.at < step], norms.since(step).values
    if len(before) and len(after) and after.max() < 3 * np.median(before):
        return "the gradient norm stays calm"
    return None


def loss_grew(history: History, step: float) -> str | None:
    before = history.loss.values[(history.loss.at < step) & (history.loss.values > 0)]
    if len(before) > 1 and before[-LASTING:].max() > 2 * np.median(before[:LASTING]):
        return f"the loss climbs to {before[-LASTING:].max():.3g} first"
    return None


def plateaus(history: History, step: float, level: float) -> str | None:
    """After a blow-up the loss decays or wanders. On other data it sits at another level."""
    after = history.loss.finite().since(step).values
    raised = after > 1.25 * level
    stretch = after[: len(after) if raised.all() else raised.argmin()]
    if len(stretch) >= 2 * LASTING:
        parts = [np.median(part) for part in np.array_split(stretch, LASTING)]
        if max(parts) - min(parts) < 0.25 * (max(parts) - level) and max(parts) < 3 * level:
            return "the loss moves to another level and sits there"
    return None


def same_evaluation(history: History) -> str | None:
    losses = history.eval_loss.values
    same = len(losses) >= LASTING and (losses == losses[0]).all()
    return "every evaluation gives the very same loss" if same else None


def is_standing_still(history: History) -> bool:
    """No noise, shortness or late start explains such a log."""
    losses, norms = history.loss.values, history.grad_norm.values
    repeats = len(losses) >= 2 * LASTING and not np.ptp(losses) and not is_warming_up(history)
    return bool(same_evaluation(history) or repeats or (len(norms) > LASTING and not norms.any()))


def knows_nothing(history: History) -> str | None:
    """By the evaluation, since trainers scale the training loss by their accumulation steps."""
    losses = history.eval_loss.finite().values
    if len(losses) and IGNORANT < losses.min() < 2 * IGNORANT:  # no vocabulary has a million tokens
        return f"the evaluation loss stays above {losses.min():.3g}, near a blind guess of a token"
    return None


def even_odds(history: History) -> str | None:
    losses = history.loss.finite().values
    level = np.median(losses) if len(losses) else 0
    for entropy, classes in EVEN_ODDS.items():
        if abs(level - entropy) < 0.01 * entropy:
            return f"the loss is ln({classes}), that of a blind guess"
    return None
