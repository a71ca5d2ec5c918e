"""Which rows came when: repeats, overlap with the evaluation, and an order the loss follows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from truetune.doctor import rows as rules
from truetune.doctor.checks.sequences import Row
from truetune.doctor.evidence import IGNORED, Setup, Step, fingerprint
from truetune.findings import Finding

BINS, SIDE, FEWEST_STEPS = 128, 3, 12
STRETCH, BEYOND_CHANCE = 6, 4
"""Steps on each side of a seam, and standard errors."""
MOST_STEPS, MOST_KEYS = 20_000, 500_000
FEWEST_ROWS, MANY_ROWS = 32, 1000


def rows_fingerprint(step: Step) -> str:
    return fingerprint([batch.ids for batch in step.batches if batch.ids is not None])


class Order:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._copies: Counter[int] = Counter()
        """How often each row was seen, by its key."""
        self._evaluated: set[int] = set()
        self._profiles: list[np.ndarray] = []
        self._steps: list[tuple[int, float]] = []
        self._batches: set[str] = set()
        self._mirrored = self._compared = self._uniform = self._paired = 0
        self._classes: Counter[int] = Counter()

    def trained(self, rows: Sequence[Row]) -> None:
        for key in (row.key for row in rows):
            if len(self._copies) < MOST_KEYS or key in self._copies:
                self._copies[key] += 1

    def has_repeated(self, rows: Sequence[Row]) -> bool:
        """Whether these, the latest rows, were all trained on before."""
        latest = Counter(row.key for row in rows)
        return bool(rows) and all(self._copies[key] > count for key, count in latest.items())

    def evaluated(self, rows: Sequence[Row]) -> None:
        if len(self._evaluated) < MOST_KEYS:
            self._evaluated.update(row.key for row in rows)

    def stepped(self, step: Step, rows: Sequence[Row], loss: float) -> None:
        if not rows or len(self._steps) >= MOST_STEPS:
            return
        own = rows_fingerprint(step)
        self._batches.add(own)
        keys = [row.key for row in rows]
        self._paired += keys[: len(keys) // 2] == keys[len(keys) // 2 :]
        self._uniform += len(rows) > 2 and len(set(keys)) == 1
        self._classes.update(token for each in self._classes_in(step) for token in each.tolist())
        if step.peers:
            self._compared += 1
            self._mirrored += all(peer.rows == own for peer in step.peers)
        if np.isfinite(loss):
            self._steps.append((step.number, loss))
            self._profiles.append(self._profile(step, rows))

    def check(self) -> Iterator[Finding]:
        yield from self._check_repeats()
        yield from self._check_overlap()
        if not self._setup.shuffled and len(self._steps) >= FEWEST_STEPS:
            yield from self._check_drift()

    def check_classes(self) -> Iterator[Finding]:
        """For the run's end, by when a rare class or a sorted one has had its turn."""
        seen, whole = self._classes.total(), self._setup.rows or MANY_ROWS
        if len(self._classes) != 1 or seen < FEWEST_ROWS:
            return
        message = f"All {seen:,} rows that were trained on have the class {min(self._classes)}."
        if seen >= min(whole, MANY_ROWS):
            fix = "Look at how the labels are made, and shuffle before taking part of the data."
            yield Finding(code="classes-unbalanced", severity="error", message=message, fix=fix)
        elif self._setup.rows and not self._setup.shuffled:
            fix = "Shuffle the whole data set before it is batched."
            yield Finding(code="data-not-shuffled", severity="warning", message=message, fix=fix)

    def _classes_in(self, step: Step) -> list[np.ndarray]:
        if self._setup.task != "classify" or self._setup.classes == 1:
            return []
        labels = [b.labels.ravel() for b in step.batches if b.labels is not None]
        return [each[each != IGNORED] for each in labels if each.dtype.kind in "iu"]

    def _profile(self, step: Step, rows: Sequence[Row]) -> np.ndarray:
        """The shares of a step's tokens, or of its classes."""
        parts = self._classes_in(step) or [row.ids for row in rows]
        counts = np.bincount(np.concatenate(parts) % BINS, minlength=BINS)
        return np.sqrt(counts / max(counts.sum(), 1)).astype(np.float32)

    def _check_repeats(self) -> Iterator[Finding]:
        seen, total = self._copies.total(), self._setup.rows
        most = max(self._copies.values(), default=0)
        alike = 1 < most == seen and not self._steps  # all that a crash let be seen
        if self._compared > 1 and self._mirrored == self._compared:
            yield Finding(
                code="duplicate-rows",
                severity="error",
                message=f"All {self._setup.processes} processes read the same batches, so all but "
                "one work in vain.",
                evidence={"kind": "processes"},
                fix="Give each process its own share of the rows.",
            )
        elif (alike or most >= seen / 2 + 2) and total not in (1, 2):
            yield Finding(
                code="duplicate-rows",
                severity="warning",
                message=f"One row makes up {most:,} of the {seen:,} rows seen.",
                evidence={"kind": "one row", "most_copies": most},
                fix="Remove the copies, and see that the dataset uses the index that it is given.",
            )
        elif 3 < self._uniform == len(self._steps) and not self._setup.generates:
            yield Finding(
                code="duplicate-rows",
                severity="warning",
                message="Every step so far has trained on copies of one row.",
                evidence={"kind": "within a step"},
                fix="See that the collator uses each of the rows that it is given.",
            )
        elif 3 < self._paired == len(self._steps) and self._setup.compares:
            yield Finding(
                code="duplicate-rows",
                severity="error",
                message="In every pair so far, the chosen and the rejected row are the same.",
                evidence={"kind": "pairs"},
                fix="See that the two columns differ, and do so within the length limit.",
            )
        elif len(self._batches) == 1 and len(self._steps) >= FEWEST_STEPS // 2:
            distinct = len(self._copies)
            yield Finding(
                code="duplicate-rows",
                severity="warning" if total and total > seen / len(self._steps) else "note",
                message=f"Every step so far has trained on the same {distinct:,} rows.",
                evidence={"kind": "one batch", "rows_in_the_data": total},
                fix="Unless that is meant, draw each batch from one iterator, made once an epoch.",
            )

    def _check_overlap(self) -> Iterator[Finding]:
        if not (self._copies and self._evaluated):
            return
        trained, held_out = (
            np.fromiter(keys, np.int64) for keys in (self._copies, self._evaluated)
        )
        share = np.isin(held_out, trained).mean()
        if share < 1 and np.isin(trained, held_out).all():
            return  # the script scores its training set beside another
        for finding in rules.check_overlap(trained, held_out, np.arange(len(held_out)), str):
            yield replace(
                finding,
                severity="warning" if share > 0.1 else "note",
                evidence={"rows": finding.evidence["rows"]},
                fix="Split the data before anything copies rows, and evaluate a held-out part.",
            )

    def _check_drift(self) -> Iterator[Finding]:
        """Under a shuffle, a batch is no more like its neighbour than like any other."""
        profiles = np.array(self._profiles)
        profiles -= profiles.mean(0)
        numbers, losses = np.array(self._steps).T
        products = (profiles[1:] * profiles[:-1]).sum(1)
        likeness = products.sum() / ((profiles**2).sum() + 1e-12)
        seams: list[int] = []
        if likeness >= 0.25 + 1 / len(losses) ** 0.5:
            seams += _sharp_seams(profiles, losses)
        if products.sum() > BEYOND_CHANCE * np.linalg.norm(products):
            seams += _faint_seams(profiles, losses)
        for at in seams[:1]:
            yield Finding(
                code="data-not-shuffled",
                severity="warning",
                message="The batches come in stretches of like rows, and the loss follows "
                f"them: near step {numbers[at]:,.0f} the rows change, and it goes from "
                f"{losses[at - 1]:.3g} to {losses[at + 1]:.3g}.",
                evidence={"step": int(numbers[at]), "likeness": float(likeness)},
                fix="Shuffle the whole data set, across its sources, before it is batched.",
            )


