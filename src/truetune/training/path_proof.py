"""The second stage of proof: a path is taken only if it is exact on the user's rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace

import numpy as np

from truetune.data.rows import Row
from truetune.doctor import agreement, weights
from truetune.doctor.agreement import Gap
from truetune.engine.layout import Layout, Measurement, Route, Unfit
from truetune.engine.paths import Workload
from truetune.engine.survey import is_routed
from truetune.findings import Finding, Stopped
from truetune.options import Options
from truetune.progress import Choice
from truetune.training.journal import Journal

SHORTEST = 12
NOISE_SAMPLES = 3
PassedOver = list[tuple[Route, Finding]]


class NotFinite(Exception):
    """The reference itself is not finite, so there is nothing to compare with."""


def proof_rows(rows: Sequence[Row], length: int, special_ids: list[int], pools: bool) -> list[Row]:
    """Two of the rows, shortened in the middle, and a third that forks from the first.

    The fork holds the special tokens, whose embeddings may be among what is trained. Most tokens
    are targets, unless the model `pools` and so has only the last.
    """
    live = [row for row in rows if len(row.target_positions)]
    pieces = []
    for row in (live[0], live[-1]):
        ids = row.ids[: row.target_positions[-1] + 1]
        if len(ids) > length:
            ids = np.concatenate([ids[: length // 4], ids[length // 4 - length :]])
        lead = np.arange(3, 3 + SHORTEST - len(ids), dtype=np.int32)
        pieces.append((np.concatenate([lead, ids]), row.number))
        length -= length // 4  # so that the plain path has to pad
    (first, number), (second, _) = pieces
    half = max(len(first), len(second)) // 2
    specials = np.array(special_ids[: half // 2], np.int32)
    fork = [first[: min(half, len(first) - 1)], specials, second[len(specials) - half :]]
    pieces.append((np.concatenate(fork), number))
    return [
        Row(ids, np.arange(len(ids)) >= (len(ids) - 1 if pools else len(ids) // 3), number)
        for ids, number in pieces
    ]


class _Reference:
    def __init__(self, layout: Layout, rows: list[Row]) -> None:
        self.layout, self.rows = layout, rows
        self.true = true = layout.measure(rows, "plain", gradients=True)
        if not all(np.isfinite(values).all() for values in (true.losses, *true.gradients.values())):
            raise NotFinite("gradient" if np.isfinite(true.losses).all() else "loss")
        self._noises = self._noise_samples()
        self._allowed = agreement.tolerance(layout.rounding, next(self._noises, None))

    def _noise_samples(self) -> Iterator[Gap]:
        """Of the unmodified model: on the rows, then on the rows less a token, and less two."""
        for count in range(0 if self.layout.rounding == "fp32" else NOISE_SAMPLES):
            rows = [_without(row, slice(1, 1 + count)) for row in self.rows]
            true = self.layout.measure(rows, "plain", gradients=True) if count else self.true
            yield _gap(self.layout.measure(rows, "plain-otherwise", gradients=True), true)

    def objection(self, route: Route, pads: bool = False) -> tuple[Finding | None, Gap]:
        """Takes the route, and says what is wrong with it. If it `pads`, it also runs unpadded."""
        try:
            route.take()
        except Unfit as error:
            return _objection("fast-path-unfit", f"it cannot run this model ({error})"), Gap(np.inf)
        measured = self.layout.measure(self.rows, "chosen", gradients=True)
        gap, leak = _gap(measured, self.true), self._leak(self.rows, measured)
        if pads:  # transformers then builds no mask, and leaves it to each layer to be causal
            alone = self.layout.measure(self.rows[:1], "chosen", gradients=False)
            leak = max(leak, self._leak(self.rows[:1], alone))
        # One sample now and then understates the noise, and a sound route would be lost.
        while (objection := self._verdict(gap, leak)) and (noise := next(self._noises, None)):
            old, new = self._allowed, agreement.tolerance(self.layout.rounding, noise)
            self._allowed = Gap(*map(max, astuple(old)[:3], astuple(new)[:3]))
        return objection, gap

    def _verdict(self, gap: Gap, leak: float) -> Finding | None:
        allowed = self._allowed
        if leak > allowed.loss:
            why = f"tokens that a target should not see move its loss by {leak:.2g}"
            return _objection("attention-leak", why, moved=leak, allowed=allowed.loss)
        if gap.loss > allowed.loss:
            why = f"a target's loss differs from the unmodified model's by {gap.loss:.2g}"
            return _objection("loss-mismatch", why, gap=gap.loss, allowed=allowed.loss)
        if gap.gradient > allowed.gradient or gap.tensor > allowed.tensor:
            why = f"the gradient of {gap.worst} is off by {gap.tensor:.0%}"
            return _objection("gradient-mismatch", why, gap=gap.gradient, allowed=allowed.gradient)
        return None

    def _leak(self, rows: list[Row], measured: Measurement) -> float:
        """Changes the end of the row that a tree would hold first. Only its own end may move."""
        index = min(range(len(rows)), key=lambda i: rows[i].ids.tolist())
        row = rows[index]
        start = len(row.ids) * 3 // 4
        ids = np.concatenate([row.ids[:start], np.abs(row.ids[start:] - 1)])
        rows = [replace(row, ids=ids) if i == index else each for i, each in enumerate(rows)]
        unseen = np.concatenate(
            [(i != index) | (r.target_positions < start) for i, r in enumerate(rows)]
        )
        changed = self.layout.measure(rows, "chosen", gradients=False).losses
        return agreement.loss_gap(changed[unseen], measured.losses[unseen])


def _without(row: Row, part: slice) -> Row:
    return replace(row, ids=np.delete(row.ids, part), is_target=np.delete(row.is_target, part))


def _gap(measured: Measurement, true: Measurement) -> Gap:
    return Gap.between(measured.losses, measured.gradients, true.losses, true.gradients)


def _objection(code: str, why: str, **evidence: float) -> Finding:
    return Finding(
        code=code, severity="error", message=why, evidence=evidence, fix="", confirmed=True
    )


def choose_path(
    layout: Layout,
    rows: list[Row],
    workload: Workload,
    options: Options,
    journal: Journal,
    encoder: bool = False,
) -> None:
    with layout.perturbed():
        reference = _Reference(layout, rows)
        fix = "Give --target-modules without them, or try --precision fp32."
        always_used = {n: g for n, g in reference.true.gradients.items() if not is_routed(n)}
        if silent := list(weights.check_gradients(always_used, fix)):
            raise Stopped(*silent)

        if options.engine == "plain":
            choice = Choice("engine", "plain", "as asked")
        elif encoder and options.engine == "auto":
            choice = Choice("engine", "plain", "an encoder's rows have no work in common")
        else:
            choice = _try_fast(reference, workload, options, journal)
        if choice.value == "plain":
            proved = _prove_plain(reference, workload)
            if options.engine == "auto":
                _tune(reference, proved, list(layout.tuned_routes(workload)), [], journal)
    but = "" if len(always_used) == len(reference.true.gradients) else " outside the experts"
    journal.proved(f"each of the {len(always_used):,} trained tensors{but} gets a gradient")
    journal.proved("changing a row moves no other row's loss")
    journal.proved("the largest step fits in memory")
    journal.chose([choice, *layout.choices()])


def _first_sound(
    reference: _Reference, routes: Iterable[Route], passed_over: PassedOver
) -> tuple[Route, Gap] | None:
    for route in routes:
        objection, gap = reference.objection(route)
        if objection is None:
            return route, gap
        passed_over.append((route, objection))
    return None


def _tune(
    reference: _Reference,
    proved: tuple[Route, Gap],
    tuned: list[Route],
    passed_over: PassedOver,
    journal: Journal,
) -> Gap:
    """Takes the first sound one of the `tuned` routes, or else stays with the `proved` one."""
    better = _first_sound(reference, tuned, passed_over)
    if tuned and better is None:
        proved[0].take()
    fix = "Nothing is wrong with the run: it is only slower."
    journal.record(
        replace(why, severity="note", message=f"Not using {route.name}: {why.message}.", fix=fix)
        for route, why in passed_over
    )
    return (better or proved)[1]


def _try_fast(
    reference: _Reference, workload: Workload, options: Options, journal: Journal
) -> Choice:
    layout = reference.layout
    passed_over: PassedOver = []
    routes = () if layout.obstacle else layout.fast_routes(workload)
    if (proved := _first_sound(reference, routes, passed_over)) is None:
        last = passed_over[-1][1] if passed_over else _objection("fast-path-unfit", layout.obstacle)
        message = f"The fast path is not exact for this model: {last.message}."
        if options.engine == "fast":
            raise Stopped(replace(last, message=message, fix="Pass --engine auto or plain."))
        fix = "Nothing is wrong with the run: it takes the plain path, which is slower."
        journal.record([replace(last, severity="note", message=message, fix=fix)])
        return Choice("engine", "plain", last.message)

    if tuned := list(layout.tuned_routes(workload)):
        journal.observer.stage("Compiling and capturing the step")
    gap = _tune(reference, proved, tuned, passed_over, journal)
    journal.proved(
        f"the fast path matches the unmodified model: each target's loss within {gap.loss:.1g}, "
        f"the gradient within {gap.gradient:.1g}"
    )
    return Choice("engine", "fast", "it gives the plain path's loss and gradient on these rows")


def _prove_plain(reference: _Reference, workload: Workload) -> tuple[Route, Gap]:
    objection, gap = reference.objection(route := reference.layout.plain_route(workload), pads=True)
    if objection:
        message = f"This model cannot be trained to predict the next token: {objection.message}."
        fix = "Use a causal (decoder) model, or try --precision fp32."
        raise Stopped(replace(objection, message=message, fix=fix))
    return route, gap
