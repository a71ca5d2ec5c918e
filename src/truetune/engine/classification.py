"""A classifier's outputs for each row: from padded batches, or from prefix trees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truetune.data.rows import Row
from truetune.data.sharing import walk
from truetune.engine import attention, memory
from truetune.engine.blocks import Blocks
from truetune.engine.fast import ENOUGH_NODES
from truetune.engine.overrides import attention_named
from truetune.engine.plain import ENOUGH_TOKENS, PlainPath
from truetune.engine.tree import Size, Tree, cut


class Classifier(PlainPath):
    """Both ways give the logarithm of each class's probability."""

    def padded(self, rows: Sequence[Row]) -> np.ndarray:
        self.plan = memory.Plan(ENOUGH_TOKENS[self.machine.device.type])
        found = np.empty((len(rows), self.found.outputs))
        for indices in self._micro_batches(rows):
            batch = self.found.objective.batch(self.model, [rows[index] for index in indices])
            found[indices] = _log_chances(self._call(batch).logits)
        return found

    def shared(self, rows: Sequence[Row], most_nodes: int) -> np.ndarray:
        """For a decoder. What the rows of a tree share is computed once."""
        found = np.empty((len(rows), self.found.outputs))
        enough = ENOUGH_NODES[self.machine.device.type]
        for branches, _ in cut(walk(rows), Size(most_nodes), enough):
            tree = Tree.grow(branches)
            found[tree.owners] = _log_chances(self._logits(tree))
        return found

    def _logits(self, tree: Tree) -> Tensor:
        """The head reads every node, and the model would then keep only the last."""
        tokens, positions, ends, sources = (
            torch.as_tensor(values, device=self.machine.device)
            for values in (tree.tokens, tree.positions, tree.ends, tree.sources)
        )
        heard: list[Tensor] = []
        head = self.model.get_submodule(self.found.head)
        with (
            attention_named(self.model, attention.NAME),
            head.register_forward_hook(lambda _, __, logits: heard.append(logits[0, sources])),
        ):
            self.model(**attention.as_one_row(tokens, positions), tree=Blocks(ends, positions))
        return heard[0]


def _log_chances(logits: Tensor) -> np.ndarray:
    return logits.cpu().double().log_softmax(-1).numpy()