def _sharp_seams(profiles: np.ndarray, losses: np.ndarray) -> Iterator[int]:
    """Between batches two steps apart, since the one at a seam may hold rows of both kinds."""
    shifts = ((profiles[2:] - profiles[:-2]) ** 2).sum(1)
    jumps = np.abs(losses[2:] - losses[:-2])
    for at in np.argsort(-shifts)[:SIDE]:
        near = np.r_[jumps[max(at - 2 * SIDE, 0) : max(at - 1, 0)], np.median(jumps)]
        stands_out = jumps[at] > max(3 * np.median(near), 0.05 * losses[at], 0.05)
        if shifts[at] > 3 * np.median(shifts) and stands_out:
            yield at + 1


def _faint_seams(profiles: np.ndarray, losses: np.ndarray) -> Iterator[int]:
    """Sources in one language share most tokens, and differ only over a stretch of batches."""
    jumps = np.abs(losses[2:] - losses[:-2])
    for at in np.argsort(-jumps)[: 4 * SIDE] + 1:
        if not STRETCH <= at < len(losses) - STRETCH:
            continue
        sides = np.array([np.arange(at - STRETCH, at), np.arange(at + 1, at + 1 + STRETCH)])
        low, high = sorted(losses[sides], key=np.mean)
        usual = max(4 * np.median(np.abs(np.diff(losses[sides]))), 0.1 * low.mean(), 0.05)
        apart = (np.diff(profiles[sides].mean(1), axis=0) ** 2).sum() * STRETCH / 2
        within = profiles[sides].var(1, ddof=1).sum() / 2
        if high.min() > low.max() and jumps[at - 1] > usual and apart > 2.5 * within:
            yield at
