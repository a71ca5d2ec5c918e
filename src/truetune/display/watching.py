"""The doctor's voice on standard error, beside the output of someone else's script."""

from truetune.display import report, wording
from truetune.display.screen import text
from truetune.display.terminal import Terminal
from truetune.progress import Run


class Bystander(Terminal):
    """It stops nothing, and ends on the likeliest cause, which a long log would bury."""

    def __init__(self) -> None:
        super().__init__()
        self._verdict = ""

    def ended(self, run: Run) -> None:
        steps = wording.counted(len(run.metrics), "step")
        verdict = f"truetune watched {steps}: {wording.tally(run.findings)}."
        if run.findings and (first := run.findings[0]).severity != "note":
            verdict += f" Begin with {first.code}: {first.fix}"
        if verdict != self._verdict:
            self._verdict = verdict
            self._say(text(verdict, "bold"), text(f"Its report is {run.folder / report.FILE_NAME}"))
