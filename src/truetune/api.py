"""The commands as Python functions. Heavy imports wait for the call, so that `--help` is quick."""

import os
from collections.abc import Iterator
from typing import Any

from truetune.options import Options
from truetune.progress import Observer, Report, Run, ShownRow

Model = str | os.PathLike[str]


def train(model: Model, data: Any, *, observer: Observer | None = None, **options: Any) -> Run:
    """Check, train, evaluate, save, and verify what was saved.

    `options` are the fields of `Options`, and `config`, a YAML file of them. Progress goes to
    standard error unless an `observer` is given. Raises `Stopped` on an error finding and
    `UsageError` on a wrong call or unreadable input.
    """
    settings = Options.gather(**options)
    from truetune.display.observers import watching
    from truetune.training import job

    with watching(observer) as shown:
        return job.train(os.fspath(model), data, settings, shown)


def check(model: Model, data: Any, *, observer: Observer | None = None, **options: Any) -> Report:
    """All that `train` does before step 1. Writes no run, and returns error findings too."""
    settings = Options.gather(**options)
    from truetune.display.observers import watching
    from truetune.training import job

    with watching(observer) as shown:
        return job.check(os.fspath(model), data, settings, shown)


def show(model: Model, data: Any, **options: Any) -> Iterator[ShownRow]:
    """Every training sequence as the model sees it, in the data's order."""
    settings = Options.gather(**options)
    from truetune.data.prepare import prepare

    return prepare(os.fspath(model), data, settings).shown()
