"""The fast path: each distinct prefix once, and the output head only where there is a target."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from truetune.data.rows import Row
from truetune.data.sharing import Branch, walk
from truetune.engine import attention, graphs, layers, memory
from truetune.engine.arrangements import Arrangement, Rectangular, Segmented
from truetune.engine.folding import Folding
from truetune.engine.head import (
    LogitTransform,
    chunked_losses,
    cross_entropy,
    cross_entropy_in_cache,
)
from truetune.engine.machine import Machine
from truetune.engine.overrides import attention_named, forwards
from truetune.engine.paths import Losses, Path, Workload, filler_row
from truetune.engine.stand_ins import StandIns
from truetune.engine.survey import Survey
from truetune.engine.trainable import trained
from truetune.engine.tree import UNLIMITED, Indices, Size, cut
from truetune.progress import Choice

# Past this many nodes a micro-batch gains nothing but what its rows share.
ENOUGH_NODES = {"cpu": 1024, "mps": 4096, "cuda": 32768}
HEAD_CHUNK = {"cpu": 256, "mps": 1024, "cuda": 4096}
REREAD_SHARE = 0.15
"""The most of the spare memory that goes to keys that flash attention gathers."""
Shortcut = Literal["the trunk read once", "padded rows by SDPA"]
"""What spares flash attention some or all of its work."""


@dataclass(frozen=True)
class Accelerators:
    flash: bool = False
    onednn: bool = False
    folding: Folding | None = None
    compiled: bool = False
    graphed: bool = False
    shortcut: Shortcut | None = None

    @property
    def name(self) -> str:
        kernel = "flash" if self.flash else "oneDNN" if self.onednn else "SDPA"
        parts = {
            f"tree attention by {kernel}": self.shortcut != "padded rows by SDPA",
            str(self.shortcut): self.shortcut is not None,
            "folded LoRA": self.folding is not None,
            "compiled layers": self.compiled,
            "CUDA graphs": self.graphed,
        }
        return ", ".join(part for part, used in parts.items() if used)

    def arrangement(self, longest: int) -> Arrangement:
        if self.shortcut == "padded rows by SDPA":
            return Rectangular(longest)
        if self.flash:
            return Segmented(longest, trunk_apart=self.shortcut == "the trunk read once")
        return Arrangement(longest, self.onednn)


class FastPath(Path):
    def __init__(self, model: Any, found: Survey, machine: Machine, using: Accelerators) -> None:
        super().__init__(model, found, machine)
        self.using = using
        self.shapes: list[Size] = []
        """Of the CUDA graphs; empty without them."""
        self._graphs: graphs.Graphs | None = None
        self._arrangement, self._most_reread = using.arrangement(longest=2), UNLIMITED
        self._trained = list(trained(model).values())
        self._stand_ins = StandIns(model, machine, using.folding)

    def losses(self, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        if (longest := max((len(row.ids) for row in rows), default=0)) > self._arrangement.longest:
            assert not self.shapes, "the graphs were captured for shorter rows"
            self._arrangement = self.using.arrangement(longest)
        # Graphs are captured in training mode, and give losses without dropout only if it has none.
        replay = bool(self.shapes) and self.model.training
        if not replay:
            self.release()
        run = self._replayed if replay else self._direct
        parts = [run(branches, size, weight) for branches, size in self._micro_batches(rows)]
        return Losses.join(parts, self.machine.device)

    def passes(self, rows: Sequence[Row]) -> int:
        return sum(1 for _ in self._micro_batches(rows))

    def prepare(self, workload: Workload, budget: int, state_bytes: int) -> None:
        self.release()
        self.shapes, self.plan, self._most_reread = [], memory.Plan(UNLIMITED), UNLIMITED
        self._arrangement = self.using.arrangement(workload.longest)
        wanted, _, reread, _ = reduce(Size.cover, self._sizes(workload))
        if self.using.compiled:
            # Kernels are tuned to the first size that they meet. Nothing is kept from this pass.
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x):
                self._forward_only(min(wanted, 4096))
        width = self.machine.dtype.itemsize
        keeps_float32 = not self.using.compiled and self.machine.device.type != "cpu"
        head = self.found.outputs * (2 * width + 12 * keeps_float32)
        costs = self._costs(state_bytes, token=0, head=head)
        if self.using.flash:
            # In the backward pass: a key, a value, and their gradients for each query head.
            each = 6 * costs.layer_input
            spare = max(0, budget - costs.fixed)
            self._most_reread = min(2 * reread + workload.longest, int(REREAD_SHARE * spare / each))
            costs = replace(costs, fixed=costs.fixed + int(min(reread, self._most_reread) * each))
        longest, chunk = self._arrangement.least.nodes, HEAD_CHUNK[self.machine.device.type]
        plan = memory.plan(costs, budget, longest, wanted, min(chunk, max(wanted, longest)))
        self.plan = replace(plan, tokens=plan.tokens - plan.tokens % self._arrangement.granule)
        if self.machine.device.type == "cuda" or self.using.graphed:
            self._try_largest(graphs.choose_shapes(self._sizes(workload), self._arrangement.least))

    def choices(self) -> list[Choice]:
        why = "those that apply here and repay their set-up"
        shapes = f" in {len(self.shapes)} shapes" if self.shapes else ""
        return [
            Choice("accelerators", replace(self.using, graphed=bool(shapes)).name + shapes, why)
        ]

    def release(self) -> None:
        self._graphs = None

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[Sequence[Branch], Size]]:
        limit = self.shapes[-1] if self.shapes else Size(self.plan.tokens, reread=self._most_reread)
        enough = ENOUGH_NODES[self.machine.device.type]
        return cut(walk(rows), limit, enough, self._arrangement.growth)

    def _sizes(self, workload: Workload) -> list[Size]:
        return [size for rows in workload.steps for _, size in self._micro_batches(rows)]

    def _try_largest(self, shapes: list[Size]) -> None:
        """Runs the largest micro-batch for real, which also warms everything up for capture."""
        largest = graphs.aligned(shapes[-1]._replace(nodes=self.plan.tokens))
        zero = torch.zeros((), device=self.machine.device)
        self._work(self._filler(largest), largest, zero)
        if self.using.graphed:
            fillers = {shape: self._filler(shape) for shape in shapes}
            # Every shape runs once, since none may meet the compiler while it is being captured.
            runs = [partial(self._work, packed, shape, zero) for shape, packed in fillers.items()]
            if not any(graphs.waits_for_host(run) for run in runs):
                self.shapes = shapes
                self._graphs = graphs.Graphs(self._work, fillers)

    def _replayed(
        self, branches: Sequence[Branch], size: Size, weight: Tensor | None
    ) -> tuple[Tensor, Indices]:
        if self._graphs is None:
            self._graphs = graphs.Graphs(self._work, {s: self._filler(s) for s in self.shapes})
        shape = self._shape_for(size)
        if weight is None:  # evaluating by replay needs no memory outside the graphs'
            weight = torch.zeros((), device=self.machine.device)
        packed, owners = self._packed(branches, shape)
        return self._graphs.replay(packed, shape, weight)[: len(owners)], owners

    def _direct(
        self, branches: Sequence[Branch], size: Size, weight: Tensor | None
    ) -> tuple[Tensor, Indices]:
        if self.shapes and weight is not None:  # a proof, which should meet the graphs' padding
            size = self._shape_for(size)
        packed, owners = self._packed(branches, size)
        losses = self._work(packed.to(self.machine.device, non_blocking=True), size, weight)
        return losses[: len(owners)], owners

    def _shape_for(self, size: Size) -> Size:
        return next(shape for shape in self.shapes if shape.holds(size))

    def _packed(self, branches: Sequence[Branch], size: Size) -> tuple[Tensor, Indices]:
        """One tensor, so that a micro-batch is one copy to the device; and its targets' rows."""
        tree, rest = self._arrangement.laid_out(branches, size)
        arrays = [tree.tokens, tree.positions, tree.ends, tree.sources, tree.targets, *rest]
        packed = torch.from_numpy(np.concatenate(arrays))
        return packed.pin_memory() if self.machine.device.type == "cuda" else packed, tree.owners

    def _filler(self, size: Size) -> Tensor:
        return self._packed(walk([filler_row(1)]), size)[0].to(self.machine.device)

    def _work(self, packed: Tensor, size: Size, weight: Tensor | None) -> Tensor:
        """One micro-batch. Nothing here waits for the device, so a CUDA graph can hold it."""
        sources, targets = packed[3 * size.nodes :][: 2 * size.targets].chunk(2)
        learning = weight is not None
        compiled = self.using.compiled and learning
        with self._installed(compiled), torch.set_grad_enabled(learning):
            hidden = self._hidden(packed, size)[sources]
            eager = cross_entropy_in_cache if hidden.is_cpu else cross_entropy
            cost = partial(_compiled_cost if compiled else eager, transform=self.found.logits)
            chunk = self.plan.head_chunk
            losses, gradient = chunked_losses(self._logits, cost, hidden, targets, weight, chunk)
            if gradient is not None and hidden.requires_grad:
                self._add_gradients(hidden, gradient)
        return losses

    @contextmanager
    def _installed(self, compiled: bool) -> Iterator[None]:
        runs = layers.layer_forwards(
            self.layers,
            compiling=compiled,
            checkpointed=self.plan.checkpointed,
            random=self.found.random,
        )
        limits = layers.compiler_limits() if compiled else nullcontext()
        with (
            attention_named(self.model, attention.NAME),
            self._stand_ins.installed(),
            forwards(runs),
            limits,
        ):
            yield

    def _hidden(self, packed: Tensor, size: Size) -> Tensor:
        """Calls the whole model, as wrappers and hooks expect, and takes what its head is given."""
        tokens, positions, ends = packed[: 3 * size.nodes].chunk(3)
        rest = packed[3 * size.nodes + 2 * size.targets :]
        tree = self._arrangement.structure(ends, positions, rest, size)
        taken = []

        def take(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            taken.append(args[0].squeeze(0))
            # The head gets no position to work on, unless the model has to pick one.
            return (args[0].detach() if self.found.objective.pools else args[0][:, :0].detach(),)

        head = self.model.get_submodule(self.found.head)
        with head.register_forward_pre_hook(take), self.machine.autocast():
            self.model(**attention.as_one_row(tokens, positions), tree=tree)
        return taken[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        with self.machine.autocast():
            logits: Tensor = self.model.get_submodule(self.found.head)(hidden)
        return logits

    def _add_gradients(self, hidden: Tensor, gradient: Tensor) -> None:
        if self.using.folding is None:
            hidden.backward(gradient)
            return
        # An adapter's hundreds of small gradients are cheaper to add in one go.
        found = torch.autograd.grad(hidden, self._trained, gradient, allow_unused=True)
        pairs = [
            (p.grad, new) for p, new in zip(self._trained, found, strict=True) if new is not None
        ]
        torch._foreach_add_(*zip(*pairs, strict=True))

    def _forward_only(self, tokens: int) -> object:
        size = Size(tokens, targets=1, reread=8, branches=2)  # the compiler specialises on a 1
        with self._installed(self.using.compiled):
            return self._hidden(self._filler(size), size)


def _compiled_cost(
    raw: Tensor, targets: Tensor, weight: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor | None]:
    targets = targets.clone()  # the compiler would specialise on a view's base and alignment
    layers.vary(raw, 0)
    layers.vary(targets, 0)
    return layers.compiled(cross_entropy)(raw, targets, weight, transform)
