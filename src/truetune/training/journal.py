"""Keeps a job's report and tells its observer, so that the two never differ."""

from collections.abc import Iterable

from truetune.findings import Finding, Stopped, errors
from truetune.progress import Choice, Observer, Report


class Journal:
    def __init__(self, report: Report, observer: Observer) -> None:
        self.report, self.observer = report, observer

    def chose(self, choices: list[Choice]) -> None:
        self.report.choices += choices
        self.observer.chose(choices)

    def proved(self, claim: str) -> None:
        self.report.proofs.append(claim)
        self.observer.proved(claim)

    def record(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding not in self.report.findings:
                self.report.findings.append(finding)
                self.observer.found(finding)

    def require(self, findings: Iterable[Finding]) -> None:
        """Records the findings, and stops the job if one is an error."""
        findings = list(findings)
        self.record(findings)
        if errors(findings):
            raise Stopped(*self.report.findings)
