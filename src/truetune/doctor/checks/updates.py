"""From gradient to weights: every tensor gets one, it is this step's, and the weights follow it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from truetune.doctor import weights
from truetune.doctor.evidence import Setup, Step, Tensors, fingerprint
from truetune.findings import Finding, Severity

SPACING = {"fp32": 2**-23, "fp16": 2**-10, "bf16": 2**-7}
PATIENCE = 4
"""Updates after which a tensor is silent: LoRA's A gets no gradient until B has moved."""
SILENCES = {
    "zero": "The loss reaches them, through something that multiplies by zero.",
    "alpha": "The adapter's alpha is 0, which multiplies its output by zero.",
    "dropout": "A dropout of 1 drops all that passes through it.",
    "zero start": "Both halves of the adapter start at zero, so each keeps the other's at zero.",
    "merged": "The adapter is merged into the base weights, and is no longer run.",
    "disabled": "The adapter is switched off, or is not the active one.",
    "checkpointing": "Reentrant checkpointing cuts them off, as its inputs need no gradient.",
}


class Updates:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._norms: dict[str, float] = {}
        self._updates = self._moves = 0
        self._least_lost: tuple[float, int, float] | None = None
        """The least share of an update that was rounded away, with its step and rate."""
        self._last: Step | None = None
        self._starts: Counter[str] = Counter()
        self._examined = self._wasteful = 0
        """Updates, and those before which a batch got no backward pass."""
        self.proved = False

    def check(self, step: Step) -> Iterator[Finding]:
        tensors, last = step.tensors, self._last
        if tensors is None or step.skipped or not math.isfinite(step.loss):
            return
        self._last = step
        if not np.isfinite(
            np.concatenate([*tensors.after.values(), [*tensors.norms.values()]])
        ).all():
            return
        yield from self._check_passes(step, tensors)
        yield from _check_gradient(step.number, tensors, self._setup)
        yield from _check_replicas(step, tensors)
        if last and last.tensors and last.number == step.number - 1:
            yield from _check_kept(step.number, last.tensors, tensors)
        moved = any((old != tensors.after[name]).any() for name, old in tensors.before.items())
        if tensors.updates == 1:  # a new optimiser may rightly go over old ground
            self._starts.clear()
        elif moved:
            self._starts[start := fingerprint(list(tensors.before.values()))] += 1
            if self._starts[start] > 2:  # once may be a trial, such as a search for the rate
                yield _undone(step.number, "two earlier steps")
        if step.loss == 0:
            return
        for name, norm in tensors.norms.items():
            stirred = name in tensors.before and (tensors.before[name] != tensors.after[name]).any()
            self._norms[name] = self._norms.get(name, 0) + norm + (stirred and not tensors.applied)
        if step.lr != 0:
            self._updates += 1
            self._moves += moved
            if self._moves == PATIENCE or (self._updates == 1 and not any(self._norms.values())):
                yield from self._check_silence(tensors)
            yield from self._check_movement(step, tensors)

    def check_rounding(self) -> Iterator[Finding]:
        """For when the rate has peaked: small updates may round away while it warms up."""
        if self._least_lost is None or self._least_lost[0] <= weights.MOST_LOST:
            return
        share, step, lr = self._least_lost
        dtypes = list((self._setup.dtypes or {}).values()) or ["fp32"]
        dtype = max(set(dtypes), key=dtypes.count)
        rate = f"a rate of {lr:.3g}" if math.isfinite(lr) else "the run's rate"
        yield Finding(
            code="updates-lost",
            severity="error",
            message=f"At {rate}, {share:.0%} of each update or more is too small to "
            f"change {dtype} weights, and is rounded away.",
            evidence={"kind": "rate" if dtype == "fp32" else "dtype", "step": step, "lr": lr},
            fix="Raise the learning rate."
            if dtype == "fp32"
            else f"Keep the trained weights in float32, and use {dtype} for the arithmetic only.",
        )

    def _check_passes(self, step: Step, tensors: Tensors) -> Iterator[Finding]:
        """Each batch has a backward pass, and then there is one update."""
        self._examined += 1
        self._wasteful += step.unused > 0
        if step.backward_late and not any(each.any() for each in tensors.applied.values()):
            what = "is worked out only after the update, which gets none"
            yield _mismatch(step.number, "late", what, "Update after the backward pass.")
        elif tensors.repeats > 1:
            what = f"is applied {tensors.repeats} times"
            fix = "Give the optimiser each tensor once, and step it once for each gradient."
            yield _mismatch(step.number, "repeated", what, fix)
        elif step.idle_clipping and any(tensors.norms.values()):
            what = "is not clipped: the clipping finds no gradient, or comes after the update"
            fix = "Clip the model's gradients between the backward pass and the update."
            yield replace(_mismatch(step.number, "unclipped", what, fix), severity="warning")
        elif self._wasteful == self._examined > PATIENCE:
            what = f"leaves out {step.unused:,} of the batches that were scored for it"
            fix = "Give each batch's loss a backward pass."
            yield replace(_mismatch(step.number, "unused", what, fix), severity="warning")

    def _check_silence(self, tensors: Tensors) -> Iterator[Finding]:
        norms = {name: np.array(norm) for name, norm in self._norms.items()}
        fix = "See that the loss depends on these tensors, with nothing detached, or freeze them."
        for finding in weights.check_gradients(norms, fix):
            most = np.mean([not norm for norm in norms.values()]) >= 0.25
            reasons = Counter(tensors.silenced.get(n, "") for n in norms if not norms[n])
            graded = replace(finding, severity="error" if most else "warning", confirmed=False)
            yield _explained(graded, reasons.most_common(1)[0][0])

    def _check_movement(self, step: Step, tensors: Tensors) -> Iterator[Finding]:
        pushed = [name for name in tensors.before if np.any(tensors.applied.get(name, 1))]
        pushed = [name for name in pushed if tensors.norms.get(name, 1)]
        moved = {name: tensors.after[name] - tensors.before[name] for name in pushed}
        stuck = bool(pushed) and not any(change.any() for change in moved.values())
        if tensors.frozen_moved:
            yield _astray(step, tensors.frozen_moved, "frozen", "are frozen, and yet moved")
        if unheld := [name for name in tensors.unheld if name in moved and not moved[name].any()]:
            what = "get a gradient and never move, since the optimiser does not hold them"
            yield _astray(step, unheld, "unheld", what, "error" if stuck else "warning")
        dtypes = self._setup.dtypes or {}
        if asked := {name: tensors.asked[name] for name in pushed if name in tensors.asked}:
            astray = [
                name
                for name in asked
                if weights.strays(
                    tensors.before[name],
                    moved[name],
                    asked[name],
                    SPACING[dtypes.get(name, "fp32")],
                ).mean()
                > 0.5
            ]
            if astray and self._setup.coarse_optimizer and "fp32" not in map(dtypes.get, astray):
                asked, astray = {name: asked[name] for name in astray}, []
            if astray:
                yield _astray(step, astray, "astray", "did not move by what the optimiser asked")
            elif any(each.any() for each in asked.values()):
                self._note_lost(share := weights.share_lost(moved, asked), step)
                self.proved |= share <= weights.MOST_LOST
        elif pushed and not unheld and (dtypes or stuck):
            if stuck and all(dtypes.get(name, "fp32") == "fp32" for name in pushed):
                yield _astray(step, pushed, "stuck", "get a gradient and do not move")
            else:  # with no rule to go by, count the weights that a gradient left in place
                still = [moved[n][np.nonzero(tensors.applied.get(n, moved[n] + 1))] for n in pushed]
                share = float((np.concatenate(still) == 0).mean())
                self._note_lost(share if share > 0.9 else 0, step)

    def _note_lost(self, share: float, step: Step) -> None:
        lost = share, step.number, step.lr
        self._least_lost = min(self._least_lost or lost, lost)


