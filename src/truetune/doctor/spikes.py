"""A single step whose loss stands far above its neighbours', and the rows that put it there."""

from collections.abc import Callable, Sequence

import numpy as np

from truetune.findings import Finding
from truetune.progress import StepMetrics

CODE = "loss-spike-rows"
WINDOW, FEWEST_STEPS = 100, 20
LEAST_RISE = 0.5
"""In nats, above the highest recent loss."""
TIMES_THE_NOISE = 3
MOST_SPIKES, MOST_ROWS = 10, 5


def usual_loss(metrics: Sequence[StepMetrics], findings: Sequence[Finding]) -> float | None:
    """The level that the last step leapt from. None if it is no spike, or enough are known."""
    known = {finding.evidence["step"] for finding in findings if finding.code == CODE}
    # Of the run's later half, or the steep start would hide any spike.
    *earlier, now = metrics[-min(WINDOW, max(FEWEST_STEPS, len(metrics) // 2)) - 1 :]
    recent = [m for m in earlier if not m.skipped and m.step not in known]
    if now.skipped or len(recent) < FEWEST_STEPS or len(known) >= MOST_SPIKES:
        return None
    highest = max(m.loss for m in recent)
    if now.loss < highest + LEAST_RISE or now.step - 1 in known:
        return None
    usual, targets = np.median([(m.loss, m.targets) for m in recent], axis=0)
    # A step with few targets, such as the last of an epoch, is noisier.
    noise = (highest - usual) * max(1, targets / now.targets) ** 0.5
    return float(usual) if now.loss - usual > TIMES_THE_NOISE * noise else None


def rows_behind(
    now: StepMetrics,
    usual: float,
    losses: np.ndarray,
    targets: Sequence[int],
    describe: Callable[[int], tuple[int, str, str]],
) -> Finding:
    """`losses` and `targets` are each row's sums. `describe` gives its number, place and text."""
    excess = losses - usual * np.array(targets)
    order = np.argsort(-excess)[:MOST_ROWS].tolist()
    blamed = [index for index in order if excess[index] >= excess.max() / 4]
    numbers, places, texts = zip(*map(describe, blamed), strict=True)
    return Finding(
        code=CODE,
        severity="note",
        message=f"At step {now.step:,} the loss leapt from about {usual:.3g} to {now.loss:.3g}. "
        f"Most is owed to {places[0]}.",
        evidence={
            "step": now.step,
            "rows": list(numbers),
            "row_losses": [float(losses[index] / targets[index]) for index in blamed],
            "text": texts[0],
        },
        fix=f"See it with `truetune show MODEL DATA --start {numbers[0]}`, and mend or remove it "
        "if it is wrong.",
    )
