"""`truetune watch`: someone's script, unchanged, with the doctor attached."""

import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from truetune import api
from truetune.findings import Stopped, UsageError

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
"""Whatever follows SCRIPT is the script's."""


def watch(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python training script.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]", help="The script's own arguments.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="For the findings. Default: a new folder under runs/."),
    ] = None,
    stop: Annotated[bool, typer.Option("--stop", help="End the script at an error.")] = False,
) -> None:
    """Run anyone's training script, and name what is wrong with it."""
    if not script.is_file():
        raise UsageError(f"{script} is no file. Give a Python script, after watch's own options.")
    from truetune.doctor.script import run_script

    watching = api.open_watch(script.stem, out, stop)
    error = run_script(watching, script, args or [])
    if isinstance(error, Exception) and not isinstance(error, Stopped):
        _print_as_python_would(error, script)
    run = watching.close(error)
    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise error
    if error or not run.ok:
        raise typer.Exit(Stopped.exit_status)


def _print_as_python_would(error: Exception, script: Path) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames, file=sys.stderr)