def cut_off(reason: str) -> Finding:
    message = "The loss depends on no trained tensor."
    fix = "See that the loss depends on what should train, with nothing detached or frozen."
    return _explained(
        Finding(code="no-gradient", severity="error", message=message, fix=fix), reason
    )


def _explained(finding: Finding, reason: str) -> Finding:
    if reason not in SILENCES:
        return finding
    message = f"{finding.message} {SILENCES[reason]}"
    return replace(finding, message=message, evidence={"kind": reason, **finding.evidence})


def restarted(number: int, times: int) -> Finding:
    """Once may be a second stage, or a notebook's cell that was run again."""
    return Finding(
        code="optimizer-state-lost",
        severity="warning" if times > 1 else "note",
        message=f"At step {number:,} the rows come round again, and the optimiser begins afresh"
        f"{' once more' * (times > 1)}, without the averages that it had built up.",
        evidence={"kind": "epoch", "step": number},
        fix="Make the optimiser once, before the loop over the epochs.",
    )


def never_updated(passes: int) -> Finding:
    return Finding(
        code="weights-not-updated",
        severity="error",
        message=f"There were {passes:,} backward passes, and the optimiser never took a step.",
        evidence={"kind": "no step"},
        fix="Step the optimiser after the backward pass.",
    )


def _astray(
    step: Step, names: Sequence[str], kind: str, what: str, severity: Severity = "error"
) -> Finding:
    fixes = {
        "frozen": "Freeze tensors before the optimiser is made, and leave them out of it.",
        "unheld": "Make the optimiser after the last change to the model. Freeze what should stay.",
    }
    return Finding(
        code="weights-not-updated",
        severity=severity,
        message=f"At step {step.number}, {len(names):,} tensors {what}.",
        evidence={"kind": kind, "step": step.number, "tensors": list(names[:5])},
        fix=fixes.get(
            kind, "Carry the optimiser's result into the model, and let nothing undo it."
        ),
    )


