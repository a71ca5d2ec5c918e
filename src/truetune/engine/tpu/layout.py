"""The layout for a JAX mesh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch

from truetune.data.rows import Row
from truetune.engine import memory
from truetune.engine.head import NO_TARGET
from truetune.engine.layout import Arrays, Measurement, Outcome, Reading, Route, Unfit
from truetune.engine.machine import Machine
from truetune.engine.one_device import PROOF_WEIGHT, USABLE_SHARE, OneDevice
from truetune.engine.paths import Workload
from truetune.engine.samples import projections
from truetune.engine.subject import Needs
from truetune.engine.tpu import mesh, rounds
from truetune.engine.tpu.forward import Forward
from truetune.engine.tpu.programs import Programs
from truetune.findings import Finding, Stopped
from truetune.options import Options
from truetune.progress import Choice

# The mask is dense, so attention costs each node as much as the whole tree is long.
ENOUGH_NODES = 2048
PROOF_TOKENS = 64
"""A proof's row has no more than this, beside the special tokens."""


class JaxMesh(OneDevice):
    """Steps and evaluations run on the mesh.

    The host's CPU keeps the unmodified model, which is the proofs' reference and writes the files.
    Its trained tensors catch up with the mesh's only when they are needed.
    """

    def __init__(self, name: str, needs: Needs, options: Options) -> None:
        assert options.precision
        self._mesh = mesh.mesh_for(options)
        host = Machine(torch.device("cpu"), options.precision)
        super().__init__(name, needs, replace(options, max_memory=None), host)
        self.runs_ahead = not mesh.is_virtual(self._mesh)
        self._host_is_behind = False
        stats = self._mesh.devices.flat[0].memory_stats() or {}
        free = stats.get("bytes_limit", self._budget // self._mesh.size)
        self._room = min(free, options.max_memory or free)
        self._smallest = rounds.aligned(
            max(needs.longest, PROOF_TOKENS + len(needs.special_token_ids))
        )
        self._shapes, self._peak = [self._smallest], 0
        try:
            if self.obstacle or options.engine == "plain":
                _refuse(self.obstacle or "--engine plain is given")
            self._programs = self._placed(options)
        except BaseException:
            self.close()
            raise

    def _placed(self, options: Options) -> Programs:
        model, found = self._subject.model, self._subject.found
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        places = mesh.placements(self._mesh, self._model, found, tensors, options.shard != "off")
        # A trained tensor brings a gradient and two moments.
        held = sum(
            prod(places[name].shard_shape(x.shape)) * x.element_size() * (1 + 3 * x.requires_grad)
            for name, x in tensors.items()
        )
        if held > USABLE_SHARE * self._room:
            raise self._does_not_fit(held)
        frozen = {name: x for name, x in tensors.items() if not x.requires_grad}
        dtype = jnp.bfloat16 if self.precision == "bf16" else jnp.float32
        return Programs(Forward(model, found, self._mesh), self._optimizer, frozen, places, dtype)

    def choices(self) -> list[Choice]:
        sizes = ", ".join(f"{nodes:,}" for nodes in self._shapes)
        why = f"expected peak {self._peak / memory.GIB:.1f} of {self._room / memory.GIB:.1f} GiB"
        return [*self._subject.choices, Choice("micro-batch", f"{sizes} tokens", why)]

    def fast_routes(self, workload: Workload) -> Iterator[Route]:
        yield Route("prefix trees through JAX", partial(self._compile, workload))

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        return iter(())

    def plain_route(self, workload: Workload) -> Route:
        _refuse("the fast path is not exact for this model")

    def _compile(self, workload: Workload) -> None:
        """Chooses the shapes, and halves the largest until XLA's own account of it fits."""
        most, width = max(ENOUGH_NODES, self._smallest), self._mesh.shape[mesh.DATA]
        while True:
            self._shapes = rounds.choose_shapes(workload.steps, width, self._smallest, most)
            self._peak = self._peak_of(largest := self._shapes[-1])
            if self._peak <= USABLE_SHARE * self._room:
                return
            if largest == self._smallest:
                raise self._does_not_fit(self._peak)
            most = max(self._smallest, rounds.aligned(largest // 2))

    def _peak_of(self, nodes: int) -> int:
        try:
            used = self._programs.program(nodes).memory_analysis()
        except Exception as error:  # an unforeseen model can fail in any way
            if "RESOURCE_EXHAUSTED" in str(error):  # how a TPU's compiler says that it is too large
                return self._room
            raise Unfit(f"{type(error).__name__}: {str(error).strip()[:300]}") from error
        moments = jax.tree.leaves(self._programs.moments)
        idle = sum(array.addressable_shards[0].data.nbytes for array in moments)
        return int(used.argument_size_in_bytes + used.temp_size_in_bytes + idle)

    def _does_not_fit(self, needed: int) -> Stopped:
        finding = memory.does_not_fit(int(needed / USABLE_SHARE), self._room, self._longest)
        fix = (
            "That is on each device. Raise --max-memory, --devices or --tensor-parallel, and leave "
            "--shard on auto; or need less, with --method lora, a smaller model, or a lower "
            "--max-length with --overlong drop."
        )
        return Stopped(replace(finding.findings[0], fix=fix))

    def step(self, rows: Sequence[Row], lr: float) -> Callable[[], Outcome]:
        count = sum(len(row.target_positions) for row in rows)
        fetch = self._start(rows, 1 / count, self._subject.found.random)
        report = self._programs.update(lr)
        self._host_is_behind = True

        def outcome() -> Outcome:
            (values, owners), (norm, skipped) = fetch(), report.tolist()
            by_row = np.bincount(owners, values, len(rows))
            return Outcome(float(by_row.sum() / count), norm, bool(skipped), by_row)

        return outcome

    def measure(self, rows: Sequence[Row], reading: Reading, gradients: bool) -> Measurement:
        if reading != "chosen":
            self._catch_up()
            return super().measure(rows, reading, gradients)
        values, owners = self._start(rows, PROOF_WEIGHT, dropout=False)()
        if gradients:
            self._programs.download_gradients()
        parameters = self._optimizer.parameters if gradients else {}
        return Measurement(
            values[np.argsort(owners, kind="stable")],
            projections({name: p.grad for name, p in parameters.items()}),
        )

    def _start(
        self, rows: Sequence[Row], weight: float, dropout: bool
    ) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """Calling the result waits for each target's loss, and gives the index of its row too."""
        parts, owners = [], [np.empty(0, np.int64)]
        for trees, own in rounds.deal(rows, self._mesh.shape[mesh.DATA], self._shapes):
            # From torch's stream, which checkpoints hold.
            seed = int(torch.randint(2**31 - 1, ())) if dropout else None
            losses = self._programs.run(trees, weight, not parts, seed)
            parts.append((losses, trees.targets != NO_TARGET))
            owners.append(own)
        return lambda: (
            np.concatenate([np.empty(0), *(np.asarray(losses)[live] for losses, live in parts)]),
            np.concatenate(owners),
        )

    def _catch_up(self) -> None:
        if self._host_is_behind:
            self._programs.download()
            self._host_is_behind = False

    @contextmanager
    def _mirrored(self, change: AbstractContextManager[None]) -> Iterator[None]:
        """The mesh follows a passing change to the host's tensors."""
        self._catch_up()
        with change:
            self._programs.upload()
            yield
            self._catch_up()
        self._programs.upload()

    def perturbed(self) -> AbstractContextManager[None]:
        return self._mirrored(super().perturbed())

    def trial(self) -> AbstractContextManager[None]:
        return self._mirrored(super().trial())

    def blame(self, rows: Sequence[Row]) -> tuple[str, list[int]]:
        self._catch_up()
        return super().blame(rows)

    def weights(self) -> Arrays:
        self._catch_up()
        return super().weights()

    def memory_plan(self) -> dict[str, int]:
        return {"budget": self._room, "peak": self._peak}

    def follow(self, plan: dict[str, int]) -> None:
        if plan["peak"] <= self._room:
            self._room = plan["budget"]

    def save(self, folder: Path, weights_only: bool = False) -> None:
        self._catch_up()
        super().save(folder, weights_only)

    def restore(self, folder: Path, weights_only: bool = False) -> None:
        self._catch_up()
        super().restore(folder, weights_only)
        self._programs.upload()

    def save_model(self, folder: Path, stop_token_ids: list[int]) -> None:
        self._catch_up()
        super().save_model(folder, stop_token_ids)

    def close(self) -> None:
        vars(self).pop("_programs", None)
        super().close()


def _refuse(why: str) -> NoReturn:
    raise Stopped(
        Finding(
            code="fast-path-unfit",
            severity="error",
            message=f"A TPU runs only the fast path, and {why}.",
            fix="Pass --device cuda or cpu, where the plain path runs.",
        )
    )
