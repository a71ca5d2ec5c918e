"""Is the run's loss the mean cross-entropy of the step's targets, and so is its gradient?"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from truetune.doctor.checks.labels import targets_in
from truetune.doctor.checks.optimizer import LASTING, setting
from truetune.doctor.evidence import IGNORED, Scores, Setup, Step, fingerprint
from truetune.findings import Finding

SAME, ALIKE, RELATED = 0.02, 0.1, 0.3
"""Relative gaps: rounding; what no optimiser would notice; a loss much like the plain one."""
EXACT = {"fp32": 1e-4, "fp16": 1e-3, "bf16": 4e-3}
DIVIDE = "Sum the cross-entropy over all of a step's targets, and divide once, by their count."
RAW = "Give the loss raw logits."
DETOURS = {
    "relu": "The logits pass through a ReLU before the loss, so no negative one gets a gradient.",
    "negated": "The loss is given the logits negated, so it lowers the targets' own.",
    "reshaped": "The logits are reshaped before the loss, which mixes the rows' scores.",
}


class Loss:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.custom = setup.loss == "custom"
        """The run means something other than the mean cross-entropy."""
        self.related = not self.custom
        """It still rises and falls with it."""
        self.proved = False
        self._weighed = self._misweighed = 0
        """Steps whose targets' weights were judged, and those found wrong."""
        self._first_fault: Finding | None = None
        self._examined = self._climbing = 0
        """Steps whose loss was compared, and those that made their targets less likely."""
        self._narrow = 0
        self._detours: Counter[str] = Counter()
        self._slips: Counter[str] = Counter()
        """Examined steps whose loss each slip explains, and which the plain loss does not."""
        self._refuted: set[str] = set()

    def true(self, step: Step) -> float:
        """The mean over this process's targets, as far as it is known."""
        counts = [targets_in(batch) for batch in step.batches]
        if self.custom or not sum(counts) or not math.isfinite(step.loss):
            return step.loss
        if scores := _scores(step):
            return sum(float(each.losses.sum()) for each in scores) / sum(counts)
        means = [batch.loss for batch in step.batches if batch.loss is not None]
        return float(np.average(means, weights=counts)) if len(means) == len(counts) else step.loss

    def check(self, step: Step) -> Iterator[Finding]:
        yield from self._check_reach(step)
        scores = _scores(step)
        if self.custom or not scores or not 1e-3 < (true := self.true(step)) < math.inf:
            return
        masks = [np.asarray(batch.labels != IGNORED) for batch in step.batches]
        maximized = bool(self._setup.optimizer.get("maximize"))
        negated = _within(-step.loss, true, SAME)
        self._examined += 1
        self._climbing += _within(step.loss, true, SAME) if maximized else negated
        if slip := self._slip(step, scores, masks, true):
            self._slips[slip] += 1
            # A loss with an extra term may have a slip's value once, by chance.
            if self._slips[slip] > 1 or self._setup.loss == "plain":
                yield _mismatch(step, true, "slip", f"The loss {slip}.", RAW)
        elif self._climbing == self._examined:  # a policy's loss has either sign, from step to step
            if self._examined >= LASTING:
                yield _climbs(step, true, maximized)
        elif maximized or negated or _repeats_a_batch(step):
            self._is_custom(math.inf if maximized else step.loss, true)
        elif (weights := _weights(scores, masks)) is not None:
            yield from self._check_weights(step, scores, masks, weights, true)
        elif _within(step.loss, true, SAME):
            self.proved = True
        elif self._setup.loss == "plain":
            yield _mismatch(step, true, "other", "The loss is not the mean over its targets.")
        else:
            self._is_custom(step.loss, true)

    def finish(self) -> Iterator[Finding]:
        if self._weighed == 1 and self._first_fault:
            yield self._first_fault

    def _check_reach(self, step: Step) -> Iterator[Finding]:
        """Which logits the loss sets against each other, and which rows it reads."""
        for batch in step.batches:
            if batch.pull and batch.pull.across in ("rows", "positions") and not batch.detour:
                message = (
                    f"The loss takes its softmax across the {batch.pull.across}, not across each "
                    "one's logits."
                )
                yield _mismatch(step, math.nan, "axis", message, "Normalise over the last axis.")
            self._detours[batch.detour] += 1
            if batch.detour and self._detours[batch.detour] > 1:
                yield _mismatch(step, math.nan, batch.detour, DETOURS[batch.detour], RAW)
            if batch.scores and batch.labels is not None and batch.labels.ndim == 2:
                read = (batch.labels != IGNORED).any(1)
                meant = batch.meant is not None and (batch.meant != IGNORED).any(-1).sum() > 1
                self._narrow = self._narrow + 1 if meant and read.sum() == read[0] == 1 else 0
        if self._narrow > LASTING + 1:
            message = "The loss reads only the first row of each batch."
            yield _mismatch(step, math.nan, "other", message)

    def _is_custom(self, loss: float, true: float) -> None:
        self.custom, self.related = True, _within(loss, true, RELATED)

    def _slip(
        self, step: Step, scores: Sequence[Scores], masks: Sequence[np.ndarray], true: float
    ) -> str:
        for words in scores[0].mistakes:
            sums = np.array([each.mistakes[words].sum() for each in scores], float)
            counts = np.array([max(mask.sum(), 1) for mask in masks])
            guesses = (sums.sum() / counts.sum(), (sums / counts).mean())
            guess = min(guesses, key=lambda each: abs(step.loss - each))
            if not _within(step.loss, guess, EXACT[self._setup.precision]):
                self._refuted.add(words)
            # The last term is rounding, for outputs on which a slip changes nothing.
            nearer = 10 * abs(step.loss - guess) + 1e-5 * true < abs(step.loss - true)
            if nearer and words not in self._refuted:
                return words
        return ""

    def _check_weights(
        self,
        step: Step,
        scores: Sequence[Scores],
        masks: Sequence[np.ndarray],
        weights: Sequence[np.ndarray],
        true: float,
    ) -> Iterator[Finding]:
        losses = [each.losses[mask] for each, mask in zip(scores, masks, strict=True)]
        explained = sum(float(w @ each) for w, each in zip(weights, losses, strict=True))
        filled = [w for w in weights if len(w)]
        even = all(w.min() > 0 and _within(w.max(), w.min(), ALIKE) for w in filled)
        if not even or not _within(explained, step.loss, SAME):
            if self._setup.loss == "plain":
                yield _mismatch(step, true, "other", "The loss is not the mean over its targets.")
            else:
                self._is_custom(step.loss, true)
            return
        each = [float(w.mean()) for w in filled]
        total = sum(float(w.sum()) for w in filled)
        sums = [float(w.sum()) for w in filled]
        alike = any(_within(max(own), min(own), ALIKE) for own in (each, sums))
        if not alike and self._setup.loss != "plain":
            self._is_custom(step.loss, true)  # batches are weighted on purpose, as in replay
            return
        verdict = None
        if not self._is_rightly_scaled(step, total):
            verdict = _scaled(step, true, total)
        elif not _within(max(each), min(each), ALIKE):
            message = (
                f"The loss is a mean of {len(filled)} batches' means, so a target in one batch "
                f"counts {max(each) / min(each):.2g} times as much as a target in another."
            )
            verdict = _mismatch(step, true, "mean of means", message)
        self._weighed += 1
        self._misweighed += verdict is not None
        self._first_fault = self._first_fault or verdict
        self.proved = self._first_fault is None
        # The last step of an epoch may be short of rows or batches, and is no pattern.
        if self._first_fault and self._misweighed > max(1, self._weighed / 2):
            yield self._first_fault

    def _is_rightly_scaled(self, step: Step, total: float) -> bool:
        right = [1.0]
        if self._setup.processes > 1:
            if not step.peers:
                return True
            own = sum(map(targets_in, step.batches))
            share = own / (own + sum(peer.targets for peer in step.peers))
            right += [share, share * self._setup.processes]
        rescaled = step.tensors.rescaled if step.tensors else 1.0
        return any(_within(total * by, each, ALIKE) for by in (1, rescaled) for each in right)


