"""Saves the model, and the last stage of proof: loaded afresh, it is the trained one."""

from truetune.doctor import agreement, weights
from truetune.engine.layout import Layout
from truetune.progress import Run
from truetune.training import folder
from truetune.training.journal import Journal
from truetune.training.readiness import Job


def save_and_verify(job: Job, layout: Layout, run: Run, journal: Journal) -> None:
    """Closes the layout, so that only one copy of the model is ever in memory."""
    journal.observer.stage("Saving the model")
    partial = run.folder / ".model.partial"
    with folder.writing(run.model_dir):
        layout.save_model(partial, job.prepared.stop_token_ids)
        job.prepared.save_tokenizer(partial)
        partial.rename(run.model_dir)

    journal.observer.stage("Loading what was saved")
    rows = job.proof_rows()
    trained = layout.measure(rows, "plain", gradients=False).losses, layout.weights()
    allowed = agreement.FLOORS[layout.rounding].loss
    journal.require(weights.check_saved(trained, layout.reload(run.model_dir, rows), allowed))
    journal.proved("the saved model, loaded afresh by the stock libraries, is the trained one")
