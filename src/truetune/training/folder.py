"""The run folder. It never takes the place of anything."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from truetune.findings import UsageError, findings_json, strict_json
from truetune.options import RUN_RECORD, Options
from truetune.progress import Choice, Run, StepMetrics
from truetune.training.saved_run import FORMAT

REFUSAL = {"findings.json", "report.html"}
"""All that a job leaves if it stops before step 1. The mended job may take that folder."""
LIBRARIES = ("truetune", "torch", "transformers", "peft")


def refuse_if_taken(out: str | None) -> None:
    """Called before any slow work, so that a wrong --out costs nothing."""
    if out is None or not (path := Path(out)).exists():
        return
    with writing(path):
        free = path.is_dir() and {file.name for file in path.iterdir()} in (set(), REFUSAL)
    if not free:
        raise UsageError(f"{out} is not empty, and is never overwritten. Give another --out.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UsageError(
            f"Cannot write {path}: {reason}. Make room, or give another --out."
        ) from None


def create(out: str | None, model: str) -> Path:
    """Creating the metrics file claims the folder, also against a run that starts beside this."""
    name = re.sub(r"[^\w.-]", "-", Path(model).name) or "run"
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        folder = Path(out or (stem if attempt == 1 else f"{stem}-{attempt}"))
        refuse_if_taken(out)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                (folder / "metrics.jsonl").touch(exist_ok=False)
            except FileExistsError:
                continue
            (folder / "checkpoints").mkdir()
        break
    return folder


def write_config(
    folder: Path, options: Options, choices: list[Choice], record: dict[str, Any]
) -> None:
    """Every option as resolved; and under one key, facts about the run."""
    values = {option.name: getattr(options, option.name) for option in fields(options)}
    if not isinstance(values["eval"], str | float | None):
        values["eval"] = None  # rows in memory
    plan = {choice.name: choice.value for choice in choices}
    values |= {name: plan.pop(name) for name in values.keys() & plan.keys()} | {"out": str(folder)}
    versions = {library: version(library) for library in LIBRARIES}
    values[RUN_RECORD] = {"format": FORMAT, **record, "versions": versions, "plan": plan}
    text = yaml.safe_dump(strict_json(values), sort_keys=False, allow_unicode=True)
    _replace(folder / "config.yaml", text)


def write_findings(run: Run) -> None:
    _replace(run.folder / "findings.json", json.dumps(findings_json(run.findings), indent=2) + "\n")


def append_step(folder: Path, metrics: StepMetrics) -> None:
    line = asdict(metrics)
    if not metrics.skipped:
        del line["skipped"]
    _append(folder, line)


def append_evaluation(folder: Path, step: int, loss: float) -> None:
    _append(folder, {"step": step, "eval_loss": loss})


def _append(folder: Path, line: dict[str, Any]) -> None:
    path = folder / "metrics.jsonl"
    with writing(path), path.open("a") as file:
        file.write(json.dumps(strict_json(line)) + "\n")


def _replace(path: Path, text: str) -> None:
    """A reader, or a kill, meets the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
