"""What `explain` prints."""

from collections.abc import Mapping

from rich.text import Text

from truetune.display import wording
from truetune.display.screen import Screen, text
from truetune.display.terminal import finding_lines
from truetune.progress import Explanation


def log(screen: Screen, result: Explanation) -> None:
    counts = (
        wording.counted(len(result.losses), "training loss", "training losses"),
        wording.counted(len(result.eval_losses), "evaluation"),
    )
    screen.say(Text.assemble(text(result.log, "bold"), f": {', '.join(counts)}"))
    if result.losses or result.eval_losses:
        from truetune.display.plot import plot  # here, so that `--help` does not wait for numpy

        curves = result.losses, result.eval_losses
        screen.say(*plot(*curves, result.unit, screen.width, ascii_only=screen.options.ascii_only))
    for finding in result.findings:
        screen.say(Text(), *finding_lines(screen, finding))
    closing = "The log shows no symptom."
    if result.findings:
        closing = (
            "A log shows symptoms. `truetune watch SCRIPT` tests causes by experiment, and "
            "`truetune explain CODE` describes each."
        )
    screen.say(Text(), *(screen.hang(Text(), text(line)) for line in (*result.remarks, closing)))


def page(screen: Screen, code: str, sections: Mapping[str, str]) -> None:
    screen.say(Text(code, "bold"))
    for heading, words in sections.items():
        screen.say(Text(), Text(heading, "cyan"), screen.hang(Text("  "), Text(words)))
