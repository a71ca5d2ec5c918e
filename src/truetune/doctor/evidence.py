"""What an adapter tells the doctor about someone's run, in no framework's terms.

An adapter subclasses `Subject`, opens a `Doctor` on it with `Watch.examine(subject)`, and reports:

    doctor.read_data(trained, held_out)   before training, if the data sets can be read
    doctor.wants_detail(number)   before a step: should it carry `Scores` and `Tensors`?
    doctor.stepped(step)          in order; late and in bursts is fine, and saves device syncs
    doctor.evaluated(batches, loss)
    doctor.saved(saved)
    doctor.finish(ending)

Whatever has a default may be left out. The checks that need it are then passed over, and raise no
alarm. An adapter's own code runs inside `with watch.shield():`, so that its faults stay its own.
`truetune.doctor.adapters` says how an adapter is found.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from truetune.doctor.agreement import Arrays

IGNORED = -100
Task = Literal["next-token", "classify", "other", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Worked out from the logits, apart from the run's own loss. Shaped like `Batch.labels`."""

    losses: np.ndarray
    """Each target's cross-entropy; 0 where there is no target."""
    weights: np.ndarray | None = None
    """How much each target counts in the gradient, the loss scale aside: 1 / (the step's targets)
    in a true mean, and NaN where it cannot be told."""
    mistakes: Mapping[str, np.ndarray] = field(default_factory=dict)
    """What `losses` would be after some slip, by words that complete "The loss ..."."""


@dataclass(frozen=True, kw_only=True)
class Pull:
    """What a loss that is no plain cross-entropy does to the logits, by its gradient there."""

    tokens: np.ndarray
    """Shaped like `Batch.labels`: the one logit that is pushed up, or `IGNORED`."""
    across: str = ""
    """Where the logits that pay for it lie, if not beside it, as under a softmax they would: along
    the "rows" or the "positions", or "scattered"."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """One call of the model."""

    ids: np.ndarray | None = None
    """[rows, positions]. None if the model is given embeddings."""
    attended: np.ndarray | None = None
    """Boolean, like `ids`: the mask that the model was given, false on padding."""
    positions: np.ndarray | None = None
    """Like `ids`. A return to 0 within a row starts another row, packed beside it."""
    labels: np.ndarray | None = None
    """What each output is scored against, or `IGNORED`. For next tokens `labels[r, p]` should be
    `ids[r, p + 1]`; for classes there is one per row. Labels that fit neither stay as they came."""
    decoder_ids: np.ndarray | None = None
    """What an encoder-decoder model's decoder was given to read, if the run chose that."""
    meant: np.ndarray | None = None
    """The labels that the batch carried, if the loss was seen to use others."""
    scores: Scores | None = None
    pull: Pull | None = None
    detour: str = ""
    """What was done to the logits before a cross-entropy: a key of `checks.loss.DETOURS`."""
    loss: float | None = None
    """The mean cross-entropy of this batch's targets, where that is known at no cost."""
    native: Any = None
    """The adapter's own, for `Subject.rerun`."""


@dataclass(frozen=True, kw_only=True)
class Tensors:
    """One update, by the model's names for its tensors. Arrays are float32 samples, taken at the
    same places each time. Gradients have the loss scale taken out."""

    before: Arrays
    """Of each tensor that should train."""
    after: Arrays
    asked: Arrays = field(default_factory=dict)
    """The change that the optimiser's rule gives in exact arithmetic, where the rule is known."""
    norms: Mapping[str, float] = field(default_factory=dict)
    """Of each whole gradient; 0 for none. Leave out tensors that may rightly get none."""
    computed: Arrays = field(default_factory=dict)
    """The sum of the gradients of this step's batches."""
    carried: Arrays = field(default_factory=dict)
    """What the gradients held before this step's first batch."""
    applied: Arrays = field(default_factory=dict)
    """What the optimiser was given, clipped or not."""
    rescaled: float = 1.0
    """By how much the run multiplied its gradient after the backward pass, clipping aside."""
    unheld: Sequence[str] = ()
    """Tensors that should train, and that no optimiser holds."""
    frozen_moved: Sequence[str] = ()
    updates: int | None = None
    """The optimiser's own count of them, this one included."""
    repeats: int = 1
    """How often one optimiser stepped on this gradient."""
    silenced: Mapping[str, str] = field(default_factory=dict)
    """Why a tensor's gradient is 0, where that can be seen: a key of `updates.SILENCES`."""


