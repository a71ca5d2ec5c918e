"""Carrying a run on: what may change, what may not, and the proof that nothing was lost."""

import os
import shlex
from collections.abc import Collection
from dataclasses import Field, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.rows import Row
from truetune.doctor.agreement import FLOORS
from truetune.engine.hardware import hardware
from truetune.engine.layout import Layout, Misfit
from truetune.findings import UsageError
from truetune.options import Options, flag
from truetune.progress import Choice, Report, Run
from truetune.training import folder
from truetune.training.checkpoints import Checkpoints
from truetune.training.journal import Journal
from truetune.training.readiness import Job
from truetune.training.record import PATHS, is_local
from truetune.training.saved_run import SavedRun, open_run

HARMLESS = {"out", "resume", "save_every", "keep_checkpoints", "report_to", "eval_every"}
"""With the options of the machine, all that may change. `PATHS` are judged by their rows."""
NEVER_RECALLED = {"trust_remote_code"}
"""A run's folder may be someone else's, and cannot give leave to run code."""
ARITHMETIC = {"precision", "fp32_modules"}
PORTABLE = ARITHMETIC | {"engine"}
"""The options of the machine that follow a run to other hardware, if they were asked for."""
SAME_MACHINE_SHARE = 0.2
"""Of the usual allowance for rounding."""


@dataclass(frozen=True)
class Request:
    """A job as its user put it; on a resume, completed from the earlier run."""

    model: str
    data: Any
    asked: Options
    options: Options
    """`asked`, with all that the earlier run derived."""
    earlier: SavedRun | None = None
    memory: dict[str, int] | None = None
    """The earlier memory plan, if it suits this machine."""

    def recalled(self, choice: Choice) -> Choice:
        """What was derived earlier keeps its reason, though it now looks asked for."""
        if self.earlier and getattr(self.earlier.options, choice.name, None) is not None:
            settled = getattr(self.options, choice.name)
            if choice.name not in PATHS and settled == getattr(self.earlier.options, choice.name):
                return replace(choice, why=self.earlier.record["why"].get(choice.name, choice.why))
        return choice


def command(run: Path) -> str:
    return shlex.join(["truetune", "train", "--resume", "--out", str(run)])


def request(model: str | None, data: Any, options: Options, named: Collection[str]) -> Request:
    """`named` are the options that were given, even if with their default values."""
    if options.resume and options.out is None:
        raise UsageError("--resume needs --out, the folder of the run to carry on.")
    if options.resume and options.out and folder.holds_run(Path(options.out)):
        return _carried_on(open_run(options.out), model, data, options, named)
    if model is None or data is None:
        raise UsageError(f"{options.out} holds no run yet. Give MODEL and DATA to start one.")
    return Request(model, data, options, options)


def _carried_on(
    earlier: SavedRun, model: str | None, data: Any, options: Options, named: Collection[str]
) -> Request:
    record, before = earlier.record, Options.gather(**earlier.record["asked"])
    given = {name: getattr(options, name) for name in named}
    machine = {option.name for option in fields(Options) if _is_machine(option)}
    free = HARMLESS | NEVER_RECALLED | machine | set(PATHS)
    if before.patience:  # the evaluations decide where the run ends
        free.remove("eval_every")
    if not before.adapter:  # it is no file that has moved
        free.remove("adapter")
    changed = {
        name: value
        for name, value in given.items()
        if name in PATHS or value not in (getattr(before, name), getattr(earlier.options, name))
    }
    _refuse_changes(earlier, {name: changed[name] for name in sorted(changed.keys() - free)})

    moved = record["hardware"] != hardware()
    left_behind = NEVER_RECALLED | (machine - PORTABLE if moved else set())
    kept = {name: value for name, value in record["asked"].items() if name not in left_behind}
    asked = Options(**kept | {name: given[name] for name in given.keys() & free})
    derived = {
        option.name: getattr(earlier.options, option.name)
        for option in fields(Options)
        if option.name not in free
    }
    derived["eval_every"] = asked.eval_every or earlier.options.eval_every
    if alike := not moved and not machine & changed.keys():
        derived |= {name: getattr(earlier.options, name) for name in ARITHMETIC}
    model, data = model or record["model"], record["data"] if data is None else data
    memory = record["memory"] if alike else None
    return Request(model, data, asked, replace(asked, **derived), earlier, memory)


def _is_machine(option: Field[Any]) -> bool:
    return bool(option.metadata["group"] == "Machine")


