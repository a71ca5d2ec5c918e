"""The evaluation loss during training: how often it is taken, its best, and when to give up."""

import math
from collections.abc import Mapping
from dataclasses import replace

from truetune.doctor.logs import history, symptoms
from truetune.findings import Finding, UsageError
from truetune.progress import Choice, Run
from truetune.training.readiness import Job

TOKEN_SHARE = 0.05
"""Evaluations between the first and the last read at most this share of the tokens trained."""
MOST_PARTS, PARTS_WITH_PATIENCE = 10, 20
TOKENS_WHILE_SAVING = {"lora": 4_000, "full": 250_000}
"""About what an accelerator would train while the best weights are written."""


def choose_interval(job: Job) -> Choice | None:
    """By steps and not by the clock, so that a run can be repeated. None with no rows."""
    options, prepared, steps = job.options, job.prepared, job.schedule.steps
    if not len(prepared.eval):
        return None
    if options.eval_every:
        return Choice("eval_every", options.eval_every, "as asked")
    if options.patience:
        every = math.ceil(steps / PARTS_WITH_PATIENCE)
        return Choice("eval_every", every, "often enough to stop early")
    rows = steps * min(job.schedule.batch_size, len(prepared.train))
    trained = prepared.train.tokens * rows / len(prepared.train)
    saving = 0 if options.device == "cpu" else TOKENS_WHILE_SAVING[options.method]
    parts = min(MOST_PARTS, 1 + int(TOKEN_SHARE * trained / (prepared.eval.tokens + saving)))
    why = "as often as costs a few percent of the run"
    return Choice("eval_every", math.ceil(steps / parts), why)


def refuse_without_rows(job: Job) -> None:
    if not len(job.prepared.eval) and (job.options.eval_every or job.options.patience):
        name = "--patience" if job.options.patience else "--eval-every"
        raise UsageError(f"{name} needs rows to evaluate on. Give --eval a share or a file.")


def best_step(losses: Mapping[int, float]) -> int | None:
    """The earliest with the lowest loss. Step 0 is no candidate, since it is the base model."""
    steps = [step for step, loss in losses.items() if step and math.isfinite(loss)]
    return min(steps, key=losses.__getitem__, default=None)


def is_out_of_patience(losses: Mapping[int, float], patience: int | None) -> bool:
    if patience is None:
        return False
    best = best_step(losses) or 0
    return sum(step > best for step in losses) >= patience


def best_taken(losses: Mapping[int, float], best: int, planned: int) -> Finding:
    last = max(losses)
    ending = f"stopped after step {last:,} of {planned:,}" if last < planned else "went to its end"
    return Finding(
        code="best-step-saved",
        severity="note",
        message=f"The run {ending}. The saved model is that of step {best:,}, whose evaluation "
        f"loss of {losses[best]:.4g} was the lowest.",
        evidence={"step": best, "eval_loss": losses[best], "last_step": last},
        fix="To save the model of the last planned step, leave --patience out.",
    )


def overfitting(run: Run) -> list[Finding]:
    """As `explain` would find it in the run's log. The best weights are already saved."""
    entries = [{"step": m.step, "loss": m.loss} for m in run.metrics if not m.skipped]
    entries += [{"step": step, "eval_loss": loss} for step, loss in run.eval_losses.items()]
    entries.sort(key=lambda entry: entry["step"])
    fix = (
        f"{run.best_dir} is the model of step {best_step(run.eval_losses)}. For a new run, give "
        "fewer --epochs, more data, or --patience 3."
    )
    found = symptoms.diagnose(history.gather(entries)).findings
    return [replace(finding, fix=fix) for finding in found if finding.code == "overfitting"]
