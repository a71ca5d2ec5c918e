"""The one training loop. It touches no tensor."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from truetune.data.rows import Row
from truetune.doctor import spikes
from truetune.engine.hardware import hardware
from truetune.engine.layout import Layout, Outcome
from truetune.findings import Finding
from truetune.progress import Run, StepMetrics
from truetune.training import folder, held_out, resume
from truetune.training.checkpoints import Checkpoints, State
from truetune.training.guard import Guard
from truetune.training.interrupts import Interrupts
from truetune.training.journal import Journal
from truetune.training.readiness import Job

EVALUATED_AT_ONCE = 256
SECONDS_BETWEEN_SAVES, TIMES_A_SAVE = 300, 50
"""Checkpoints that are slow to write come less often."""
EXCERPT = 200


@dataclass(frozen=True)
class _Started:
    step: int
    rows: list[Row]
    outcome: Callable[[], Outcome]


class Loop:
    """Starts from the latest of `checkpoints`, whose tensors the layout already has."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        run: Run,
        journal: Journal,
        checkpoints: Checkpoints,
        interrupts: Interrupts,
    ) -> None:
        self._job, self._layout, self._run, self._journal = job, layout, run, journal
        self._observer, self._guard = journal.observer, Guard(job, layout, journal)
        self._checkpoints, self._interrupts = checkpoints, interrupts
        self._known_before = len(run.findings), len(run.proofs)
        self._running: _Started | None = None
        self._clock = self._save_at = 0.0
        self.step = 0
        if state := checkpoints.latest:
            self.step, run.eval_losses = state.step, dict(state.eval_losses)
            self._guard.restore(state.guard)
            journal.record(state.findings)
            run.proofs += state.proofs

    def run(self) -> Finding | None:
        """Gives the symptom of a run that learnt nothing."""
        job, losses = self._job, self._run.eval_losses
        if self._evaluation_is_due():
            self._evaluate()
        if self.step == 0:
            self._guard.begin()
        self._observer.started(job.schedule.steps, self.step)
        self._clock = time.perf_counter()
        self._save_at = self._clock + SECONDS_BETWEEN_SAVES
        for rows in job.steps(self.step):
            if held_out.is_out_of_patience(losses, job.options.patience):
                break
            self.step += 1
            self._take(rows)
            if self._evaluation_is_due() or self._save_is_due() or self._interrupts.received:
                self._pause()
        self._catch_up()
        return self._guard.finish(self.step, list(losses.values()))

    def _take(self, rows: list[Row]) -> None:
        lr = self._job.schedule.lr(self.step)
        if self._guard.wants_movement(self.step):
            self._catch_up()
            outcome, movement = self._layout.watched_step(rows, lr)
            self._finish(_Started(self.step, rows, lambda: outcome))
            if movement:
                self._guard.moved(self.step, movement)
            return
        # A step is read only once the next is under way, so the device never idles.
        started = _Started(self.step, rows, self._layout.step(rows, lr))
        self._catch_up()
        self._running = started
        if not self._layout.runs_ahead:
            self._catch_up()

    def _catch_up(self) -> None:
        running, self._running = self._running, None
        if running:
            self._finish(running)

    def _finish(self, started: _Started) -> None:
        outcome, now = started.outcome(), time.perf_counter()
        targets = [len(row.target_positions) for row in started.rows]
        metrics = StepMetrics(
            step=started.step,
            loss=outcome.loss,
            grad_norm=outcome.grad_norm,
            lr=self._job.schedule.lr(started.step),
            tokens=sum(row.tokens for row in started.rows),
            targets=sum(targets),
            seconds=now - self._clock,
            skipped=outcome.skipped,
        )
        self._clock = now
        self._run.metrics.append(metrics)
        folder.append_step(self._run.folder, metrics)
        self._observer.stepped(metrics)
        self._guard.saw(started.step, outcome, started.rows)
        if (usual := spikes.usual_loss(self._run.metrics, self._run.findings)) is not None:
            found = spikes.rows_behind(
                metrics, usual, outcome.row_losses, targets, lambda i: self._about(started.rows[i])
            )
            self._journal.record([found])

    def _about(self, row: Row) -> tuple[int, str, str]:
        prepared = self._job.prepared
        trained = "".join(text for text, is_target in prepared.show(row).pieces if is_target)
        return row.number, prepared.where(row.number), trained[:EXCERPT]

    def _pause(self) -> None:
        """What is done between two steps counts in the seconds of neither."""
        self._catch_up()
        if self._evaluation_is_due():
            self._evaluate()
        self._heed_interrupts()
        if self._save_is_due():
            self._save()
        self._clock = time.perf_counter()

    def _evaluation_is_due(self) -> bool:
        every = self._job.options.eval_every
        if not every or self.step in self._run.eval_losses:
            return False
        return self.step % every == 0 or self.step == self._job.schedule.steps

    def _evaluate(self) -> None:
        rows, total = self._job.prepared.eval, 0.0
        if self.step in (0, self._job.schedule.steps):
            self._observer.stage("Evaluating")
        for start in range(0, len(rows), EVALUATED_AT_ONCE):
            self._heed_interrupts()
            indices = range(start, min(start + EVALUATED_AT_ONCE, len(rows)))
            total += self._layout.evaluate(rows.take(indices)).sum()
        self._run.eval_losses[self.step] = loss = float(total / rows.targets)
        folder.append_evaluation(self._run.folder, self.step, loss)
        self._observer.evaluated(self.step, loss)
        if self._best() == self.step:
            self._checkpoints.save_best(self._layout, self.step)

    def _best(self) -> int | None:
        """Of the weights that are kept apart. Those of the last step become the model anyway."""
        best = held_out.best_step(self._run.eval_losses)
        return None if best == self._job.schedule.steps else best

    def _save_is_due(self) -> bool:
        every = self._job.options.save_every
        return self.step % every == 0 if every else time.perf_counter() >= self._save_at

    def _save(self) -> None:
        began, (findings, proofs) = time.perf_counter(), self._known_before
        state = State(
            step=self.step,
            eval_losses=dict(self._run.eval_losses),
            best=self._best(),
            guard=self._guard.state(),
            findings=self._run.findings[findings:],
            proofs=self._run.proofs[proofs:],
            probe_rows=(rows := resume.probe_rows(self._job)),
            probe=resume.probe(rows, self._layout).tolist(),
            rounding=self._layout.rounding,
            hardware=hardware(),
        )
        self._checkpoints.save(self._layout, state)
        now = time.perf_counter()
        self._save_at = now + max(SECONDS_BETWEEN_SAVES, TIMES_A_SAVE * (now - began))

    def _heed_interrupts(self) -> None:
        if not self._interrupts.received:
            return
        latest = self._checkpoints.latest
        if self.step > (latest.step if latest else 0):
            self._save()
        command = resume.command(self._run.folder)
        self._observer.stage(f"Saved after step {self.step:,}. To carry on: {command}")
        self._interrupts.obey()
