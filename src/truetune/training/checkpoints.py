"""A run's `checkpoints/`: each is whole or absent, and only a few are kept."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from truetune.engine.layout import Layout
from truetune.findings import Finding, UsageError, strict_json
from truetune.training import disk, folder

STATE, CHECKSUMS = "state.json", "checksums.json"
_OURS = re.compile(r"(step|best)-(\d+)")


@dataclass(frozen=True, kw_only=True)
class State:
    """All that a run knows after a step, beside its tensors. The step settles the data's order."""

    step: int
    eval_losses: dict[int, float]
    best: int | None
    """The step whose weights gave the lowest evaluation loss."""
    guard: dict[str, Any]
    findings: list[Finding]
    proofs: list[str]
    """These and `findings` are those since step 1. A resumed run makes the earlier ones anew."""
    probe_rows: list[dict[str, Any]]
    probe: list[float]
    """The losses of those few rows, which the restored model has to give again."""
    rounding: str
    hardware: str


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


class Checkpoints:
    def __init__(self, run: Path, keep: int) -> None:
        self._run, self._home, self._keep = run, run / "checkpoints", keep
        self.latest: State | None = None

    def of_step(self, step: int) -> Path:
        return self._home / f"step-{step:06}"

    def of_best(self, step: int) -> Path:
        return self._home / f"best-{step:06}"

    def find_latest(self) -> list[Finding]:
        """Sets `latest` to the newest one that is whole, and tells of those passed over."""
        problems: list[str] = []
        for step in reversed(self._steps()):
            try:
                self.latest = self._read(step)
                return [_passed_over(problem, step) for problem in problems]
            except Damaged as problem:
                problems.append(str(problem))
        if problems:
            raise UsageError(
                f"{self._run} has no whole checkpoint: {problems[0]}. Copy the folder again, or "
                f"delete {self._home} to start the run over."
            )
        return []

    def save(self, layout: Layout, state: State) -> None:
        with disk.writing(self._run / folder.METRICS):
            disk.sync(self._run / folder.METRICS)  # no checkpoint is ahead of its metrics
        with _sealed(self.of_step(state.step)) as path:
            layout.save(path)
            (path / STATE).write_text(json.dumps(strict_json(asdict(state))))
        self.latest = state
        self.prune(state.best)

    def save_best(self, layout: Layout, step: int) -> None:
        with _sealed(self.of_best(step)) as path:
            layout.save(path, weights_only=True)
        self.prune(step)

    @contextmanager
    def at_best(self, layout: Layout, step: int) -> Iterator[None]:
        """Within this, the layout has the weights of that step."""
        aside = self._home / ".last.partial"
        with disk.writing(aside):
            aside.mkdir()
            layout.save(aside, weights_only=True)
        layout.restore(self.of_best(step), weights_only=True)
        yield
        layout.restore(aside, weights_only=True)
        disk.sweep(self._home)

    def prune(self, best: int | None) -> None:
        """Keeps the last few up to `latest`, and the best weights as each of them knew them."""
        last = self.latest.step if self.latest else 0
        steps = [step for step in self._steps() if step <= last][-self._keep :]
        kept = set(map(self.of_step, steps))
        kept |= {self.of_best(each) for each in (best, *map(self._best_at, steps)) if each}
        with disk.writing(self._home):
            self._home.mkdir(exist_ok=True)
            disk.sweep(self._home)
            for path in set(self._home.iterdir()) - kept:
                if _OURS.fullmatch(path.name):
                    disk.remove(path)

    def _steps(self) -> list[int]:
        names = (_OURS.fullmatch(path.name) for path in self._home.glob("step-*"))
        return sorted(int(name[2]) for name in names if name)

    def _best_at(self, step: int) -> int | None:
        try:
            return json.loads((self.of_step(step) / STATE).read_bytes())["best"]
        except (OSError, ValueError, KeyError):  # damaged, and of no use with or without it
            return None

    def _read(self, step: int) -> State:
        _verify(self.of_step(step))
        values = json.loads((self.of_step(step) / STATE).read_bytes())
        if values["best"]:
            _verify(self.of_best(values["best"]))
        values["eval_losses"] = {int(at): float(x) for at, x in values["eval_losses"].items()}
        values["findings"] = [Finding(**finding) for finding in values["findings"]]
        values["probe"] = list(map(float, values["probe"]))
        return State(**values)


@contextmanager
def _sealed(destination: Path) -> Iterator[Path]:
    with disk.whole(destination) as path:
        path.mkdir()
        yield path
        sums = {file.name: _checksum(file) for file in sorted(path.iterdir())}
        (path / CHECKSUMS).write_text(json.dumps(sums, indent=2))


def _verify(checkpoint: Path) -> None:
    path = checkpoint / CHECKSUMS
    try:
        for name, checksum in json.loads(path.read_bytes()).items():
            if _checksum(path := checkpoint / name) != checksum:
                raise ValueError
    except OSError as error:
        raise Damaged(f"cannot read {path} ({error.strerror})") from None
    except ValueError:
        raise Damaged(f"{path} is not as it was written") from None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _passed_over(problem: str, step: int) -> Finding:
    return Finding(
        code="checkpoint-damaged",
        severity="warning",
        message=f"The run carries on from step {step}, since a later checkpoint is damaged: "
        f"{problem}.",
        evidence={"step": step},
        fix="The lost steps are taken again. If the folder was not copied, check the disk.",
    )