def _repeats_a_batch(step: Step) -> bool:
    """As adversarial and consistency losses do."""
    seen = [fingerprint([batch.ids]) for batch in step.batches if batch.ids is not None]
    return len(set(seen)) < len(seen)


def _climbs(step: Step, true: float, maximized: bool) -> Finding:
    effect = "so training makes the targets less likely."
    if maximized:
        message = f"The optimiser is set to maximise the cross-entropy, {effect}"
        return setting("maximize", True, message, "Have the optimiser minimise the loss.")
    message = f"The loss has the wrong sign, {effect}"
    return _mismatch(step, true, "other", message, "Minimise the cross-entropy itself.")


def _scores(step: Step) -> list[Scores]:
    """Of every batch, or of none."""
    scores = [batch.scores for batch in step.batches if batch.scores]
    return scores if len(scores) == len(step.batches) else []


def _weights(scores: Sequence[Scores], masks: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Of each batch's targets. One that cannot be told is taken to be like the rest."""
    found = []
    for each, mask in zip(scores, masks, strict=True):
        if each.weights is None:
            return None
        weights = each.weights[mask].astype(float)
        if (unknown := np.isnan(weights)).any():
            if unknown.all():
                return None
            weights[unknown] = np.median(weights[~unknown])
        found.append(weights)
    return found


def _within(value: float, reference: float, share: float) -> bool:
    return abs(value - reference) <= share * abs(reference)


def _scaled(step: Step, true: float, total: float) -> Finding:
    batches, targets = len(step.batches), sum(map(targets_in, step.batches))
    kind, why = "scale", ""
    if batches > 1 and _within(total, batches, ALIKE):
        kind, why = "not divided", f" The means of {batches} batches are added, and never divided."
    elif batches > 1 and _within(total, 1 / batches, ALIKE):
        kind, why = "divided twice", f" It is divided by the {batches} batches once too often."
    elif _within(total, targets, ALIKE):
        why = " It is a sum, so steps with more targets weigh more."
    message = f"The loss and its gradient are {total:.3g} times the mean over the targets.{why}"
    return _mismatch(step, true, kind, message)


def _mismatch(step: Step, true: float, kind: str, message: str, fix: str = DIVIDE) -> Finding:
    return Finding(
        code="loss-mismatch",
        severity="error" if kind in ("slip", "axis", "other", *DETOURS) else "warning",
        message=message,
        evidence={"kind": kind, "step": step.number, "loss": step.loss, "true_loss": true},
        fix=fix,
    )