def _refuse_changes(earlier: SavedRun, changes: dict[str, Any]) -> None:
    if changes:
        said = "; ".join(
            f"{flag(name)} was {_spelt(getattr(earlier.options, name))}, and is now {_spelt(value)}"
            for name, value in changes.items()
        )
        raise UsageError(
            f"That would alter the run in {earlier.folder}: {said}. To carry it on as it was: "
            f"{command(earlier.folder)}. For a new run, give another --out."
        )


def _spelt(value: Any) -> str:
    return "not set" if value is None else repr(value)


def refuse_missing_files(request: Request) -> None:
    if request.earlier is None:
        return
    run, record = request.earlier.folder, request.earlier.record
    if request.data is None:
        raise UsageError(f"{run} was trained on rows in memory. Give the same data again.")
    if request.asked.eval is None and "eval" in record["asked"]:
        raise UsageError(f"{run} was evaluated on rows in memory. Give the same --eval again.")
    sources = {"MODEL": request.model, "DATA": request.data}
    sources |= {flag(name): getattr(request.asked, name) for name in PATHS}
    for name, source in sources.items():
        if isinstance(source, str) and os.path.isabs(source) and not is_local(source):  # noqa: PTH117
            what = name if name.startswith("-") else "MODEL and DATA"
            raise UsageError(f"{name} of {run} is not at {source}. Give {what} as they lie now.")


def refuse_other_data(earlier: SavedRun, job: Job, report: Report) -> None:
    if job.prepared.fingerprint == earlier.record["fingerprint"]:
        return
    counts = [
        f"{name.replace('eval_', 'evaluation ')} from {then:,} to {report.data[name]:,}"
        for name, then in earlier.record["counts"].items()
        if report.data[name] != then
    ]
    change = ", ".join(counts) or "as many rows and tokens, but other ones or in another order"
    raise UsageError(
        f"The data has changed since {earlier.folder} began: {change}. Give the DATA, --eval, "
        "chat template and tokenizer that it had, or another --out for a new run."
    )


def is_finished(earlier: SavedRun) -> bool:
    return bool(earlier.record["finished"]) and (earlier.folder / "model").is_dir()


def finished_run(earlier: SavedRun) -> Run:
    """As its folder tells it."""
    values = vars(earlier.options) | earlier.record["plan"]
    metrics, eval_losses = folder.read_metrics(earlier.folder)
    return Run(
        folder=earlier.folder,
        choices=[Choice(name, values[name], why) for name, why in earlier.record["why"].items()],
        findings=folder.read_findings(earlier.folder),
        metrics=metrics,
        eval_losses=eval_losses,
    )


def probe_rows(job: Job) -> list[dict[str, Any]]:
    """Fit for JSON. A checkpoint keeps them, so that a later version need not choose the same."""
    return [
        {"ids": r.ids.tolist(), "is_target": r.is_target.tolist()} for r in job.proof_rows("cpu")
    ]


def probe(rows: list[dict[str, Any]], layout: Layout) -> np.ndarray:
    return layout.evaluate(
        [Row(np.array(r["ids"], np.int32), np.array(r["is_target"])) for r in rows]
    )


def restore(job: Job, layout: Layout, checkpoints: Checkpoints, journal: Journal) -> None:
    """A checkpoint holds no frozen weights, so only the losses can show that those are the same."""
    if (state := checkpoints.latest) is None:
        return
    path = checkpoints.of_step(state.step)
    way_on = "Give the MODEL that the run began with, or another --out for a new run."
    try:
        layout.restore(path)
    except Misfit as misfit:
        raise UsageError(f"{job.model} does not fit {path}: {misfit}. {way_on}") from None
    then, now = np.array(state.probe), probe(state.probe_rows, layout)
    gaps = np.abs(now - then) / np.maximum(1, np.abs(then))
    gaps = gaps[np.isfinite(gaps)]
    allowed = max(FLOORS[state.rounding].loss, FLOORS[layout.rounding].loss)
    if (state.rounding, state.hardware) == (layout.rounding, hardware()):
        allowed *= SAME_MACHINE_SHARE
    if gaps.sum() > allowed * len(gaps):
        raise UsageError(
            f"The model has changed since {path} was saved: with {job.model}, the losses of the "
            f"same rows differ by {gaps.mean():.2%}. {way_on}"
        )
    journal.proved(f"restored to step {state.step:,}, the model gives the losses that it gave then")
