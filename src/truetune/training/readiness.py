"""All that comes before step 1: the data and its proof, the schedule, the model and its proof."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from truetune.data.order import step_indices
from truetune.data.prepare import Prepared, prepare
from truetune.data.rows import Row
from truetune.data.sharing import share_saved
from truetune.doctor import curve
from truetune.engine import loading
from truetune.engine.layout import Layout
from truetune.engine.machine import choose_machine
from truetune.engine.one_device import OneDevice
from truetune.engine.paths import Workload
from truetune.engine.subject import Needs
from truetune.findings import Finding, Stopped
from truetune.options import Options
from truetune.progress import Choice
from truetune.training.data_proof import describe, prove_data
from truetune.training.journal import Journal
from truetune.training.path_proof import NotFinite, choose_path, proof_rows
from truetune.training.schedule import Schedule, plan_schedule

STEPS_LOOKED_AT = 200
"""The memory plan and the graphs' shapes are made from this many steps, and suit any other."""
PROOF_ROW_LENGTH = {"cuda": 192, "mps": 64, "cpu": 32}


@dataclass
class Job:
    """What is to be trained, and how."""

    model: str
    options: Options
    prepared: Prepared
    schedule: Schedule
    width: int
    """The model's hidden size."""

    def steps(self) -> Iterator[list[Row]]:
        train, schedule = self.prepared.train, self.schedule
        order = step_indices(len(train), schedule.batch_size, self.options.seed, schedule.steps)
        return map(train.take, order)

    @property
    def longest(self) -> int:
        return max(self.prepared.train.longest, self.prepared.eval.longest)

    def proof_rows(self) -> list[Row]:
        length = PROOF_ROW_LENGTH[self.options.device or "cpu"]
        return proof_rows(next(self.steps()), length, self.prepared.special_token_ids)

    def load(self) -> Layout:
        """The base model, with a fresh adapter and optimiser."""
        data = self.prepared
        needs = Needs(self.longest, data.vocab_size, data.new_token_ids, data.special_token_ids)
        return OneDevice(
            self.model, needs, self.options, choose_machine(self.options, self.width)[0]
        )


def plan_job(model: str, data: object, options: Options, journal: Journal) -> Job:
    """Reads and proves the data. No weights are loaded."""
    journal.observer.stage("Reading the data")
    prepared = prepare(model, data, options)
    width = loading.width(model)
    train = prepared.train
    schedule, timing = plan_schedule(options, len(train), train.tokens, width)
    job = Job(model, options, prepared, schedule, width)
    saved = share_saved(islice(job.steps(), STEPS_LOOKED_AT))
    journal.report.data = describe(prepared) | {"shared_share": saved}
    journal.observer.described(journal.report.data)
    journal.observer.sampled(prepared.show(train.take([0])[0]))
    journal.require(prove_data(prepared))
    journal.proved("every row has targets and fits")
    method = f"an adapter of rank {options.rank}" if options.method == "lora" else "all weights"
    journal.chose(
        [*prepared.choices, Choice("method", options.method, f"trains {method}"), *timing]
    )
    return job


def make_ready(job: Job, journal: Journal) -> Layout:
    """Loads the model and proves a path for it. Settles the job's device and precision."""
    asked = job.options
    machine, choices = choose_machine(asked, job.width)
    job.options = replace(asked, device=choices[0].value, precision=machine.precision)
    try:
        layout = _proved_layout(job, journal)
    except Stopped as stopped:
        if asked.precision or stopped.findings[-1].code != "activation-overflow":
            raise
        module = stopped.findings[-1].evidence["module"]
        choices[1] = Choice("precision", "fp32", f"{module} overflows in fp16")
        job.options = replace(job.options, precision="fp32")
        layout = _proved_layout(job, journal)
    journal.chose(choices)
    return layout


def _proved_layout(job: Job, journal: Journal) -> Layout:
    journal.observer.stage("Loading the weights")
    layout, rows = job.load(), job.proof_rows()
    try:
        journal.observer.stage("Proving the loss")
        workload = Workload(
            list(islice(job.steps(), STEPS_LOOKED_AT)), job.schedule.steps, job.longest
        )
        try:
            choose_path(layout, rows, workload, job.options, journal)
        except NotFinite as what:
            raise Stopped(not_finite(job, layout, 0, str(what), rows)) from None
    except BaseException:
        layout.close()
        raise
    return layout


def not_finite(job: Job, layout: Layout, step: int, what: str, rows: list[Row]) -> Finding:
    module, numbers = layout.blame(rows)
    where = job.prepared.where(numbers[0]) if numbers else ""
    numbers = numbers or list(dict.fromkeys(row.number for row in rows))
    return curve.not_finite(step, what, module, numbers, where, layout.precision == "fp16")
