"""One watch over someone's training: its hooks, its findings and its folder."""

import atexit
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from truetune.doctor.causes import ranked
from truetune.doctor.evidence import Subject
from truetune.doctor.examination import Doctor
from truetune.findings import Finding, Stopped, findings_json, strict_json
from truetune.progress import Observer, Run, StepMetrics

SECONDS_BETWEEN_WRITES = 1.0
MOST_NOTES = 10


class Watch:
    """What `truetune.watch` returns. `close` it, or use it as a context, to end the watch."""

    def __init__(self, folder: Path | None, observer: Observer, stop: bool = False) -> None:
        """Without a `folder` nothing is written."""
        self.run = Run(folder=folder or Path())
        self.error: BaseException | None = None
        """What ended the script, for adapters to read as they close."""
        self.leads = is_first_process()
        """Of several processes, only the first speaks and writes."""
        self._has_folder, self._written = folder is not None, 0.0
        self._observer, self._stop = observer, stop
        self._undo = ExitStack()
        self._found: list[Finding] = []
        self._unwritten: list[dict[str, Any]] = []
        self._closed = self._stopped = False

    @property
    def findings(self) -> list[Finding]:
        """So far, the likeliest cause first."""
        return self.run.findings

    def examine(self, subject: Subject) -> Doctor:
        return Doctor(subject, self)

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replace an attribute by `wrap(original)` until the watch ends."""
        original, own = getattr(owner, name), name in vars(owner)
        wrapped = wrap(original)
        setattr(owner, name, wrapped)

        def undo() -> None:
            if vars(owner).get(name) is wrapped:  # or else someone has wrapped ours in turn
                setattr(owner, name, original) if own else delattr(owner, name)

        self.on_close(undo)

    def on_close(self, action: Callable[[], object]) -> None:
        """Actions run last first."""
        self._undo.callback(self.shield()(action))

    @contextmanager
    def shield(self) -> Iterator[None]:
        """A fault of the doctor's becomes a note. Only `Stopped` reaches the user's code."""
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            self.failed("Part of the run", error)

    def failed(self, what: str, error: Exception) -> None:
        self.not_checked(what, f"the doctor itself failed with {error!r:.200}")

    def not_checked(self, what: str, why: str) -> None:
        self.found(
            Finding(
                code="not-checked",
                severity="note",
                message=f"{what} was not checked, because {why}.",
                fix="",
            )
        )

    def found(self, finding: Finding) -> None:
        notes = sum(found.code == "not-checked" for found in self._found)
        too_many = finding.code == "not-checked" and notes >= MOST_NOTES
        if finding in self._found or too_many or not self.leads:
            return
        self._found.append(finding)
        self.run.findings = ranked(self._found)
        if any(kept.message == finding.message for kept in self.run.findings):
            self._observer.found(finding)

    def measured(self, metrics: StepMetrics) -> None:
        self.run.metrics.append(metrics)
        self._unwritten.append(vars(metrics))

    def evaluated(self, step: int, loss: float) -> None:
        self.run.eval_losses[step] = loss
        self._unwritten.append({"step": step, "eval_loss": loss})

    def settle(self, hurry: bool = False) -> None:
        """Bring the folder up to date, and stop the run if that was asked for and is due."""
        if hurry or time.monotonic() > self._written + SECONDS_BETWEEN_WRITES:
            with self.shield():
                self._write()
        if self._stop and not self.run.ok and not (self._stopped or self._closed):
            self._stopped = True
            raise Stopped(*self.findings)

    def close(self, error: BaseException | None = None) -> Run:
        """Take the hooks out, make the checks that need the whole run, and write the report."""
        if not self._closed:
            self._closed, self.error = True, error
            self._undo.close()
            self.error = None
            if not self.run.metrics and not self._found:
                self.not_checked("Training", "no step of a model with token embeddings was seen")
            self.report()
        return self.run

    def close_at_exit(self) -> None:
        def close() -> None:
            crashed = not hasattr(sys, "ps1") and "ipykernel" not in sys.modules
            self.close(getattr(sys, "last_value", None) if crashed else None)

        atexit.register(close)
        self.on_close(lambda: atexit.unregister(close))

    def report(self) -> None:
        with self.shield():
            self._write()
            if self._has_folder and self.leads:
                self._observer.ended(self.run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _write(self) -> None:
        lines, self._unwritten = self._unwritten, []
        self._written = time.monotonic()
        if not (self._has_folder and self.leads):
            return
        folder = self.run.folder
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(strict_json(line)) + "\n" for line in lines)
        text = json.dumps(findings_json(self.findings), indent=2, default=str)
        (folder / "findings.json").write_text(text + "\n", encoding="utf-8")


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
