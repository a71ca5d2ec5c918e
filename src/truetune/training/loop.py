"""The one training loop. It touches no tensor."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from truetune.data.rows import Row
from truetune.engine.layout import Layout, Outcome
from truetune.findings import Finding
from truetune.progress import Run, StepMetrics
from truetune.training import folder
from truetune.training.guard import Guard
from truetune.training.journal import Journal
from truetune.training.readiness import Job

EVALUATED_AT_ONCE = 256


@dataclass(frozen=True)
class _Started:
    step: int
    rows: list[Row]
    outcome: Callable[[], Outcome]


class Loop:
    def __init__(self, job: Job, layout: Layout, run: Run, journal: Journal) -> None:
        self._job, self._layout, self._run = job, layout, run
        self._observer, self._guard = journal.observer, Guard(job, layout, journal)
        self._clock = 0.0

    def run(self) -> Finding | None:
        """Gives the symptom of a run that learnt nothing."""
        steps = self._job.schedule.steps
        self._evaluate(0)
        self._observer.started(steps, 0)
        self._clock = time.perf_counter()
        running: _Started | None = None
        for step, rows in enumerate(self._job.steps(), 1):
            lr = self._job.schedule.lr(step)
            if self._guard.wants_movement(step):
                self._finish(running)
                self._watched(step, rows, lr)
                running = None
            elif self._layout.runs_ahead:
                # A step is read only once the next is under way, so the device never idles.
                before, running = running, _Started(step, rows, self._layout.step(rows, lr))
                self._finish(before)
            else:
                self._finish(_Started(step, rows, self._layout.step(rows, lr)))
        self._finish(running)
        self._evaluate(steps)
        return self._guard.finish(steps, list(self._run.eval_losses.values()))

    def _watched(self, step: int, rows: list[Row], lr: float) -> None:
        outcome, movement = self._layout.watched_step(rows, lr)
        self._finish(_Started(step, rows, lambda: outcome))
        if movement:
            self._guard.moved(step, movement)

    def _finish(self, started: _Started | None) -> None:
        if started is None:
            return
        outcome, now = started.outcome(), time.perf_counter()
        metrics = StepMetrics(
            step=started.step,
            loss=outcome.loss,
            grad_norm=outcome.grad_norm,
            lr=self._job.schedule.lr(started.step),
            tokens=sum(len(row.ids) for row in started.rows),
            targets=sum(len(row.target_positions) for row in started.rows),
            seconds=now - self._clock,
            skipped=outcome.skipped,
        )
        self._clock = now
        self._run.metrics.append(metrics)
        folder.append_step(self._run.folder, metrics)
        self._observer.stepped(metrics)
        self._guard.saw(started.step, outcome, started.rows)

    def _evaluate(self, step: int) -> None:
        rows = self._job.prepared.eval
        if not len(rows):
            return
        self._observer.stage("Evaluating")
        total = 0.0
        for start in range(0, len(rows), EVALUATED_AT_ONCE):
            indices = range(start, min(start + EVALUATED_AT_ONCE, len(rows)))
            total += self._layout.evaluate(rows.take(indices)).sum()
        self._run.eval_losses[step] = loss = float(total / rows.targets)
        folder.append_evaluation(self._run.folder, step, loss)
        self._observer.evaluated(step, loss)
