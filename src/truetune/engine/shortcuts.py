"""Which shortcut past flash attention, if any, suits a job's rows and its card."""

from collections import deque

import torch
from torch.nn.attention import SDPBackend

from truetune.data.sharing import walk
from truetune.engine.fast import Accelerators, Shortcut
from truetune.engine.machine import Machine
from truetune.engine.paths import Workload
from truetune.engine.survey import Survey
from truetune.engine.tree import Size

FEWEST_KEYS_SPARED = 3
"""For each node. Reading a trunk apart moves as many bytes for a node as two gathered keys do."""
# cuDNN's kernel takes about a twelfth off a step of rows 2,048 long, and less off shorter ones.
SHORTEST_PADDED_ROW, MOST_PADDING = 1024, 0.03


def shortcut(workload: Workload, found: Survey, machine: Machine) -> Shortcut | None:
    if found.narrowest_window <= workload.longest:
        return None
    tree = _total(workload, None)
    spared = tree.reread - _total(workload, "the trunk read once").reread
    # The proof's rows are among these. If they began differently, they would have no trunk.
    roots = {int(row.ids[0]) for rows in workload.steps for row in rows}
    if len(roots) == 1 and spared >= FEWEST_KEYS_SPARED * tree.nodes:
        return "the trunk read once"
    if (
        workload.longest >= SHORTEST_PADDED_ROW
        and _total(workload, "padded rows by SDPA").nodes <= (1 + MOST_PADDING) * tree.nodes
        and _sdpa_backend(machine, max(found.head_dims)) == SDPBackend.CUDNN_ATTENTION
    ):
        return "padded rows by SDPA"
    return None


def _total(workload: Workload, shortcut: Shortcut | None) -> Size:
    growth = Accelerators(flash=True, shortcut=shortcut).arrangement(workload.longest).growth
    sizes = [size for rows in workload.steps for size in deque(growth(walk(rows)), maxlen=1)]
    return Size(*map(sum, zip(Size(0, 0, 0, 0), *sizes, strict=True)))


def _sdpa_backend(machine: Machine, head_dim: int) -> SDPBackend:
    """torch chooses cuDNN only on the cards and versions where that is the quicker, and right."""
    shape = 2, 2, SHORTEST_PADDED_ROW, head_dim
    x = torch.empty(shape, dtype=machine.dtype, device=machine.device, requires_grad=True)
    return SDPBackend(torch._fused_sdp_choice(x, x, x, is_causal=True))