@dataclass(frozen=True, kw_only=True)
class Peer:
    """Another process's part in a step."""

    loss: float
    """Its `Step.loss`."""
    mean: float | None = None
    """Over its own targets, where that is known."""
    targets: int
    tokens: int
    rows: str
    """`fingerprint` of its batches' ids."""
    weights: str = ""
    """`fingerprint` of `Tensors.after`, where each process should hold the same weights."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One update of the weights, or one that a loss scaler discarded."""

    number: int
    """From 1, or from where a resumed run carries on."""
    batches: Sequence[Batch]
    loss: float
    """What the run differentiated, summed over the batches, without the loss scale."""
    lr: float = float("nan")
    grad_norm: float | None = None
    """Before clipping."""
    seconds: float = 0.0
    skipped: bool = False
    tensors: Tensors | None = None
    peers: Sequence[Peer] = ()
    unused: int = 0
    """Further batches that were scored in training mode, and that no backward pass reached."""
    backward_late: bool = False
    """The only backward pass came after the update."""
    idle_clipping: bool = False
    """The gradient was clipped only where there was none, or after the update."""
    dropout: float | None = None
    """The highest rate in force: 0 in evaluation mode."""
    restarted: bool = False
    """An optimiser like the last began with no state, on the weights that the last one left."""


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int | None = None
    """Rows in the embedding table."""
    start: int | None = None
    stops: Sequence[int] = ()
    pad: int | None = None
    unknown: int | None = None
    blank: Sequence[int] = ()
    """Tokens whose embedding was never trained, and is frozen."""
    answer_opening: Sequence[int] = ()
    """The tokens with which the chat template opens the assistant's turn."""
    encode: Callable[[str], list[int]] | None = None
    """Adds no special tokens."""
    decode: Callable[[Sequence[int]], str] | None = None
    """Keeps special tokens."""


@dataclass(frozen=True, kw_only=True)
class Resumed:
    """How many steps each part of a resumed run believes to have been taken."""

    run: int
    optimizer: int | None = None
    schedule: int | None = None
    data: int | None = None
    weights: int | None = None


@dataclass(kw_only=True)
class Setup:
    """What holds for the whole run. An adapter may fill it in as it learns more."""

    task: Task = "unknown"
    """The doctor works "unknown" out from the labels."""
    causal: bool | None = None
    classes: int | None = None
    """Outputs of the head: a classifier's classes, or a language model's tokens."""
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    loss: Literal["plain", "custom", "unknown"] = "unknown"
    """"plain": the run means the mean cross-entropy, so anything else is a fault. "custom": it
    means something else. "unknown": only a multiple of it, or one of `Scores.mistakes`, is one."""
    precision: str = "fp32"
    """Of the arithmetic: "fp32", "bf16" or "fp16"."""
    dtypes: Mapping[str, str] | None = None
    """Of each tensor that should train, in the same words. Empty if nothing is trainable."""
    asked_precisions: Mapping[str, str] = field(default_factory=dict)
    """By who asks, such as {"the launcher": "bf16", "the script": "fp16"}."""
    coarse_optimizer: bool = False
    """It computes in each weight's own type, so that in bf16 Adam's 0.999 becomes 1."""
    optimizer: Mapping[str, float] = field(default_factory=dict)
    """Any of "weight_decay", "momentum", "maximize", and Adam's "eps", "beta1" and "beta2"."""
    adapter_scale: float | None = None
    """LoRA's alpha over its rank."""
    label_smoothing: float = 0.0
    loss_scaling: bool = False
    log_hides_nan: bool = False
    answers_only: bool = False
    """The user asked for no loss on prompts."""
    compares: bool = False
    """Each batch is the chosen rows and then the rejected ones, as in DPO."""
    generates: bool = False
    """The answers are the model's own, as in GRPO, and may be anything."""
    max_length: int | None = None
    closes_cut_rows: bool = False
    """A row that is cut at the limit is given a stop token all the same."""
    shuffled: bool = False
    """The order is known to be drawn at random."""
    rows: int | None = None
    """In the training set."""
    records: Sequence[Mapping[str, Any]] = ()
    """Some rows as the user wrote them (`messages`, `prompt`, ...), each with its `input_ids`."""
    resumed: Resumed | None = None
    processes: int = 1


