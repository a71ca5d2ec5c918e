"""What is wrong with a logged run, and where it first shows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truetune.doctor import curve
from truetune.doctor.logs import causes, clues, shapes
from truetune.doctor.logs.history import History
from truetune.doctor.logs.table import Series
from truetune.findings import Finding, Severity

LEAST_FALL = 0.02
LEAST_FALL_IF_IGNORANT = 0.1
"""A model that knows next to nothing has most of its loss to lose."""
NOISIEST = 0.12
"""A curve whose noise could hide a fall of this share is not called flat."""


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What could not be judged, and why."""


def diagnose(history: History) -> Diagnosis:
    """A run that broke has one finding. One that did not may have several."""
    result = Diagnosis()
    if history.replaced:
        result.remarks.append(
            f"The run went back over its steps: {history.replaced:,} earlier losses are left out."
        )
    with np.errstate(all="ignore"):  # losses of 1e300 are in real logs
        if broken := _not_finite(history) or _hidden(history) or _zero(history):
            result.findings.append(broken)
            return result
        found = [_passing_nan(history)]
        if history.reward or (history.loss.values < 0).any():
            result.remarks.append(
                "This loss is no cross-entropy (in GRPO and PPO it stays near zero by design), so "
                "its level and shape are not judged. Follow the reward or an evaluation."
            )
        else:
            jumped = _spikes(history)
            overfit = overfitting(history)
            found += [jumped, overfit]
            if not (jumped or overfit):
                found.append(_flat(history, result.remarks) or _rate_ran_out(history))
    result.findings += filter(None, found)
    return result


def _finding(
    history: History,
    code: str,
    severity: Severity,
    message: str,
    step: float,
    likely: list[causes.Cause],
    **evidence: Any,
) -> Finding:
    """`message` has `{at}` where the place goes."""
    lines = (f"{rank}. {cause.code}: {cause.why}" for rank, cause in enumerate(likely, 1))
    return Finding(
        code=code,
        severity=severity,
        message=message.format(at=f"{history.unit} {step:,}"),
        evidence={**_place(history, step), **evidence, "likely_causes": [c.code for c in likely]},
        fix="\n".join(["The likely causes, in order:", *lines]),
    )


def _not_finite(history: History) -> Finding | None:
    """The loss ends up NaN or infinite."""
    loss = history.loss or history.eval_loss
    broken = ~np.isfinite(loss.values)
    count = shapes.trailing(broken | (loss.values == 0))
    if not count or not broken[-count:].any():
        return None
    step = loss.place(len(loss) - count + int(broken[-count:].argmax()))
    message = "The loss is not finite from {at} on."
    likely = causes.of_not_finite(history, step)
    return _finding(history, "loss-not-finite", "error", message, step, likely)


def _hidden(history: History) -> Finding | None:
    """The Trainer leaves NaN out of its mean, so it logs 0.0 or repeats itself."""
    loss = history.loss
    stuck = shapes.trailing(loss.values == loss.values[-1]) if loss else 0
    zero = stuck and loss.values[-1] == 0
    if zero and not history.reward:
        step = loss.place(-stuck)
        signs = [clues.nan_gradients(history), clues.nan_evaluation(history, step)]
        if not (history.grad_norm.finite().since(step) or (stuck == len(loss) and not any(signs))):
            signs.append(clues.frozen_rate(history, step))
        if shown := [sign for sign in signs if sign]:
            message = (
                "From {at} on the loss is logged as 0.0, which is how the Trainer shows NaN: "
                f"{', and '.join(shown)}."
            )
            likely = causes.of_not_finite(history, step)
            return _finding(history, "loss-not-finite", "error", message, step, likely)
    norms = history.grad_norm
    count = shapes.trailing(~np.isfinite(norms.values))
    if count < shapes.LASTING or norms.at[-1] - norms.at[-count] < clues.scaler_patience(history):
        return None
    step = norms.place(-count)
    since = loss.since(step).finite().values.tolist()
    if len(since) > 1 and since[-1] > 0 and curve.has_fallen(since, 0.1):
        return None  # the run learns, so only the logged norm is at fault
    message = "The gradient is not finite from {at} on, though the logged loss is."
    likely = causes.of_not_finite(history, step)
    return _finding(history, "loss-not-finite", "error", message, step, likely)


