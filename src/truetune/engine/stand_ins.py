"""The quicker linear layers that take the stock ones' places while a path runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from truetune.engine.folding import Folding
from truetune.engine.machine import Machine
from truetune.engine.overrides import swapped
from truetune.engine.products import onednn_stand_ins, uses_onednn


class StandIns:
    def __init__(self, model: nn.Module, machine: Machine, folding: Folding | None) -> None:
        onednn = uses_onednn(machine.device, machine.dtype)
        self._folding = folding if folding and folding.stand_ins else None
        self._modules = onednn_stand_ins(model) if onednn else {}
        self._modules |= folding.stand_ins if folding else {}
        self.name = ", ".join(["oneDNN"] * onednn + ["folded LoRA"] * bool(self._folding))
        """Empty if there are none."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        if self._folding:
            self._folding.refresh()
        with swapped(self._modules):
            yield