@dataclass(frozen=True, kw_only=True)
class Change:
    """How a rerun differs from the run. By default: today's weights, no dropout, no update."""

    ids: np.ndarray | None = None
    """In place of the batch's, in the same shape."""
    crop: tuple[slice, slice] | None = None
    """Only these rows and positions, taken after `ids` is put in."""
    training: bool = False
    """In training mode, with the same dropout at every rerun."""
    float32: bool = False
    """Weights and arithmetic."""
    from_start: bool = False
    """With the weights that the run began with."""
    steps: int = 0
    """Updates on this batch, by a fresh optimiser like the run's, at the rate `lr`."""
    lr: float = 0.0
    trace: bool = False
    """Find `Outcome.bad_module`."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    outputs: np.ndarray
    """The first few logits before any update: [rows, positions, few], or [rows, few]."""
    losses: Sequence[float] = ()
    """The mean cross-entropy on `Batch.labels`, at first and after each update. A subject that
    has only the starting weights runs those, and gives no loss for today's."""
    bad_module: str = ""
    """The first whose output is not finite."""


@dataclass(frozen=True, kw_only=True)
class Saved:
    """A saved model beside the trained one."""

    path: str
    missing: Sequence[str] = ()
    """Tensors that a fresh load could not get back."""
    trained: np.ndarray | None = None
    """`Outcome.outputs` of the model in memory, and `loaded` of the saved one, loaded afresh."""
    loaded: np.ndarray | None = None
    untrained: bool = False
    """It is another model, with the weights that the run began with, and no other was saved."""


@dataclass(frozen=True, kw_only=True)
class Ending:
    complete: bool = True
    """The run went its whole length: no crash, interruption or early stop."""
    unfinished: Sequence[Batch] = ()
    """Batches that reached the model, or were about to, and no update."""
    backward_passes: int = 0
    """Since the last update."""
    lossless: bool = False
    """The model was last called without labels, and no loss came of it."""
    schedule: tuple[int, int] | None = None
    """How far the schedule has come, and the length that it was given."""
    stray_schedule: bool = False
    """The schedule that was stepped belongs to an optimiser that was not."""
    silenced: str = ""
    """Why the last loss depended on no trained tensor, as in `Tensors.silenced`."""


class Unable(Exception):
    """An experiment cannot be made. The message completes "It was not checked, because ..."."""


class Subject:
    """A run under watch."""

    setup: Setup
    fixes: Mapping[str, str] = {}
    """Fixes in the user's own terms, by "code/kind" (`evidence["kind"]`) or else by "code". They
    replace the doctor's general ones, and are filled from the evidence: "Set lr={better_lr:g}."."""

    def rerun(self, batch: Batch, change: Change) -> Outcome:
        """Run the model again with something changed, then put everything back: weights,
        gradients, optimiser, modes and random streams. Raises `Unable` for a change that the
        adapter cannot make, or that would not fit in memory."""
        raise Unable("this framework's model cannot be run again")


def fingerprint(arrays: Sequence[np.ndarray]) -> str:
    return hashlib.blake2b(b"".join(a.tobytes() for a in arrays), digest_size=8).hexdigest()
