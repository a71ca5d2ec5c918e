"""What truetune found, as data, and the two ways in which a command fails."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    severity: Severity
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str
    confirmed: bool = False
    """True only after an experiment."""


class TruetuneError(Exception):
    """A failure that a user can cause, shown without a traceback."""

    exit_status: int


class UsageError(TruetuneError):
    """A wrong call or unreadable input. The message names the cause and the way past it."""

    exit_status = 2


class Stopped(TruetuneError):
    """The run cannot give what its user meant. At least one of `findings` is an error."""

    exit_status = 1

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(f"{f.code}: {f.message} Fix: {f.fix}" for f in errors(self.findings))


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def findings_json(findings: Iterable[Finding]) -> dict[str, Any]:
    """The object that `findings.json` and `--json` hold."""
    return {"findings": [strict_json(asdict(finding)) for finding in findings]}


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the text "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
