"""The commands as Python functions. Heavy imports wait for the call, so that `--help` is quick."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from truetune import collector
from truetune.exporting.result import Export
from truetune.findings import UsageError
from truetune.kinds import MODEL
from truetune.options import Options
from truetune.progress import Explanation, Observer, Report, Run, ShownRow

if TYPE_CHECKING:
    from truetune.data.prepare import Prepared
    from truetune.doctor.session import Watch
    from truetune.training.using.tuned import Tuned

Model = str | os.PathLike[str]


@contextmanager
def _importing() -> Iterator[None]:
    """torch and transformers make no garbage as they load, and looking for it takes a second."""
    with collector.paused():
        try:
            yield
        finally:
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()  # into the oldest generation, which is seldom walked


def train(
    model: Model | None = None,
    data: Any = None,
    *,
    observer: Observer | None = None,
    **options: Any,
) -> Run:
    """Check, train, evaluate, save, and verify what was saved.

    `options` are the fields of `Options`, and `config`, a YAML file of them. Progress goes to
    standard error unless an `observer` is given. Raises `Stopped` on an error finding and
    `UsageError` on a wrong call or unreadable input. `train(out=RUN, resume=True)` resumes.
    """
    model = None if model is None else MODEL.take("MODEL", model)
    named = Options.named(model, data, **options)
    settings = Options(**named)
    if not settings.resume and (model is None or data is None):
        raise UsageError("Give MODEL and DATA; or to carry a run on, --resume --out RUN.")
    from truetune.display.observers import watching
    from truetune.display.trackers import refuse_missing

    refuse_missing(settings.report_to or ())
    with _importing():
        from truetune.training import job
    with watching(observer) as shown:
        return job.train(model, data, settings, shown, named)


def check(
    model: Model | Any, data: Any = None, *, observer: Observer | None = None, **options: Any
) -> Report:
    """All that `train` does before step 1. Writes no run, and returns error findings too.

    `check(trainer)` rehearses a few steps of a transformers Trainer, and leaves it as it was.
    """
    if data is None:
        if isinstance(model, str | os.PathLike) or options:
            raise UsageError("Give a model and data, or else a transformers Trainer alone.")
        from truetune.display.terminal import Terminal
        from truetune.doctor.adapters import rehearsal
        from truetune.doctor.session import Watch

        return rehearsal.check(Watch(None, observer or Terminal()), model)
    model, settings = _job(model, data, options)
    from truetune.display.observers import watching

    with _importing():
        from truetune.training import job
    with watching(observer) as shown:
        return job.check(model, data, settings, shown)


def show(model: Model, data: Any, **options: Any) -> Iterator[ShownRow]:
    """Every training sequence as the model sees it, in the data's order."""
    return prepared(model, data, **options).shown()


def prepared(model: Model, data: Any, **options: Any) -> "Prepared":
    model, settings = _job(model, data, options)
    with _importing():
        from truetune.data.prepare import prepare
    return prepare(model, data, settings)


def _job(model: Model, data: Any, options: dict[str, Any]) -> tuple[str, Options]:
    name = MODEL.take("MODEL", model)
    return name, Options(**Options.named(name, data, **options))


def watch(
    *objects: Any,
    out: str | os.PathLike[str] | None = None,
    stop: bool = False,
    observer: Observer | None = None,
    **details: Any,
) -> Any:
    """Attach the doctor to a Trainer, a model and its optimiser, a Keras model or a JAX step.

    Returns the `Watch`, or for JAX the step to call. Findings are shown as they arise, and written
    to `out`. With `stop`, an error finding raises `Stopped`. The watch ends with its `close()` or
    its `with` block, or else when Python exits.
    """
    from truetune.doctor import adapters

    opened = open_watch("watch", out, stop, observer)
    attached = adapters.attach(opened, *objects, **details)
    opened.close_at_exit()
    return attached


def open_watch(
    name: str, out: str | os.PathLike[str] | None, stop: bool, observer: Observer | None = None
) -> "Watch":
    from truetune.display.observers import Reporting
    from truetune.display.watching import Bystander
    from truetune.doctor.session import Watch, is_first_process
    from truetune.training import folder

    path = None
    if is_first_process():
        with folder.claimed(os.fspath(out or folder.new_name(name)), resuming=False) as claimed:
            path = claimed.absolute()  # the script may change its working directory
    return Watch(path, Reporting(observer or Bystander()), stop)


def explain(log: str | os.PathLike[str] | IO[Any]) -> Explanation:
    """The symptoms in a training log, with their likely causes. Runs nothing and confirms nothing.

    `log` is a file, a run's folder, or an open file such as `io.StringIO(pasted_text)`.
    """
    from truetune.doctor.logs import explanation

    return explanation.explain(log)


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    dtype: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    observer: Observer | None = None,
) -> Export:
    """Write a run's model in the `format` "merged" or "gguf", and compare it with the trained one.

    `out` is a new folder, or a file that ends in .gguf. With no `dtype`, it takes the smallest
    float that keeps what was learned. `push_to_hub` is a new repository, private unless `public`.
    """
    from truetune.exporting.request import Request
    from truetune.training.saved_run import open_run

    saved, request = open_run(run), Request.of(out, format, dtype, push_to_hub, public)
    from truetune.display.observers import watching

    with _importing():
        from truetune.exporting import job
    with watching(observer) as shown:
        return job.export(saved, request, shown)


def evaluate(
    run: str | os.PathLike[str],
    data: Any = None,
    *,
    answer_pattern: str | re.Pattern[str] | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    observer: Observer | None = None,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """The scores of the "base" and the "tuned" model on `data`, or on the run's held-out rows.

    `options` are those of the run that may be given anew, such as `columns` and `device`.
    """
    from truetune.training.saved_run import open_run

    saved = open_run(run)
    from truetune.display.observers import watching

    with _importing():
        from truetune.training.using import evaluation
        from truetune.training.using.kit import Kit
    with watching(observer) as shown:
        kit = Kit(saved, options, shown)
        return evaluation.evaluate(kit, data, answer_pattern, max_new_tokens, limit)


def load(
    run: str | os.PathLike[str], *, observer: Observer | None = None, **options: Any
) -> "Tuned":
    """A run's model, to `chat` and `predict` with. `options` are as in `evaluate`."""
    from truetune.training.saved_run import open_run

    saved = open_run(run)
    from truetune.display.terminal import Terminal

    with _importing():
        from truetune.training.using.kit import Kit
        from truetune.training.using.tuned import Tuned
    return Tuned(Kit(saved, options, observer or Terminal()))
