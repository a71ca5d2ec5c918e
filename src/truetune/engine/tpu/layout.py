"""The layout for a JAX mesh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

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
from truetune.engine.subject import Needs
from truetune.engine.tpu import mesh, rounds
from truetune.engine.tpu.forward import Forward, tensors_of
from truetune.engine.tpu.programs import Programs
from truetune.engine.tpu.rounds import Dealer
from truetune.findings import Finding, Stopped
from truetune.options import Options
from truetune.progress import Choice

# The mask is dense, so attention costs each node as much as the whole tree is long.
ENOUGH_NODES = 2048
PROOF_TOKENS = 64
"""A proof's row has no more than this, beside the special tokens."""
MOST_SHAPES = 3
"""Each is a compilation, and the update is a fourth."""
DEVICE_FIX = (
    "That is on each device. Raise --max-memory, --devices or --tensor-parallel, and leave --shard "
    "on auto; or need less, with --method lora, a smaller model, or a lower --max-length with "
    "--overlong drop."
)
HOST_FIX = "That is on the host, which keeps a copy. Use --method lora, or a smaller model."


class JaxMesh(OneDevice):
    """Steps and evaluations run on the mesh.

    The host's CPU keeps the unmodified model, which is the proofs' reference and writes the files.
    Its trained tensors catch up with the mesh's only when they are needed.
    """

    def __init__(self, name: str, needs: Needs, options: Options) -> None:
        assert options.precision
        self._mesh = mesh.mesh_for(options)
        host = Machine(torch.device("cpu"), options.precision)
        try:
            super().__init__(name, needs, replace(options, max_memory=None), host)
        except Stopped as stopped:
            if stopped.findings[0].code == "out-of-memory":
                raise _with_fix(stopped, HOST_FIX) from None
            raise
        self.runs_ahead = not mesh.is_virtual(self._mesh)
        self._host_is_behind = False
        stats = self._mesh.devices.flat[0].memory_stats() or {}
        free = stats.get("bytes_limit", self._budget // self._mesh.size)
        self._room = min(free, options.max_memory or free)
        # No target reads a row's last token.
        self._smallest = rounds.aligned(
            max(needs.longest - 1, PROOF_TOKENS + len(needs.special_token_ids))
        )
        self._slices, self._peak = self._mesh.shape[mesh.DATA], 0
        # Padding past a table of positions would be an error.
        table = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        self._context = max(table or self._smallest, needs.longest - 1)
        shares = not self.obstacle and options.engine != "plain"
        nodes = self._smallest if shares else min(self._smallest, self._context)
        self._dealer = Dealer(self._slices, [nodes], shares)
        try:
            if self._subject.found.row_by_row:
                raise _cannot_run(self.obstacle)
            self._programs = self._placed(options)
        except BaseException:
            self.close()
            raise

    def _placed(self, options: Options) -> Programs:
        model, found = self._subject.model, self._subject.found
        tensors = tensors_of(model)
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
        rows = self._dealer.width // self._slices
        form = "a tree" if self._dealer.shares else f"{rows} x a row"
        sizes = " or ".join(f"{nodes:,}" for nodes in self._dealer.shapes)
        why = f"expected peak {self._peak / memory.GIB:.1f} of {self._room / memory.GIB:.1f} GiB"
        return [*self._subject.choices, Choice("micro-batch", f"{form} of {sizes} tokens", why)]

    def fast_routes(self, workload: Workload) -> Iterator[Route]:
        yield Route("prefix trees through JAX", partial(self._plan, Dealer.sharing, workload))

    def tuned_routes(self, workload: Workload) -> Iterator[Route]:
        return iter(())

    def plain_route(self, workload: Workload) -> Route:
        def take() -> None:
            try:
                self._plan(partial(Dealer.apart, context=self._context), workload)
            except Unfit as error:
                raise _cannot_run(str(error)) from None

        return Route("the plain path", take)

    def _plan(self, dealer_for: Callable[..., Dealer], workload: Workload) -> None:
        """Takes the largest round that fits. One that is compiled in vain costs the run a shape."""
        most = max(ENOUGH_NODES, self._smallest)
        for left in range(MOST_SHAPES, 0, -1):
            dealer = dealer_for(workload.steps, self._slices, self._smallest, most)
            self._dealer = replace(dealer, shapes=dealer.shapes[-left:])
            self._peak = self._peak_of(dealer)
            if self._peak <= USABLE_SHARE * self._room:
                return
            half = rounds.aligned(dealer.shapes[-1] * dealer.width // self._slices // 2)
            most = max(self._smallest, half if left == MOST_SHAPES else 0)
        raise self._does_not_fit(self._peak)

    def _peak_of(self, dealer: Dealer) -> int:
        try:
            return self._programs.peak((dealer.width, dealer.shapes[-1]), dealer.shares)
        except Exception as error:  # an unforeseen model can fail in any way
            if "RESOURCE_EXHAUSTED" in str(error):  # how a TPU's compiler says that it is too large
                return self._room
            raise Unfit(f"{type(error).__name__}: {str(error).strip()[:300]}") from error

    def _does_not_fit(self, needed: int) -> Stopped:
        stopped = memory.does_not_fit(int(needed / USABLE_SHARE), self._room, self._longest)
        return _with_fix(stopped, DEVICE_FIX)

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
        values, owners = self._start(rows, 0, dropout=False)()
        losses = values[np.argsort(owners, kind="stable")]
        if not gradients:
            return Measurement(losses, {})
        # Each shape is a program of its own, and XLA may partition any one of them wrongly.
        every_way, times = self._dealer.dealt_every_way(rows)
        for at, trees in enumerate(every_way):
            self._programs.run(trees, self._dealer.shares, PROOF_WEIGHT / times, at == 0, None)
        self._programs.download_gradients()
        return Measurement(losses, self._projected_gradients())

    def _start(
        self, rows: Sequence[Row], weight: float, dropout: bool
    ) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """Calling the result waits for each target's loss, and gives the index of its row too."""
        parts: list[tuple[jax.Array, np.ndarray]] = []
        owners = [np.empty(0, np.int64)]
        for trees, own in self._dealer.deal(rows):
            # From torch's stream, which checkpoints hold.
            seed = int(torch.randint(2**31 - 1, ())) if dropout else None
            losses = self._programs.run(trees, self._dealer.shares, weight, not parts, seed)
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

    @contextmanager
    def trial(self) -> Iterator[None]:
        with self._mirrored(super().trial()):
            yield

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


def _with_fix(stopped: Stopped, fix: str) -> Stopped:
    return Stopped(replace(stopped.findings[0], fix=fix))


def _cannot_run(why: str) -> Stopped:
    return Stopped(
        Finding(
            code="fast-path-unfit",
            severity="error",
            message=f"This model cannot be compiled for a TPU: {why.rstrip('.')}.",
            fix="Pass --device cuda or cpu.",
        )
    )
