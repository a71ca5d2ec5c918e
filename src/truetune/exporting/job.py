"""`export`, from end to end."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from truetune.exporting.card import model_card
from truetune.exporting.comparison import MOST_SHARE, Judge, keeps_what_was_learned
from truetune.exporting.destination import CARD, Destination
from truetune.exporting.hub import Repository
from truetune.exporting.merged import Merged
from truetune.exporting.probes import choose_probes
from truetune.exporting.request import Request
from truetune.exporting.result import Comparison, Export
from truetune.exporting.trained import Trained
from truetune.findings import Finding, Stopped, UsageError
from truetune.progress import Choice, Observer, Report
from truetune.training.journal import Journal
from truetune.training.saved_run import SavedRun

if TYPE_CHECKING:
    from truetune.exporting.gguf_file import Gguf

OVERFLOWS = Finding(
    code="activation-overflow",
    severity="warning",
    message="This model's activations reach the limit of f16, so a server that computes in it may "
    "give nonsense.",
    fix="Leave --dtype out.",
)


def export(run: SavedRun, request: Request, observer: Observer) -> Export:
    destination = request.destination
    repository = (
        None if request.repository is None else Repository(request.repository, request.public)
    )
    trained = Trained(run)
    journal = Journal(Report(), observer)
    if repository:
        trained.withhold_system()
        if trained.system:
            why = "it is never published: send it with each request"
            journal.chose([Choice("system prompt", "left out", why)])
    form = _format(trained, destination, request)
    dtypes = [request.dtype] if request.dtype else form.dtypes()

    observer.stage("Loading the trained model")
    destination.refuse_if_full(form.size(dtypes[0]))
    probes = choose_probes(trained)
    judge = Judge(trained, probes.rows)
    if judge.overflows_f16 and isinstance(form, Merged):
        if request.dtype == "f16":
            journal.record([OVERFLOWS])
        dtypes = [dtype for dtype in dtypes if dtype != "f16" or request.dtype]
    why = "as asked" if request.dtype else "it keeps what was learned"
    for dtype in dtypes:
        with destination.staged(form.size(dtype)) as stage:
            observer.stage(f"Writing the weights in {dtype}")
            form.write(stage, dtype)
            observer.stage(f"Comparing with the trained model on {probes.origin}")
            comparison = judge.compare(*form.read(stage, dtype))
            if not keeps_what_was_learned(comparison) and dtype != dtypes[-1]:
                why = f"in {dtype}, too much of what was learned is rounded away"
                continue
            journal.chose([Choice("dtype", dtype, why)])
            _give_verdict(comparison, dtype, journal)
            if not isinstance(form, Merged):
                form.accompany(stage, journal)
            commands = form.commands(dtype, stage)
            card = model_card(trained, destination.name, request.format, dtype, comparison)
            (stage / destination.card).write_text(card, encoding="utf-8")
            files = destination.publish(stage)
            break

    done = Export(
        path=form.path,
        dtype=dtype,
        comparison=comparison,
        commands=commands,
        **vars(journal.report),
    )
    if repository:
        observer.stage(f"Uploading to {repository.name}")
        done.url = repository.push(_to_publish(files, destination))
    return done


def _format(trained: Trained, destination: Destination, request: Request) -> "Merged | Gguf":
    if request.format == "merged":
        return Merged(trained, destination)
    if find_spec("gguf") is None:
        raise UsageError("--format gguf needs the gguf package: pip install 'truetune[gguf]'")
    from truetune.exporting.gguf_file import Gguf

    return Gguf(trained, destination, request.dtype)


def _give_verdict(comparison: Comparison, dtype: str, journal: Journal) -> None:
    if keeps_what_was_learned(comparison):
        return journal.proved("the export, read afresh, keeps what the run learned")
    evidence = {
        "divergence": comparison.divergence,
        "share": comparison.share,
        "allowed": MOST_SHARE,
    }
    if dtype == "f32" or not comparison.divergence < float("inf"):
        raise Stopped(
            Finding(
                code="saved-model-differs",
                severity="error",
                message=f"Read afresh, the export in {dtype} is not the trained model, and was "
                f"not kept. It has {comparison}.",
                evidence=evidence,
                fix="Serve the run's model folder as it is, and report this fault with config.yaml."
                if dtype == "f32"
                else "Leave --dtype out.",
                confirmed=True,
            )
        )
    finding = Finding(
        code="export-lossy",
        severity="warning",
        message=f"Rounding to {dtype} blurs what the run learned: the export has {comparison}.",
        evidence=evidence,
        fix="Try it on your own questions, or leave --dtype out for one that keeps the run's work.",
        confirmed=True,
    )
    return journal.record([finding])


def _to_publish(files: list[Path], destination: Destination) -> dict[str, Path]:
    """The Modelfile stays at home: it holds the system prompt."""
    return {
        CARD if file.name == destination.card else file.name: file
        for file in files
        if file.name != destination.modelfile
    }
