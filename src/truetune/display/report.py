"""report.html: one page that needs neither a network nor a script."""

import math

from truetune.display import charts, wording
from truetune.display.pages import render
from truetune.progress import Run

FILE_NAME = "report.html"


def write_report(run: Run) -> None:
    """Any part of `run` may be empty: the page shows what there is."""
    marked = {
        number: finding
        for number, finding in enumerate(run.findings, 1)
        if isinstance(finding.evidence.get("step"), int)
    }
    steps = [each.step for each in run.metrics]
    last_step = max([0, *steps, *run.eval_losses, *(f.evidence["step"] for f in marked.values())])
    lengths = run.data.get("length_histogram")
    page = render(
        FILE_NAME,
        run=run,
        wording=wording,
        summary=_summary(run),
        marked=marked,
        curves=_curves(run, last_step),
        lengths=charts.histogram(**lengths) if lengths and lengths["counts"] else None,
    )
    (run.folder / FILE_NAME).write_text(page, encoding="utf-8")


def _summary(run: Run) -> dict[str, str]:
    lines = {}
    if run.choices:  # someone else's run has none, and saves where it likes
        saved = run.model_dir.exists()
        lines["model"] = str(run.model_dir) if saved else "none saved: the run did not finish"
    if run.eval_losses:
        lines["evaluation loss"] = wording.evaluation(run.eval_losses)
    if run.metrics:
        first, last = run.metrics[0], run.metrics[-1]
        ends = {
            each.step: f"{wording.loss(each.loss)} at step {each.step:,}" for each in (first, last)
        }
        lines["training loss"] = ", ".join(ends.values())
    if flawed := [m.step for m in run.metrics if m.skipped or not math.isfinite(m.loss)]:
        lines["skipped or not finite"] = (
            f"{wording.counted(len(flawed), 'step')}: {wording.value(flawed)}"
        )
    seconds = sum(each.seconds for each in run.metrics)
    if seconds > 0 and (tokens := sum(each.tokens for each in run.metrics)):
        speed = f"{tokens / seconds:,.0f} tokens/s"
        lines["work"] = f"{tokens:,} tokens in {wording.duration(seconds)}, {speed}"
    return lines


def _curves(run: Run, last_step: int) -> dict[str, charts.Curve]:
    skipped = [each.step for each in run.metrics if each.skipped]
    loss = charts.curve({m.step: m.loss for m in run.metrics}, last_step, skipped)
    curves = {
        "Training loss": loss,
        "Evaluation loss": charts.curve(run.eval_losses, last_step),
        "Gradient norm": charts.curve({m.step: m.grad_norm for m in run.metrics}, last_step),
        "Learning rate": charts.curve({m.step: m.lr for m in run.metrics}, last_step, log=False),
    }
    # A figure that was never measured is left out. A loss that was never finite is the news.
    return {name: c for name, c in curves.items() if c.stretches or (c is loss and c.flaws)}
