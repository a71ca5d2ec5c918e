"""What a command prints on standard output when it is done."""

import shlex
from collections.abc import Iterable

from rich.text import Text

from truetune.display import report, wording
from truetune.display.rows import highlighted
from truetune.display.screen import Screen, text
from truetune.progress import Report, Run, ShownRow


def trained(screen: Screen, run: Run) -> None:
    taken = (f.evidence["step"] for f in run.findings if f.code == "best-step-saved")
    saved = next(taken, max(run.eval_losses, default=0))
    lines = {
        "Evaluation loss": wording.evaluation(
            {step: loss for step, loss in run.eval_losses.items() if step <= saved}
        ),
        "Findings": wording.tally(run.findings) if run.findings else None,
        "Model": run.model_dir,
        "Lowest evaluation loss": run.best_dir if run.best_dir.exists() else None,
        "Report": run.folder / report.FILE_NAME,
    }
    screen.say(
        *(Text.assemble((f"{name}: ", "bold"), text(said)) for name, said in lines.items() if said),
        Text("Try it:", "bold"),
        text("  " + command_to_try(run)),
    )


def command_to_try(run: Run) -> str:
    classifies = any(made.name == "task" and made.value == "classify" for made in run.choices)
    folder = shlex.quote(str(run.folder))
    return f"truetune predict {folder} DATA" if classifies else f"truetune chat {folder}"


def checked(screen: Screen, result: Report) -> None:
    verdict = ("Ready to train", "bold green") if result.ok else ("Not ready to train", "bold red")
    proofs = wording.counted(len(result.proofs), "proof")
    screen.say(Text.assemble(verdict, f": {proofs} passed, {wording.tally(result.findings)}."))


def shown(screen: Screen, rows: Iterable[ShownRow]) -> bool:
    """Whether there was a row to show."""
    row = None
    for row in rows:
        screen.say(*highlighted(screen, row), Text())
    return row is not None