def _zero(history: History) -> Finding | None:
    loss = history.loss
    if not (count := shapes.trailing(loss.values == 0)):
        return None
    step = loss.place(-count)
    norms = history.grad_norm.since(step).values
    before = loss.values[:-count][-shapes.LASTING :]
    faded = len(before) > 0 and before.min() < curve.LEARNT
    if history.reward:
        # A policy's loss may be zero. Its gradient may not.
        if len(norms) < curve.WINDOW or history.grad_norm.values.any():
            return None
    elif faded and (count < curve.WINDOW or norms.any()):
        return None  # small, and rounded by the logger
    elif count < 2 and not _is_averaged(history):
        return None
    message = "The loss is exactly zero from {at} on, so these steps teach nothing."
    severity: Severity = "warning" if faded else "error"
    likely = causes.of_zero(history, step, faded=bool(faded))
    return _finding(history, "loss-zero", severity, message, step, likely)


def _passing_nan(history: History) -> Finding | None:
    """Some losses are not finite, and training goes on."""
    for name, series in (("loss", history.loss), ("evaluation loss", history.eval_loss)):
        if broken := series[~np.isfinite(series.values)]:
            message = f"The {name} is not finite at {{at}}"
            message += f" and {len(broken) - 1:,} later points." if len(broken) > 1 else "."
            step, likely = broken.place(0), causes.of_passing_nan()
            return _finding(history, "loss-not-finite", "warning", message, step, likely)
    return None


def _is_averaged(history: History) -> bool:
    """Points are far enough apart to be means of many batches, as the Trainer's are."""
    at = history.loss.at
    if history.unit != "step":
        return history.unit == "epoch"
    return bool(np.median(np.diff(at, prepend=0)) >= curve.WINDOW)


def _spikes(history: History) -> Finding | None:
    loss = history.loss.finite()
    if not loss:
        return None
    jumps = shapes.jumps(loss.values, _is_averaged(history))
    climb = shapes.climb(loss.values, _is_averaged(history))
    if not (rises := [*jumps, climb] if climb else jumps):
        return None
    first = min(rises, key=lambda rise: rise.start)
    step, peak = loss.place(first.start), float(loss.values[first.start :].max())
    end = float(np.median(shapes.ending(loss.values)))
    stays = bool(climb) or curve.is_clearly_worse(end, 1.25 * first.level)
    again = f", jumps {len(jumps):,} times in all" if len(jumps) > 1 else ""
    message = (
        f"From {{at}} the loss rises from about {first.level:.3g}{again}, reaches {peak:.3g}, and "
        + (f"ends at {end:.3g}." if stays else f"comes back to {end:.3g}.")
    )
    severity: Severity = "error" if stays and shapes.ends_worse(loss.values) else "warning"
    likely = causes.of_spikes(history, step, first.level)
    return _finding(
        history, "loss-spikes", severity, message, step, likely, before=first.level, peak=peak
    )


