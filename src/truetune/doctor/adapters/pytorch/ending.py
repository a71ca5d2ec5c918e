"""What the step that a run left unfinished, and the error that ended it, say about the run."""

from dataclasses import replace

from truetune.doctor.adapters.pytorch import surroundings
from truetune.doctor.adapters.pytorch.calls import Call, as_array
from truetune.doctor.adapters.pytorch.pending import Pending
from truetune.doctor.adapters.pytorch.silence import why_cut_off
from truetune.doctor.adapters.pytorch.subject import TorchSubject
from truetune.doctor.adapters.pytorch.surroundings import Surroundings
from truetune.doctor.evidence import Ending

NO_LOSS = ("NoneType", "'loss'", "did not return a loss", "only for scalar outputs")
"""How Python and the libraries complain when a loss that was not returned is used."""
NO_GRAPH = "does not require grad and does not have a grad_fn"


def unfinished_calls(step: Pending, error: BaseException | None) -> list[Call]:
    crashed = isinstance(error, Exception)
    return [call for call in step.calls if call.reached or (crashed and call is step.calls[-1])]


def ending_of(
    subject: TorchSubject,
    around: Surroundings,
    steps: int,
    left: Pending,
    error: BaseException | None,
) -> Ending:
    """`steps` were taken, and `left` was begun."""
    task, calls = subject.setup.task, unfinished_calls(left, error)
    batches = [call.batch(task) for call in calls]
    lossless = bool(calls) and _gave_no_loss(calls[-1], error)
    labels = surroundings.labels_in(error) if lossless and error else None
    if labels is not None and task == "next-token" and labels.ndim < 2:
        batches[-1] = replace(batches[-1], labels=as_array(labels))
    scheduler = around.scheduler(subject.optimizers)
    return Ending(
        complete=error is None,
        unfinished=batches,
        # Without an optimiser, a script may only want to look at gradients.
        backward_passes=left.passes + left.discarded * bool(subject.optimizers),
        lossless=lossless,
        schedule=surroundings.schedule_progress(scheduler),
        stray_schedule=scheduler is None
        and any(each.last_epoch >= steps for each in around.stray_schedulers()),
        silenced=why_cut_off(subject.model) if NO_GRAPH in str(error) else "",
    )


def _gave_no_loss(call: Call, error: BaseException | None) -> bool:
    bare = call.returned and call.loss is None and not (call.labelled or call.reached)
    return bare and any(words in str(error) for words in NO_LOSS)
