"""A job's progress on standard error."""

from typing import Any, Self

from rich.text import Text

from truetune.display import report, wording
from truetune.display.gauges import Bar, Lines, gauge_for
from truetune.display.meter import Meter
from truetune.display.rows import highlighted
from truetune.display.screen import Screen, text
from truetune.findings import Finding, Stopped
from truetune.progress import Choice, Observer, Run, ShownRow, StepMetrics

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
LABEL_WIDTH = 15


def finding_lines(screen: Screen, finding: Finding) -> list[Text]:
    label = text(f"{finding.severity}[{finding.code}]: ", STYLES[finding.severity])
    details = {
        "evidence": wording.evidence(finding),
        "confirmed": "by an experiment" if finding.confirmed else "",
        "help": finding.fix,
    }
    return [
        screen.hang(Text(), Text.assemble(label, text(finding.message, "bold"))),
        *(
            screen.hang(Text(f"  {name}: ", "cyan"), text(detail))
            for name, detail in details.items()
            if detail
        ),
    ]


class Terminal(Observer):
    """As a context, it leaves the terminal tidy and shows any finding that stopped the job."""

    def __init__(self) -> None:
        self._screen = Screen(stderr=True)
        self._gauge: Bar | Lines | None = None
        self._shown: list[Finding] = []
        self._open_table = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close_gauge()
        if isinstance(error, Stopped):
            for finding in error.findings:
                self.found(finding)

    def stage(self, doing: str) -> None:
        self._say(text(doing, "dim"))

    def described(self, data: dict[str, Any]) -> None:
        self._table("Data", [(name, text(said)) for name, said in wording.figures(data).items()])

    def sampled(self, row: ShownRow) -> None:
        self._say(*highlighted(self._screen, row, brief=True))

    def chose(self, choices: list[Choice]) -> None:
        lines = [
            (name, Text.assemble(text(value), text(f"  ({why})" if why else "", "dim")))
            for name, value, why in map(wording.choice, choices)
        ]
        self._table("Choices", lines)

    def proved(self, claim: str) -> None:
        self._say(self._screen.hang(Text("proved: ", "green"), text(claim)))

    def found(self, finding: Finding) -> None:
        if finding in self._shown:
            return
        self._shown.append(finding)
        if finding.severity == "error":
            self._close_gauge()
        self._say(*finding_lines(self._screen, finding))

    def failed(self, problem: str) -> None:
        """A wrong call or unreadable input."""
        self._say(Text.assemble(("error: ", STYLES["error"]), text(problem)))

    def started(self, steps: int, done: int) -> None:
        self._gauge = gauge_for(self._screen, Meter(steps, done))

    def stepped(self, metrics: StepMetrics) -> None:
        if self._gauge:
            self._gauge.stepped(metrics)
            if metrics.step == self._gauge.meter.steps:
                self._close_gauge()

    def evaluated(self, step: int, loss: float) -> None:
        self._say(text(f"evaluation loss {wording.evaluation({step: loss})}"))

    def ended(self, run: Run) -> None:
        self._close_gauge()
        if not run.ok:
            self._say(text(f"The run stopped. Its report is {run.folder / report.FILE_NAME}"))

    def _close_gauge(self) -> None:
        gauge, self._gauge = self._gauge, None
        if gauge:
            gauge.close()

    def _table(self, title: str, lines: list[tuple[str, Text]]) -> None:
        """Straight after a table of the same title, it carries that one on."""
        if lines:
            heading = [] if title == self._open_table else [Text(title, "bold")]
            hung = [self._screen.hang(text(f"  {n:<{LABEL_WIDTH}} "), body) for n, body in lines]
            self._say(*heading, *hung)
            self._open_table = title

    def _say(self, *lines: Text) -> None:
        self._open_table = ""
        self._screen.say(*lines)
