"""The plain path: the unmodified transformers model on padded rows. The reference and fallback."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.data.rows import Row
from truetune.engine import memory
from truetune.engine.layers import layer_forwards
from truetune.engine.machine import Machine
from truetune.engine.objectives import Batch
from truetune.engine.overrides import forwards
from truetune.engine.paths import Losses, Path, Workload, filler_row
from truetune.engine.stand_ins import StandIns
from truetune.engine.survey import Survey
from truetune.engine.tree import Indices
from truetune.progress import Choice

# Larger micro-batches are no faster, and only add padding.
ENOUGH_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 16384}
PASS_OVERHEAD = 1 / 4
"""What a micro-batch costs beyond its tokens, as a share of those."""
SHARE_OF_TRIED = 0.8


class PlainPath(Path):
    def losses(self, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        parts = []
        for indices in self._micro_batches(rows):
            with self._checkpointing(), torch.set_grad_enabled(weight is not None):
                losses, owners = self._forward([rows[index] for index in indices])
                if weight is not None and losses.requires_grad:
                    (losses.sum() * weight).backward()
            parts.append((losses.detach(), np.array(indices)[owners]))
        return Losses.join(parts, self.machine.device)

    def passes(self, rows: Sequence[Row]) -> int:
        return sum(1 for _ in self._micro_batches(rows))

    def prepare(self, workload: Workload, budget: int, state_bytes: int) -> None:
        config = self.model.config.get_text_config()
        scores = 0
        if config._attn_implementation == "eager":  # it keeps every score, twice
            scores = 8 * getattr(config, "num_attention_heads", 0) * workload.longest
        costs = self._costs(state_bytes, token=16 * self.found.outputs, head=0, scores=scores)
        shapes = [(len(rows), max(len(row.ids) for row in rows)) for rows in workload.steps]
        enough, longest = ENOUGH_TOKENS[self.machine.device.type], self._room(workload.longest)
        wanted = max(
            min(count * width, enough) * self._room(width) // width for count, width in shapes
        )
        self.plan = memory.plan(costs, budget, longest, wanted, 0)
        if self.machine.device.type == "cuda":
            # One row is shorter, since a padding mask takes attention to a hungrier kernel.
            count = self.plan.tokens // longest
            rows = [filler_row(workload.longest - 1 - (n == 1)) for n in range(count)]
            self.losses(rows, torch.zeros((), device=self.machine.device))
            # Every step has shapes of its own, which fragments the allocator.
            if self.plan.tokens < wanted:
                tokens = max(longest, int(SHARE_OF_TRIED * self.plan.tokens))
                self.plan = replace(self.plan, tokens=tokens)

    def choices(self) -> list[Choice]:
        return []

    def _room(self, length: int) -> int:
        """The tokens that a row of this length counts as."""
        return length + -length % self.found.chunk

    def _checkpointing(self) -> AbstractContextManager[None]:
        layers = self.layers[: self.plan.checkpointed]
        return forwards(
            layer_forwards(layers, compiling=False, checkpointed=len(layers), random=True)
        )

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        live = [index for index, row in enumerate(rows) if len(row.target_positions)]
        live.sort(key=lambda index: -len(rows[index].ids))
        overhead = PASS_OVERHEAD * ENOUGH_TOKENS[self.machine.device.type]
        while live:
            fitting = self.plan.tokens // self._room(len(rows[live[0]].ids))
            count = 1 if self.found.row_by_row else fitting
            lengths = np.array([len(rows[index].ids) for index in live[: max(1, count)]])
            if self.found.reads_padding:
                lengths = lengths[lengths == lengths[0]]
            # The padding that is spared if the rows from each one on have a pass of their own.
            spared = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
            count = int(spared.argmax()) if spared.max() > overhead else len(lengths)
            yield live[:count]
            del live[:count]

    def _forward(self, rows: Sequence[Row]) -> tuple[Tensor, Indices]:
        batch = self.found.objective.batch(self.model, rows)
        outputs, targets = (
            self._call(batch),
            torch.from_numpy(batch.targets).to(self.machine.device),
        )
        losses = F.cross_entropy(outputs.logits[batch.where].float(), targets, reduction="none")
        if self.found.balances_router:
            # Row by row, and weighted by the row's targets, so that no cut of a step changes it.
            share = self.model.config.get_text_config().router_aux_loss_coef
            losses = losses + share * outputs.aux_loss
        return losses, batch.where[0]

    def _call(self, batch: Batch) -> Any:
        inputs = {k: torch.from_numpy(v).to(self.machine.device) for k, v in batch.inputs.items()}
        with self.machine.autocast():
            return self.model(**inputs, use_cache=False)

    def _forward_only(self, tokens: int) -> object:
        return self._call(self.found.objective.batch(self.model, [filler_row(tokens - 1)]))


class QuickerPlainPath(PlainPath):
    """For a model that cannot take the fast path: the same rows, through quicker linear layers."""

    def __init__(self, model: Any, found: Survey, machine: Machine, stand_ins: StandIns) -> None:
        super().__init__(model, found, machine)
        self._stand_ins = stand_ins

    def losses(self, rows: Sequence[Row], weight: Tensor | None) -> Losses:
        with self._stand_ins.installed():
            return super().losses(rows, weight)

    def prepare(self, workload: Workload, budget: int, state_bytes: int) -> None:
        """Draws no random numbers, so that a seed's dropout is the plain path's."""
        device = self.machine.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            super().prepare(workload, budget, state_bytes)

    def choices(self) -> list[Choice]:
        return [Choice("accelerators", self._stand_ins.name, "those that apply to padded rows")]

    def _forward_only(self, tokens: int) -> object:
        with self._stand_ins.installed():
            return super()._forward_only(tokens)
