"""All that comes before step 1: the data and its proof, the schedule, the model and its proof."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

from truetune.data.order import step_indices
from truetune.data.prepare import Prepared, prepare
from truetune.data.rows import Row
from truetune.data.sharing import share_saved
from truetune.data.vocabulary import is_encoder
from truetune.doctor import curve
from truetune.engine import loading, quantization, tpu
from truetune.engine.arrangements import LONGEST_PROOF_ROW
from truetune.engine.layout import Layout
from truetune.engine.machine import choose_machine
from truetune.engine.objectives import ClassLabel, NextToken, Objective
from truetune.engine.one_device import OneDevice
from truetune.engine.paths import Workload
from truetune.engine.subject import Needs
from truetune.findings import Finding, Stopped
from truetune.options import Options
from truetune.progress import Choice
from truetune.training import remedies
from truetune.training.data_proof import describe, prove_data
from truetune.training.journal import Journal
from truetune.training.launcher import arrangement
from truetune.training.launcher.remote import Remote
from truetune.training.path_proof import SHORTEST, NotFinite, choose_path, proof_rows
from truetune.training.schedule import Schedule, plan_schedule

STEPS_LOOKED_AT = 200
"""The memory plan and the graphs' shapes are made from this many steps, and suit any other."""
PROOF_ROW_LENGTH = {"cuda": LONGEST_PROOF_ROW, "mps": 64, "cpu": 32, "tpu": 32}


@dataclass
class Job:
    """What is to be trained, and how."""

    model: str
    options: Options
    prepared: Prepared
    schedule: Schedule
    width: int
    """The model's hidden size."""
    objective: Objective
    quantised_as: str | None
    """The checkpoint's own form."""
    encoder: bool = False
    """A classifier that reads text both ways."""
    memory: dict[str, int] | None = None
    """The memory plan: the run's own, or before that the one that it is to follow."""

    def steps(self, done: int = 0) -> Iterator[list[Row]]:
        train, schedule = self.prepared.train, self.schedule
        order = step_indices(len(train), schedule.batch_size, self.options.seed, schedule.steps)
        return map(train.take, islice(order, done, None))

    @property
    def longest(self) -> int:
        return max(self.prepared.train.longest, self.prepared.eval.longest, SHORTEST)

    def proof_rows(self, device: str | None = None) -> list[Row]:
        length = PROOF_ROW_LENGTH[device or self.options.device or "cpu"]
        return proof_rows(
            next(self.steps()), length, self.prepared.special_token_ids, self.objective.pools
        )

    def load(self) -> Layout:
        """The base model, with a fresh adapter and optimiser."""
        data = self.prepared
        needs = Needs(
            self.longest,
            data.vocab_size,
            data.new_token_ids,
            data.special_token_ids,
            self.objective,
        )
        if self.options.device == "tpu":
            return tpu.load(self.model, needs, self.options)
        if (self.options.devices or 1) > 1:
            return Remote(self.model, needs, self.options)
        return OneDevice(
            self.model, needs, self.options, choose_machine(self.options, self.width)[0]
        )


def plan_job(model: str, data: object, options: Options, journal: Journal) -> Job:
    """Reads and proves the data. No weights are loaded."""
    journal.observer.stage("Reading the data")
    prepared = prepare(model, data, options)
    objective: Objective = NextToken()
    if prepared.task == "classify":
        objective = ClassLabel(prepared.labels, prepared.tokenizer.pad_token_id)
    outline = loading.Checkpoint(model, objective, options.trust_remote_code).outline()
    width = outline.get_input_embeddings().embedding_dim
    train = prepared.train
    encoder = objective.pools and is_encoder(outline.config)
    schedule, timing = plan_schedule(
        options, len(train), train.tokens, width, classifier=objective.pools, encoder=encoder
    )
    job = Job(
        model,
        options,
        prepared,
        schedule,
        width,
        objective,
        quantization.of_checkpoint(outline.config),
        encoder=encoder,
    )
    saved = 0.0 if encoder else share_saved(islice(job.steps(), STEPS_LOOKED_AT))
    journal.report.data = describe(prepared) | {"shared_share": saved}
    journal.observer.described(journal.report.data)
    journal.observer.sampled(prepared.show(train.take([0])[0]))
    journal.require(prove_data(prepared))
    journal.proved("every row has targets and fits")
    journal.record(remedies.idle_options(options))
    method = f"an adapter of rank {options.rank}" if options.method == "lora" else "all weights"
    journal.chose(
        [*prepared.choices, Choice("method", options.method, f"trains {method}"), *timing]
    )
    return job


def make_ready(job: Job, journal: Journal) -> Layout:
    """Loads the model and proves a path for it. Settles the options that were left to the job."""
    asked = job.options
    if asked.device == "tpu":
        choices = tpu.choose(asked, job.quantised_as)
        asked = remedies.applied(asked, choices)  # no remedy applies there
    else:
        machine, choices = choose_machine(asked, job.width)
        choices += arrangement.first_choices(asked, machine.device.type, job.quantised_as)
    choices += remedies.first_choices(asked, job.quantised_as)
    while True:
        job.options = remedies.applied(asked, choices)
        try:
            layout = _proved_layout(job, journal, may_widen=asked.precision is None)
            break
        except Stopped as stopped:
            finding = stopped.findings[-1]
            more = remedies.remedy(asked, job.options, finding)
            if asked.device != "tpu":
                more = arrangement.remedy(asked, job.options, finding, job.quantised_as, more)
            if not more:
                raise
        choices += more
    if layout.widened and not asked.fp32_modules:
        choices.append(Choice("fp32_modules", layout.widened, "the model overflows in fp16"))
        job.options = remedies.applied(asked, choices)
    journal.chose(list({choice.name: choice for choice in choices}.values()))
    return layout


def _proved_layout(job: Job, journal: Journal, may_widen: bool) -> Layout:
    journal.observer.stage("Loading the weights")
    rows, steps = job.proof_rows(), list(islice(job.steps(), STEPS_LOOKED_AT))
    workload = Workload(steps, job.schedule.steps, job.longest)
    with ExitStack() as on_failure:
        layout = job.load()
        on_failure.callback(layout.close)
        if job.memory:
            layout.follow(job.memory)
        journal.observer.stage("Proving the loss")
        while True:
            try:
                choose_path(layout, rows, workload, job.options, journal, job.encoder)
                on_failure.pop_all()
                return layout
            except NotFinite as what:
                finding = not_finite(job, layout, 0, str(what), rows)
            overflow = may_widen and finding.code == "activation-overflow"
            if not (overflow and layout.widen(finding.evidence["module"])):
                raise Stopped(finding)


def not_finite(job: Job, layout: Layout, step: int, what: str, rows: list[Row]) -> Finding:
    module, numbers = layout.blame(rows)
    where = job.prepared.where(numbers[0]) if numbers else ""
    numbers = numbers or list(dict.fromkeys(row.number for row in rows))
    return curve.not_finite(step, what, module, numbers, where, layout.precision == "fp16")
