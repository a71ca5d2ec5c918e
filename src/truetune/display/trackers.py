"""Sends a run's numbers to TensorBoard or Weights & Biases. No row's text goes with them."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from importlib.util import find_spec
from typing import Protocol, Self

from truetune.findings import Finding, UsageError, strict_json
from truetune.options import Options
from truetune.progress import Observer, Run, StepMetrics

SETTINGS_SENT = ("Method", "Optimiser", "Machine")
"""Groups of options. Those of the data hold paths and prompts."""


class Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, ok: bool) -> None: ...


class TensorBoard:
    def __init__(self, run: Run, options: Options) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run.folder / "tensorboard"
        shutil.rmtree(folder, ignore_errors=True)  # it may hold steps that are taken again
        self._writer = EventFileWriter(str(folder), max_queue_size=1000, flush_secs=10)

    def log(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))

    def close(self, ok: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Its own environment variables choose the project, the account and the mode."""

    def __init__(self, run: Run, options: Options) -> None:
        import wandb

        sent = [o.name for o in fields(options) if o.metadata["group"] in SETTINGS_SENT]
        settings = {name: getattr(options, name) for name in sent}
        settings |= {choice.name: choice.value for choice in run.choices if choice.name in sent}
        name = run.folder.resolve().name
        # The console shows rows, and the metadata has the command line with any system prompt.
        # The monitor of the machine would also ask the cloud's metadata service.
        private = wandb.Settings(console="off", disable_git=True, save_code=False)
        private.x_disable_meta = private.x_disable_stats = private.x_disable_machine_info = True
        self._run = wandb.init(
            dir=run.folder,
            name=name,
            group=name,
            config=strict_json(settings),
            settings=private,
            reinit="create_new",
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self, ok: bool) -> None:
        self._run.finish(exit_code=0 if ok else 1)


TRACKERS: dict[str, Callable[[Run, Options], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}
"""By the name of the option's value, which is also that of the package and of the extra."""


def refuse_missing(names: Iterable[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UsageError(
                f"--report-to {name} needs an extra: pip install 'truetune[{name}]'. Or pass "
                "--report-to none."
            )


class Tracking(Observer):
    """A tracker that fails is dropped with a warning, and the run goes on."""

    def __init__(self, shown: Observer) -> None:
        self._shown = shown
        self._trackers: dict[str, Tracker] = {}

    def opened(self, run: Run, options: Options) -> None:
        self._run = run
        for name in options.report_to or ():
            with self._guarded(name):
                self._trackers[name] = TRACKERS[name](run, options)
        if self._trackers:  # a resumed run's curves are whole, whenever tracking began
            history = [(each.step, _scalars(each)) for each in run.metrics]
            history += [(step, {"eval/loss": loss}) for step, loss in run.eval_losses.items()]
            for step, values in sorted(history, key=lambda entry: entry[0]):
                self._log(step, values)

    def stepped(self, metrics: StepMetrics) -> None:
        if self._trackers:
            self._log(metrics.step, _scalars(metrics))

    def evaluated(self, step: int, loss: float) -> None:
        self._log(step, {"eval/loss": loss})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        while self._trackers:
            name, tracker = self._trackers.popitem()
            with self._guarded(name):
                tracker.close(ok=error is None)

    def _log(self, step: int, values: dict[str, float]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._guarded(name):
                tracker.log(step, values)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a login, a network or a disk can fail in any way
            self._trackers.pop(name, None)
            finding = Finding(
                code="tracker-failed",
                severity="warning",
                message=f"Nothing more is reported to {name}: {error}",
                fix="The run is unharmed, and metrics.jsonl has every number.",
            )
            self._run.findings.append(finding)
            self._shown.found(finding)


def _scalars(metrics: StepMetrics) -> dict[str, float]:
    return {f"train/{name}": float(x) for name, x in asdict(metrics).items() if name != "step"}