def _check_kept(number: int, last: Tensors, now: Tensors) -> Iterator[Finding]:
    if last.updates == now.updates == 1:
        yield Finding(
            code="optimizer-state-lost",
            severity="error",
            message=f"At step {number} the optimiser begins afresh, as it did the step before, so "
            "it never builds up its averages.",
            evidence={"step": number},
            fix="Make the optimiser once, before the loop, and keep its state from step to step.",
        )
    moved = [n for n in last.before if n in now.before and (last.before[n] != last.after[n]).any()]
    if moved and all(np.array_equal(now.before[name], last.before[name]) for name in moved):
        yield _undone(number, "the step before it")


def _undone(number: int, earlier: str) -> Finding:
    return Finding(
        code="weights-not-updated",
        severity="error",
        message=f"Step {number} starts from the same weights as {earlier}.",
        evidence={"kind": "undone", "step": number},
        fix="Carry the optimiser's result into the next step.",
    )


def _check_gradient(number: int, tensors: Tensors, setup: Setup) -> Iterator[Finding]:
    stale = [name for name, held in tensors.carried.items() if held.any()]
    # Clipping, by norm or by value, keeps every sign, and a mask turns none round.
    signs = [
        (np.sign(tensors.applied[name]) == -np.sign(own))[np.abs(own) > 0.1 * np.abs(own).max()]
        for name, own in tensors.computed.items()
        if own.any() and name in tensors.applied and name not in tensors.unheld
    ]
    emptied = bool(signs) and not any(each.any() for each in tensors.applied.values())
    if set(stale) - set(tensors.unheld):
        kind, fix = "stale", "Clear the gradients after every update."
        what = "still holds that of earlier steps, which was never cleared"
    elif emptied and tensors.rescaled > 0:
        kind, fix = "clipped away", "Clip to a norm of about 1, or not at all."
        what = "is clipped to zero"
    elif emptied or (signs and np.mean([turned.mean() > 0.02 for turned in signs]) > 0.5):
        kind, fix = "lost", "Clear the gradients only after an update, and change them no further."
        what = "is not the sum of the gradients of the step's batches"
    elif setup.loss_scaling and tensors.rescaled > 100:
        kind, fix = "scaled", "Take the loss scale out of the gradients before they are used."
        what = f"is clipped or applied while still scaled up {tensors.rescaled:,.0f} times"
    else:
        return
    yield _mismatch(number, kind, what, fix)


def _mismatch(number: int, kind: str, what: str, fix: str) -> Finding:
    return Finding(
        code="gradient-mismatch",
        severity="error",
        message=f"The gradient at step {number} {what}.",
        evidence={"kind": kind, "step": number},
        fix=fix,
    )


def _check_replicas(step: Step, tensors: Tensors) -> Iterator[Finding]:
    own = fingerprint(list(tensors.after.values()))
    if apart := [n for n, peer in enumerate(step.peers, 1) if peer.weights not in ("", own)]:
        yield Finding(
            code="replicas-diverge",
            severity="error",
            message=f"After step {step.number}, {len(apart)} of the other processes hold other "
            "weights than the first, so each trains a model of its own.",
            evidence={"step": step.number, "processes": apart[:5]},
            fix="Start every process from the same weights, and average their gradients.",
        )