def overfitting(history: History) -> Finding | None:
    held_out, loss = history.eval_loss.finite(), history.loss.finite()
    if not held_out or (best := shapes.turn(held_out.values)) is None:
        return None
    step = held_out.place(best)
    # From a little before the best step, since the fall may come right at it.
    first = max(int(np.searchsorted(loss.at, step, "right")) - max(len(loss) // 20, 1), 0)
    since = loss.values[first:].tolist()
    if len(since) > 1 and curve.has_fallen(since, LEAST_FALL):
        meanwhile = " while the training loss falls"
    elif len(loss) < 2 and len(held_out) - best > 2:
        # The Trainer logs every 500 steps by default, so a small set's run has hardly any.
        meanwhile = ". The log has too few training losses to rule out divergence"
    else:
        return None
    lowest, last = float(held_out.values[best]), float(held_out.values[-1])
    return Finding(
        code="overfitting",
        severity="warning",
        message=f"The evaluation loss is lowest at {history.unit} {step:,} ({lowest:.3g}) and "
        f"rises to {last:.3g}{meanwhile}.",
        evidence={**_place(history, step), "best_step": step, "best": lowest, "latest": last},
        fix=f"Use the checkpoint of {history.unit} {step:,} (`load_best_model_at_end=True` in the "
        "Trainer, `EarlyStopping(restore_best_weights=True)` in Keras). To get further, add data.",
    )


def _place(history: History, step: float) -> dict[str, Any]:
    return {"step": step} | ({} if history.unit == "step" else {"counted_by": history.unit})


def _flat(history: History, remarks: list[str]) -> Finding | None:
    loss, held_out = history.loss.finite(), history.eval_loss.finite()
    loss = loss or held_out
    ignorant = clues.knows_nothing(history)
    least = LEAST_FALL_IF_IGNORANT if ignorant else LEAST_FALL
    if any(len(s) > 1 and curve.has_fallen(s.values.tolist(), least) for s in (loss, held_out)):
        return None
    if not loss or loss.values.mean() < curve.LEARNT:
        return None
    if not clues.is_standing_still(history) and (doubt := _too_soon_for_flat(history, loss)):
        remarks.append(f"No clear fall shows in the loss, but {doubt}.")
        return None
    first, latest = (float(shapes.ending(ends).mean()) for ends in (loss.values[::-1], loss.values))
    message = (
        f"From {{at}} to {loss.place(-1):,} the loss hardly moves: from about {first:.4g} to "
        f"{latest:.4g}{f', and {ignorant}' if ignorant else ''}."
    )
    likely = causes.of_flat(history)
    step = loss.place(0)
    return _finding(
        history, "loss-flat", "warning", message, step, likely, first=first, last=latest
    )


def _too_soon_for_flat(history: History, loss: Series) -> str | None:
    values = loss.values.tolist()
    if len(loss) < (shapes.LASTING if _is_averaged(history) else curve.WINDOW):
        return "the log is too short to call it flat"
    if clues.is_warming_up(history):
        return "the learning rate is still warming up"
    if loss.at[0] > max(0.2 * loss.at[-1], 3 * np.median(np.diff(loss.at))):
        return "the log begins late in the run, where a level curve is usual"
    # A healthy run may do all its falling in its first few dozen points.
    quarter = max(len(loss) // 4, 1)
    start = min(max(len(loss) // 10, 5), 40, quarter)
    doubt = 2 * curve.noise(values) * (1 / start + 1 / quarter) ** 0.5
    if doubt > (NOISIEST if len(loss) >= shapes.FEWEST_FOR_NOISE else 0.05) * np.mean(values):
        return "its noise is large enough to hide one"
    return None


def _rate_ran_out(history: History) -> Finding | None:
    """The rate came down to zero long before the run's end, and the loss stopped with it."""
    rates = history.lr
    count = shapes.trailing(rates.values == 0)
    if count == len(rates) or count < max(shapes.LASTING, len(rates) / 5):
        return None
    step = rates.place(-count)
    since = history.loss.finite().since(step).values.tolist()
    if len(since) < 2 or curve.has_fallen(since, LEAST_FALL):
        return None
    return Finding(
        code="schedule-wrong",
        severity="warning",
        message=f"The learning rate is logged as zero from {history.unit} {step:,} to "
        f"{rates.place(-1):,}, and the loss stops falling there.",
        evidence=_place(history, step),
        fix="Give the schedule the run's number of optimiser steps, and step it once for each.",
    )
