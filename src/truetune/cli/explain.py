"""The command that reads a log, or describes a finding's code."""

import json
import os
import re
import sys
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

from truetune import api
from truetune.display import explained
from truetune.display.screen import Screen
from truetune.doctor import catalogue
from truetune.findings import Stopped, UsageError, findings_json


def explain(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="LOG|RUN|CODE",
            help="A log file, a run's folder, or a code such as loss-flat. "
            "Without it, or with -, the log is read from standard input.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Read a training log, or describe a finding's code."""
    screen = Screen()
    if what not in (None, "-") and (page := _page(what)):
        if as_json:
            screen.verbatim([json.dumps({"findings": [], "page": asdict(page)}, indent=2)])
        else:
            explained.page(screen, page.code, page.sections())
        return
    if what is None and sys.stdin.isatty():
        raise UsageError("Give a log, a run's folder or a code; or give - and paste a log.")
    if "numpy" not in sys.modules:  # starting its threads takes longer than most logs do
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    result = api.explain(sys.stdin.buffer if what in (None, "-") else what)
    if as_json:
        whole = {**findings_json(result.findings), "log": result.log, "remarks": result.remarks}
        screen.verbatim([json.dumps(whole, indent=2)])
    else:
        explained.log(screen, result)
    if not result.ok:
        raise typer.Exit(Stopped.exit_status)


def _page(what: str) -> catalogue.Page | None:
    """A code wins over a file of the same name, which `./NAME` reaches."""
    if not re.fullmatch(r"[\w-]{1,60}", what):
        return None
    pages = catalogue.pages()
    code = what.lower().replace("_", "-")
    if code in pages or Path(what).exists():
        return pages.get(code)
    near = get_close_matches(code, pages)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"The codes: {', '.join(pages)}."
    raise UsageError(f"{what} is no file, folder or code. {hint}")
