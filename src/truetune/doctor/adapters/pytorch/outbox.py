"""Finished steps on their way to the doctor. They go in bursts, so the device is seldom awaited."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from truetune.doctor.adapters.pytorch.calls import Call
from truetune.doctor.adapters.pytorch.peers import Peers
from truetune.doctor.adapters.pytorch.subject import TorchSubject
from truetune.doctor.checks.labels import targets_in
from truetune.doctor.checks.order import rows_fingerprint
from truetune.doctor.checks.sequences import rows_of
from truetune.doctor.evidence import Batch, Peer, Step, fingerprint
from truetune.doctor.examination import Doctor
from truetune.doctor.session import Watch

BURST = 16
PATIENCE = 4 * BURST
"""Steps that may wait for the other processes' parts."""


@dataclass(frozen=True)
class Taken:
    """A step whose numbers are still on the device."""

    step: Step
    """Its batches, loss and gradient norm are yet to be read from what follows."""
    calls: Sequence[Call]
    losses: Sequence[torch.Tensor]
    grad_norm: torch.Tensor | None


class Outbox:
    def __init__(self, watch: Watch, doctor: Doctor, subject: TorchSubject) -> None:
        self._watch, self.doctor, self._setup = watch, doctor, subject.setup
        self._subject = subject
        self.alone = False
        """This process trains by itself, whatever job it is part of."""
        self.first_batch: Batch | None = None
        self._peers: Peers | None = None
        self._taken: list[Taken] = []
        self._ready: deque[Step] = deque()
        self._evaluation: list[Call] = []
        self._scores: list[tuple[float, int]] = []
        self._trusted, self._shares_rows = True, False

    def join(self, shares_rows: bool) -> None:
        self._shares_rows = shares_rows
        if not self.alone and (peers := Peers()).count > 1:
            self._peers, self._setup.processes = peers, peers.count
            self._watch.leads = peers.rank == 0

    def put(self, taken: Taken) -> None:
        self._taken.append(taken)
        # Embeddings and images are too large to hold for a whole burst.
        large = any(call.ids is None or "pixel_values" in call.inputs for call in taken.calls)
        if taken.step.tensors or large or len(self._taken) >= BURST or self.first_batch is None:
            self.flush()

    def flush(self, last: bool = False) -> None:
        taken, self._taken = self._taken, []
        self._ready.extend(map(self._step, taken))
        while self._ready:
            step = self._ready[0]
            if self._peers and self._peers.rank:
                self._peers.post(step.number, self._part_in(self._ready.popleft()))
                continue
            others = self._peers.collect(step.number, last) if self._peers else []
            if others is None and not last and len(self._ready) < PATIENCE:
                break
            if others is None:
                self._peers = None
                self._watch.not_checked("What other processes do", "they report nothing")
            self._ready.popleft()
            self.doctor.stepped(replace(step, peers=others) if others else step)
        if last:
            self.end_evaluation()

    def evaluated(self, call: Call) -> None:
        self._evaluation.append(call)
        if len(self._evaluation) >= BURST or call.ids is None:
            self._read_evaluation()

    def end_evaluation(self) -> None:
        if not self._evaluation and not self._scores:
            return
        self.flush()
        self._read_evaluation()
        scores, self._scores = self._scores, []
        if scores:
            losses, counts = zip(*scores, strict=True)
            self.doctor.evaluated([], float(np.average(losses, weights=counts)))

    def _read_evaluation(self) -> None:
        batches = [call.batch(self._setup.task) for call in self._evaluation]
        self._evaluation = []
        self.doctor.evaluated(batches)
        self._scores += [
            (b.loss, n) for b in batches if b.loss is not None and (n := targets_in(b))
        ]

    def _step(self, taken: Taken) -> Step:
        batches = [call.batch(self._setup.task, self._trusted) for call in taken.calls]
        self._trusted &= all(batch.meant is None for batch in batches)
        self.first_batch = self.first_batch or next(iter(batches), None)
        norm = None if taken.grad_norm is None else float(taken.grad_norm)
        return replace(
            taken.step,
            batches=batches,
            loss=sum(map(float, taken.losses), 0.0),
            grad_norm=norm,
            skipped=self._setup.loss_scaling and not math.isfinite(norm or 0),
        )

    def _part_in(self, step: Step) -> Peer:
        counts = list(map(targets_in, step.batches))
        means = [batch.loss for batch in step.batches if batch.loss is not None]
        whole = None if self._subject.obstacle else step.tensors
        known = sum(counts) and len(means) == len(counts)
        return Peer(
            loss=step.loss,
            mean=float(np.average(means, weights=counts)) if known else None,
            targets=sum(counts),
            tokens=sum(len(row.ids) for b in step.batches for row in rows_of(b, self._setup)),
            rows="" if self._shares_rows else rows_fingerprint(step),
            weights=fingerprint(list(whole.after.values())) if whole else "",
        )
