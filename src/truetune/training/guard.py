"""The proofs that go on while a run trains: its numbers are finite, and its curve is sound."""

import math
from typing import Any

import numpy as np

from truetune.data.rows import Row
from truetune.doctor import curve, weights
from truetune.engine.layout import Layout, Movement, Outcome
from truetune.findings import Finding
from truetune.training.journal import Journal
from truetune.training.readiness import Job, not_finite
from truetune.training.schedule import default_lr

BAD_STEPS_IN_A_ROW = 3
SCALER_STEPS_IN_A_ROW = 16
"""In fp16 the loss scale finds its level by overflowing."""
MOST_SKIPPED_SHARE = 0.1
EARLY_LOOK_FOR_FLATNESS = 200
TRIAL_STEPS = 5
SAMPLE_ROWS, SAMPLE_TOKENS = 16, 4096
"""The first steps, up to either count, stand for the data: one easy row would mislead."""


class Guard:
    def __init__(self, job: Job, layout: Layout, journal: Journal) -> None:
        self._job, self._layout, self._journal = job, layout, journal
        self._losses: list[float] = []
        self._base_loss: float | None = None
        """Of the base model, on the sample."""
        self._streak = self._bad = self._next_look = 0
        self._last_skipped: tuple[int, str] | None = None

    def state(self) -> dict[str, Any]:
        """All that it has learnt of the run, which must stay fit for JSON."""
        return {k: v for k, v in vars(self).items() if k not in ("_job", "_layout", "_journal")}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def begin(self) -> None:
        """Before step 1. Where that step is the whole sample, its own loss will do."""
        if len(steps := self._sample()) > 1:
            self._base_loss = self._loss_on(steps)

    def wants_movement(self, step: int) -> bool:
        """Early, at the rate's peak, then now and again."""
        peak_step = self._job.schedule.warmup + 1
        return step == peak_step or (step < peak_step and step == 2) or step % 500 == 0

    def moved(self, step: int, movement: Movement) -> None:
        findings = weights.check_movement(
            movement.before, movement.after, movement.asked, step, movement.spacing
        )
        # Updates may round away while the rate warms up or decays, but not at its peak.
        at_peak = step == self._job.schedule.warmup + 1
        self._journal.require(f for f in findings if at_peak or f.code != "updates-lost")
        if (
            claim := "the weights move by what the optimiser asks"
        ) not in self._journal.report.proofs:
            self._journal.proved(claim)

    def saw(self, step: int, outcome: Outcome, rows: list[Row]) -> None:
        if outcome.skipped:
            self._skipped(step, outcome, rows)
            return
        self._streak = 0
        if self._base_loss is None or not math.isfinite(self._base_loss):
            self._base_loss = outcome.loss
        self._losses.append(outcome.loss)
        self._once(curve.check_zero(self._losses, step), curve.check_jump(self._losses, step))
        if step >= self._next_look and curve.has_risen(self._losses, self._base_loss):
            self._next_look = step + step // 2
            self._stop_if_worse(step)
        if len(self._losses) == EARLY_LOOK_FOR_FLATNESS and curve.is_flat(self._losses):
            self._once(curve.flat(self._losses, step))

    def finish(self, step: int, evaluations: list[float]) -> Finding | None:
        """Stops a run that did harm. Gives the symptom of one that did no good."""
        if self._last_skipped and (not self._losses or self._bad > MOST_SKIPPED_SHARE * step):
            self._stop_not_finite(*self._last_skipped)
        learnt = len(evaluations) > 1 and evaluations[-1] < 0.99 * evaluations[0]
        if not learnt:
            unmoved = not self._stop_if_worse(step) and len(self._losses) >= TRIAL_STEPS
            if unmoved or curve.is_flat(self._losses):
                return curve.flat(self._losses, step)
        # A wrecked model can still beat a base that knew nothing.
        return curve.overshoots() if self._job.schedule.peak >= curve.RECKLESS_RATE else None

    def _once(self, *findings: Finding | None) -> None:
        known = {finding.code for finding in self._journal.report.findings}
        self._journal.require(f for f in findings if f and f.code not in known)

    def _sample(self) -> list[list[Row]]:
        steps, rows, tokens = [], 0, 0
        for step in self._job.steps():
            steps.append(step)
            rows, tokens = rows + len(step), tokens + sum(len(row.ids) for row in step)
            if rows >= SAMPLE_ROWS or tokens >= SAMPLE_TOKENS:
                break
        return steps

    def _loss_on(self, steps: list[list[Row]]) -> float:
        losses = self._layout.evaluate([row for step in steps for row in step])
        # A row that is not finite even in the base model is reported when its step comes.
        return float(losses[np.isfinite(losses)].mean()) if np.isfinite(losses).any() else math.nan

    def _stop_if_worse(self, step: int) -> bool:
        """On the same rows as at the start, so no batch's luck counts. True if it is better."""
        assert self._base_loss is not None
        now = self._loss_on(self._sample())
        if curve.is_clearly_worse(now, self._base_loss):
            raise Symptom(curve.diverged(self._base_loss, now, step))
        return now < self._base_loss or now == 0

    def _skipped(self, step: int, outcome: Outcome, rows: list[Row]) -> None:
        scaling = self._layout.precision == "fp16" and math.isfinite(outcome.loss)
        self._streak += 1
        self._bad += not scaling
        self._last_skipped = step, _what(outcome)
        often = self._bad >= BAD_STEPS_IN_A_ROW and self._bad > MOST_SKIPPED_SHARE * step
        if often or self._streak >= (SCALER_STEPS_IN_A_ROW if scaling else BAD_STEPS_IN_A_ROW):
            self._stop_not_finite(step, _what(outcome))
        if not scaling:
            at_fault = np.flatnonzero(~np.isfinite(outcome.row_losses)).tolist() or range(len(rows))
            numbers = list(dict.fromkeys(rows[index].number for index in at_fault))
            self._once(curve.skipped(step, _what(outcome), numbers))

    def _stop_not_finite(self, step: int, what: str) -> None:
        raise Symptom(not_finite(self._job, self._layout, step, what, self._rows_of(step)))

    def _rows_of(self, step: int) -> list[Row]:
        return next(self._job.steps(step - 1))


class Symptom(Exception):
    """Something that ends the run, and whose cause an experiment may yet name."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def _what(outcome: Outcome) -> str:
    return "gradient" if math.isfinite(outcome.loss) else "loss"


def cause_of(symptom: Finding, job: Job) -> Finding:
    """Loads the base model afresh and tries a few steps on one batch, at this rate and below."""
    lr = job.schedule.peak
    usual = default_lr(job.options.method, job.schedule.steps, job.width)
    rates = [float(f"{r:.3g}") for r in (min(lr / 10, 10 * usual), min(lr / 100, usual))]
    layout, rows, trials = job.load(), job.proof_rows(), {}
    try:
        for rate in (lr, *rates):
            with layout.trial():
                trials[rate] = [layout.step(rows, rate)().loss for _ in range(TRIAL_STEPS + 1)]
    finally:
        layout.close()
    unconfirmed = curve.reckless(lr, symptom) if lr >= curve.RECKLESS_RATE else symptom
    return curve.blame_rate(symptom, lr, trials) or unconfirmed
