"""How a micro-batch's tokens are laid out, which decides the attention that reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from truetune.data.sharing import Branch
from truetune.engine import flash
from truetune.engine.attention import Rectangle, Structure
from truetune.engine.blocks import Blocks
from truetune.engine.graphs import ALIGNMENT
from truetune.engine.tree import Indices, Size, Tree, growth

PROOF_ROWS, LONGEST_PROOF_ROW = 3, 192


@dataclass(frozen=True)
class Arrangement:
    """A prefix tree, read in blocks."""

    longest: int
    """The most tokens in a row."""
    onednn: bool = False

    @property
    def granule(self) -> int:
        """A micro-batch's nodes are a multiple of this."""
        return 1

    @property
    def least(self) -> Size:
        """What a micro-batch must be able to hold: any one row."""
        return Size(self.longest, self.longest, reread=1, branches=PROOF_ROWS)

    def growth(self, branches: Sequence[Branch]) -> Iterator[Size]:
        return growth(branches)

    def laid_out(self, branches: Sequence[Branch], size: Size) -> tuple[Tree, list[Indices]]:
        """The tree padded to `size`, and what else attention needs to know of it."""
        return Tree.grow(branches).padded(size), []

    def structure(self, ends: Tensor, positions: Tensor, rest: Tensor, size: Size) -> Structure:
        """From what `laid_out` gave, once that is on the device."""
        return Blocks(ends, positions, self.onednn)


@dataclass(frozen=True)
class Segmented(Arrangement):
    """A prefix tree, read by flash attention."""

    trunk_apart: bool = False

    @property
    def least(self) -> Size:
        """Also a proof's rows together: cut apart, they would have no trunk to put on trial.

        Nodes cost memory, so without that trunk they are left to the job's own steps.
        """
        tokens = max(self.longest, PROOF_ROWS * min(self.longest, LONGEST_PROOF_ROW))
        nodes = tokens if self.trunk_apart else self.longest
        return super().least._replace(nodes=nodes, targets=tokens)

    def growth(self, branches: Sequence[Branch]) -> Iterator[Size]:
        return growth(branches, self.trunk_apart)

    def laid_out(self, branches: Sequence[Branch], size: Size) -> tuple[Tree, list[Indices]]:
        tree = Tree.grow(branches)
        return tree.padded(size), flash.segment_arrays(tree, size, self.longest, self.trunk_apart)

    def structure(self, ends: Tensor, positions: Tensor, rest: Tensor, size: Size) -> Structure:
        return flash.Segments.of(rest, size, self.longest, self.trunk_apart)


@dataclass(frozen=True)
class Rectangular(Arrangement):
    """Rows padded to one width, which share nothing."""

    @property
    def granule(self) -> int:
        read = self.longest - 1
        return read + -read % ALIGNMENT.nodes

    @property
    def least(self) -> Size:
        return Size(self.granule, self.granule, reread=0, branches=1)

    def growth(self, branches: Sequence[Branch]) -> Iterator[Size]:
        for size in growth(branches):
            yield Size(size.branches * self.granule, size.targets, 0, size.branches)

    def laid_out(self, branches: Sequence[Branch], size: Size) -> tuple[Tree, list[Indices]]:
        lengths = [len(branch.read) for branch in branches]
        width = size.nodes // size.branches
        tree = Tree.grow([replace(branch, shared=0) for branch in branches])
        starts = np.repeat(np.arange(len(lengths)) * width, lengths)
        return tree.padded(size, places=starts + tree.positions), []

    def structure(self, ends: Tensor, positions: Tensor, rest: Tensor, size: Size) -> Structure:
        return Rectangle(positions.new_empty(size.branches, size.nodes // size.branches))
