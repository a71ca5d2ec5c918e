"""A log, or a run's folder, read and diagnosed."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, get_args

from truetune.doctor.logs import reading
from truetune.doctor.logs.history import History
from truetune.doctor.logs.symptoms import diagnose
from truetune.doctor.logs.table import Series
from truetune.findings import Finding, Severity, UsageError, errors
from truetune.progress import Explanation

Log = str | os.PathLike[str] | IO[Any]


def explain(log: Log) -> Explanation:
    if not isinstance(log, str | os.PathLike):
        name = "standard input" if (name := getattr(log, "name", "")) in ("<stdin>", 0) else name
        name = str(name or "The log")
        content = log.read(reading.MOST_BYTES + 1)
        content = content.encode(errors="replace") if isinstance(content, str) else content
        return _explained(name, reading.parse(name, (content, False)), [])
    path = Path(log)
    try:
        if not path.is_dir():
            return _explained(str(path), reading.read([path]), [])
        if (record := path / "findings.json").is_file():
            return _of_run(path, record)
        files = reading.find(path)
        return _explained(str(files[0]), reading.read(files), [])
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _of_run(folder: Path, record: Path) -> Explanation:
    """A run that stopped before its first step has findings and no log."""
    try:
        recorded = list(map(_finding, json.loads(record.read_bytes())["findings"]))
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{record} is damaged. Name the folder's metrics.jsonl instead.") from None
    metrics = folder / "metrics.jsonl"
    has_steps = metrics.is_file() and metrics.stat().st_size
    return _explained(str(folder), reading.read([metrics]) if has_steps else History(), recorded)


def _finding(fields: Any) -> Finding:
    finding = Finding(**fields)
    texts = finding.code, finding.message, finding.fix, {**finding.evidence}.get("symptom", "")
    if finding.severity not in get_args(Severity) or any(type(each) is not str for each in texts):
        raise ValueError(fields)
    return finding


def _explained(name: str, history: History, recorded: list[Finding]) -> Explanation:
    """What a run recorded comes first. Where that names a cause, the symptoms are its echoes."""
    diagnosis = diagnose(history)
    known = {f.code for f in recorded} | {f.evidence.get("symptom") for f in recorded}
    if "steps-skipped" in known:
        known.add("loss-not-finite")
    fresh = [] if errors(recorded) else [f for f in diagnosis.findings if f.code not in known]
    # Nothing is tried here, so nothing is confirmed here. findings.json keeps the run's own word.
    quoted = [
        replace(f, confirmed=False, evidence={**f.evidence, "from": "findings.json"})
        for f in recorded
    ]
    return Explanation(
        log=name,
        unit=history.unit,
        losses=_points(history.loss),
        eval_losses=_points(history.eval_loss),
        findings=quoted + fresh,
        remarks=diagnosis.remarks if history.loss or history.eval_loss else [],
    )


def _points(series: Series) -> dict[float, float]:
    return dict(zip(series.at.tolist(), series.values.tolist(), strict=True))
