"""The `truetune` command: its subcommands, and how a failure becomes an exit status."""

import io
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from truetune.cli import jobs
from truetune.display.terminal import Terminal
from truetune.findings import Stopped, UsageError

INTERRUPTED = 128 + signal.SIGINT

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (jobs.train, jobs.check, jobs.show):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"truetune {version('truetune')}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _truetune(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fine-tune language models fast, on a loss that is proved right."""
    if context.invoked_subcommand is None:
        raise UsageError("Give a command, as in `truetune train MODEL DATA`; --help lists them.")


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. Commands find the terminal in `context.obj`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is by default
    terminal = Terminal()
    try:
        with terminal:
            status = app(args, prog_name="truetune", obj=terminal, standalone_mode=False) or 0
    except Stopped as stopped:  # the terminal has shown its findings
        return stopped.exit_status
    except (UsageError, OSError) as error:
        terminal.failed(str(error))
        return UsageError.exit_status
    except typer.TyperException as error:
        terminal.failed(f"{error.format_message().removesuffix('.')}. See --help.")
        return UsageError.exit_status
    if status == INTERRUPTED:
        terminal.stage("Interrupted")
    return status
