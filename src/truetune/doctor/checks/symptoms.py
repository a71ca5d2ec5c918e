"""Symptoms in a run's curve, and the experiments that find their cause."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from truetune.doctor import curve
from truetune.doctor.checks.labels import targets_in
from truetune.doctor.checks.optimizer import setting
from truetune.doctor.curve import LEARNT, SCALER_STEPS
from truetune.doctor.evidence import IGNORED, Batch, Change, Step, Subject, Unable
from truetune.findings import Finding

TRIAL_STEPS, TRIAL_ROWS, TRIAL_TOKENS = 5, 8, 2048
LONG_RUN = 100
STALLED = 0.95
"""A loss that keeps this share of its first value is reason to try a lower rate."""
LOWER_THE_RATE = "Lower the learning rate, or warm up for longer."


class Symptoms:
    def __init__(self, subject: Subject, not_checked: Callable[[str, str], None]) -> None:
        self._not_checked = not_checked
        self._subject, self._setup = subject, subject.setup
        self.losses: list[float] = []
        """The finite ones."""
        self._first: Batch | None = None
        self._step = self._steps = self._skipped = self._streak = self._next_look = self._idle = 0
        self._peak = self._start = 0.0
        self._broken = self._jumped = self._zeroed = False

    def stepped(self, step: Step, loss: float, comparable: bool) -> Iterator[Finding]:
        """`comparable`: the run's loss behaves like the cross-entropy that experiments use."""
        self._step, self._steps = step.number, self._steps + 1
        self._peak = max(self._peak, step.lr)
        self._skipped += step.skipped
        self._streak = self._streak + 1 if step.skipped else 0
        self._first = self._first or next(filter(targets_in, step.batches), None)
        if self._steps == 1:
            yield from self.check_half_precision()
        gradient_broke = not step.skipped and not math.isfinite(step.grad_norm or 0)
        if not math.isfinite(loss) or gradient_broke:
            yield from self._not_finite(step, "gradient" if math.isfinite(loss) else "loss")
            return
        self.losses.append(loss)
        self._idle += step.grad_norm == 0
        if self._setup.generates and self._idle == self._steps == curve.WINDOW:
            yield _no_reward(self._steps)
        if self._streak == 2 * SCALER_STEPS:
            yield self._too_many_skipped()
        if comparable:
            yield from self._check_shape(step)
        elif self._idle == self._steps == curve.WINDOW and not self._setup.generates:
            yield from self._check_zero(step)

    def finish(self, comparable: bool) -> Iterator[Finding]:
        settling = min(SCALER_STEPS, 0.75 * self._steps)
        if self._steps >= curve.WINDOW and self._skipped > max(settling, 0.2 * self._steps):
            yield self._too_many_skipped()
        elif comparable and len(self.losses) > 1 and not self._broken:
            yield from self._check_rise(lasting=True)
            yield from self.check_flat()

    def check_evaluation(self, loss: float) -> Iterator[Finding]:
        if not (math.isfinite(loss) or self._broken):
            yield Finding(
                code="loss-not-finite",
                severity="warning",
                message=f"The evaluation loss is not finite at step {self._step}, though the "
                "training loss is.",
                evidence={"kind": "evaluation", "step": self._step},
                fix="Look for evaluation rows with no target, as when a length limit cuts the "
                "answer off, and evaluate in the precision of training.",
            )

    def check_half_precision(self) -> Iterator[Finding]:
        dtypes = self._setup.dtypes or {}
        if not (halves := [name for name, dtype in dtypes.items() if dtype == "fp16"]):
            return
        finding = Finding(
            code="half-precision-weights",
            severity="error",
            message=f"{len(halves):,} of the {len(dtypes):,} trained tensors are fp16. There "
            "Adam's epsilon and small gradients round to zero, and a loss scaler cannot unscale.",
            evidence={"tensors": halves[:5]},
            fix="Keep the trained weights in float32, and use 16 bits for the arithmetic only.",
        )
        with self._trying("An update in fp16"):
            change = Change(steps=TRIAL_STEPS, lr=self._peak or 1e-5, from_start=True)
            as_run = self._losses(change)
            ruined = _is_finite(as_run[:1]) and not _is_finite(as_run)
            if ruined and _is_finite(self._losses(replace(change, float32=True))):
                message = " A few updates made the loss NaN, and in float32 they did not."
                finding = replace(finding, message=finding.message + message, confirmed=True)
        yield finding

    def check_flat(self) -> Iterator[Finding]:
        """One batch, before and now, shows progress that the curve's noise hides."""
        if len(self.losses) < curve.WINDOW:
            return
        flat = curve.is_flat(self.losses)
        level = flat or min(self.losses[-3:]) > STALLED * self.losses[0]
        stalled = level and self._setup.task == "next-token"
        if not (flat or stalled) or np.mean(self.losses) < LEARNT:
            return
        long = len(self.losses) >= LONG_RUN
        symptom = replace(
            curve.flat(self.losses, self._step),
            fix="Raise the learning rate tenfold, and see that the labels belong to their rows.",
        )
        try:
            start, now = self._start_and_now()
        except Unable:
            if flat and (long or np.ptp(self.losses) < 1e-3 * self.losses[0]):
                yield (self._start and self._blame_rate(symptom)) or symptom
            elif stalled and self._start:  # only the starting weights can be run
                yield from filter(None, [self._blame_rate(symptom)])
            return
        still = now > 0.99 * start
        if flat and (abs(start - now) < 1e-3 * start or (long and still)):
            yield self._blame_rate(symptom) or symptom
        elif stalled and now > STALLED * start and (cause := self._blame_rate(symptom)):
            yield cause
        elif flat and (still or long):
            moved = f" On the first rows it went from {start:.4g} to {now:.4g}."
            yield replace(symptom, severity="note", message=symptom.message + moved)

    def _check_zero(self, step: Step) -> Iterator[Finding]:
        if not self._zeroed and (zero := curve.check_zero(self.losses, step.number)):
            self._zeroed = True
            fix = (
                "Look at the targets: the model predicts them all. Stop sooner, or add data."
                if any(self.losses)
                else "Look in the loss for a mask, a weight or a margin that leaves nothing."
            )
            yield _one_output(zero) if self._setup.classes == 1 else replace(zero, fix=fix)

    def _check_shape(self, step: Step) -> Iterator[Finding]:
        yield from self._check_zero(step)
        if step.number >= self._next_look:
            yield from self._check_rise(lasting=curve.has_risen(self.losses))
        if self._jumped or self._steps % curve.WINDOW:
            return
        if jump := curve.check_jump(self.losses, step.number):
            self._jumped = True
            symptom = replace(jump, fix=LOWER_THE_RATE)
            yield self._blame_rate(symptom) or symptom

    def _check_rise(self, lasting: bool) -> Iterator[Finding]:
        """The first batch is scored again, so that no batch's luck can raise the alarm."""
        first, *later = self.losses[:1] + self.losses[-4:][1:]
        worse = [curve.is_clearly_worse(loss, first) for loss in later]
        # A classifier's few targets make a noisy loss, in which one step says little.
        one_will_do = self._setup.task == "next-token" and self._steps <= curve.WINDOW
        leapt = later and worse[-1] and (one_will_do or later[-1] > curve.far_above(first))
        if not (leapt or (all(worse) and (lasting or len(later) == 3))):
            return
        self._next_look = self._step + self._steps // 2
        try:
            start, now = self._start_and_now()
        except Unable:
            start, now = first, later[-1] if len(later) == 3 and all(worse) else first
        if curve.is_clearly_worse(now, start):
            symptom = replace(
                curve.diverged(start, now, self._step),
                fix=LOWER_THE_RATE,
            )
            if cause := self._blame_rate(symptom):
                yield cause
            elif lasting and curve.has_risen(self.losses):
                yield symptom

    def _not_finite(self, step: Step, what: str) -> Iterator[Finding]:
        first, self._broken = not self._broken, True
        symptom = Finding(
            code="loss-not-finite",
            severity="error",
            message=f"The {what} is not finite at step {step.number}.",
            evidence={"step": step.number},
            fix="Look at that step's rows, and for a logarithm, root or division in the loss.",
        )
        if first and (cause := self._cause_of_nan(step, symptom)):
            yield cause
        if self._setup.log_hides_nan:
            hidden = " The run's own log hides that: it shows 0.0, or an earlier mean."
            evidence = {**symptom.evidence, "kind": "hidden"}
            symptom = replace(symptom, message=symptom.message + hidden, evidence=evidence)
        yield symptom

    def _cause_of_nan(self, step: Step, symptom: Finding) -> Finding | None:
        if any(batch.labels is not None and not targets_in(batch) for batch in step.batches):
            return Finding(
                code="no-targets",
                severity="error",
                message=f"A batch of step {step.number} has no target, so its mean loss is 0 / 0.",
                evidence={"step": step.number},
                fix="Leave out the rows that have no target.",
            )
        if self._setup.optimizer.get("eps") == 0 and self._steps > 1:
            message = f"{symptom.message} With an epsilon of 0, a zero gradient's update is 0 / 0."
            return setting("eps", 0, message, "Use an epsilon of 1e-8.")
        return self._blame_module(step, symptom) or self._blame_rate(symptom)

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Unable as reason:
            self._not_checked(what, str(reason))

    def _blame_module(self, step: Step, symptom: Finding) -> Finding | None:
        """With today's weights, unless the step has ruined them."""
        for batch in step.batches:
            for from_start in (False, True):
                with suppress(Unable):
                    change = Change(trace=True, training=True, from_start=from_start)
                    if not (module := self._subject.rerun(batch, change).bad_module):
                        break
                    cured = not self._subject.rerun(batch, replace(change, float32=True)).bad_module
                    if from_start or (cured and self._steps == 1):
                        return _overflow(symptom, module, batch, cured)
                    if cured:
                        return self._blame_rate(symptom) or _overflow(symptom, module, batch, cured)
        return None

    def _blame_rate(self, symptom: Finding) -> Finding | None:
        """In float32, so that the precision cannot be what fails."""
        if not self._peak > 0:
            return None
        change, trials = Change(steps=TRIAL_STEPS, float32=True, from_start=True), {}
        with self._trying("The learning rate"):
            for rate in (self._peak / 10**power for power in range(8)):
                trials[rate] = self._losses(replace(change, lr=rate))
                falls = (np.diff(trials[rate]) < 0).all()
                if falls and rate == self._peak:
                    return None
                if falls and len(trials) > 2:
                    break
            if cause := curve.blame_rate(symptom, self._peak, trials):
                better = cause.evidence["better_lr"]
                return replace(cause, fix=f"Lower the learning rate to {better:g} or less.")
        return None

    def _start_and_now(self) -> tuple[float, float]:
        self._start = self._start or self._losses(Change(from_start=True))[0]
        return self._start, self._losses(Change())[0]

    def _losses(self, change: Change) -> list[float]:
        """On as much of the first batch as makes a quick trial."""
        batch = self._first
        if batch is None or batch.labels is None:
            raise Unable("no batch with labels was seen")
        if batch.ids is not None:
            first = int((batch.labels != IGNORED).reshape(len(batch.ids), -1).any(1).argmax())
            rows = min(max(TRIAL_TOKENS // batch.ids.shape[1], 1), TRIAL_ROWS)
            change = replace(change, crop=(slice(first, first + rows), slice(None)))
        if not (losses := self._subject.rerun(batch, change).losses):
            raise Unable("the labels do not fit the model's outputs")
        return list(losses)

    def _too_many_skipped(self) -> Finding:
        return Finding(
            code="steps-skipped",
            severity="error",
            message=f"The loss scaler discarded {self._skipped:,} of {self._steps:,} steps.",
            evidence={"step": self._step, "skipped": self._skipped},
            fix="Use bf16, which needs no loss scale, or start from a lower scale.",
        )


def _is_finite(losses: list[float]) -> bool:
    return bool(np.isfinite(losses).all())


def _no_reward(steps: int) -> Finding:
    return Finding(
        code="no-gradient",
        severity="warning",
        message=f"The gradient was zero in all of the first {steps} steps, as when every answer "
        "to a prompt earns the same reward.",
        evidence={"kind": "reward"},
        fix="Try the reward on a few answers: it must tell better ones from worse.",
    )


def _one_output(symptom: Finding) -> Finding:
    return Finding(
        code="labels-shape",
        severity="error",
        message=f"{symptom.message} The head has one output, whose softmax is always 1.",
        evidence={"kind": "classify", **symptom.evidence},
        fix="Give the head one output for each class.",
    )


def _overflow(symptom: Finding, module: str, batch: Batch, cured: bool) -> Finding:
    message = f"{symptom.message} It begins in {module}"
    evidence = {**symptom.evidence, "module": module}
    if cured:
        kind, fix = "precision", "Use bf16 or float32 arithmetic: fp16 ends at 65,504."
        message += ", and in float32 the same batch is finite."
    elif batch.attended is not None and not batch.attended[:, 0].all():
        kind, fix = "masked", "Pad on the right, or mask with a large finite number."
        message += ", in a batch where a padded position has nothing to attend to."
    else:
        fix = "Check that module's weights and inputs for NaN."
        return replace(symptom, message=f"{message}, in float32 too.", evidence=evidence, fix=fix)
    return Finding(
        code="activation-overflow",
        severity="error",
        message=message,
        evidence={"kind": kind, **evidence},
        fix=fix,
        confirmed=cured,
    )
