"""`train` and `check`, from end to end."""

from contextlib import closing
from pathlib import Path
from typing import Any

from truetune.findings import Stopped
from truetune.options import Options
from truetune.progress import Observer, Report, Run
from truetune.training import folder
from truetune.training.guard import Symptom, cause_of
from truetune.training.journal import Journal
from truetune.training.loop import Loop
from truetune.training.readiness import Job, make_ready, plan_job
from truetune.training.saving import save_and_verify


def check(model: str, data: Any, options: Options, observer: Observer) -> Report:
    journal = Journal(Report(), observer)
    try:
        make_ready(plan_job(model, data, options, journal), journal).close()
    except Stopped as stopped:
        journal.record(stopped.findings)
    return journal.report


def train(model: str, data: Any, options: Options, observer: Observer) -> Run:
    folder.refuse_if_taken(options.out)
    journal = Journal(Report(), observer)
    run = None
    try:
        job = plan_job(model, data, options, journal)
        with closing(make_ready(job, journal)) as layout:
            journal.report = run = _open_run(job, data, journal.report)
            try:
                symptom = Loop(job, layout, run, journal).run()
                save_and_verify(job, layout, run, journal)
            except Symptom as stop:
                symptom = stop.finding
        if symptom:
            observer.stage("Looking for the cause")
            journal.require([cause_of(symptom, job)])
        return run
    except Stopped as stopped:
        journal.record(stopped.findings)
        if run is None and options.out is not None:
            run = Run(folder=Path(options.out), **vars(journal.report))
        raise Stopped(*journal.report.findings) from None
    finally:
        if run:
            folder.write_findings(run)
            observer.ended(run)


def _open_run(job: Job, data: Any, report: Report) -> Run:
    run = Run(folder=folder.create(job.options.out, job.model), **vars(report))
    source = _lasting(str(data)) if isinstance(data, str | Path) else None
    record = {"model": _lasting(job.model), "data": source, "fingerprint": job.prepared.fingerprint}
    folder.write_config(run.folder, job.options, run.choices, record)
    folder.write_findings(run)
    return run


def _lasting(name: str) -> str:
    """A path that works from any folder, or a Hub name as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name
