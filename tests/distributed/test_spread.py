import os

import torch
import torch.distributed as dist

from mesh_kit import forbid_coalesced_collectives
from run_kit import forked, status
from truetune.engine.mesh.grid import Grid
from truetune.engine.mesh.meeting import Seat
from truetune.engine.mesh.spread import Cut
from truetune.training.launcher.crew import LOOPBACK


def test_parts_join_into_the_whole_when_some_are_short_or_empty(tmp_path):
    def cut_and_join(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        forbid_coalesced_collectives()
        axis = Grid(Seat(rank, 3, rank, 3, str(tmp_path / "store")), "cpu", 1).data
        for shape, dim in [((6,), 0), ((7, 2), 0), ((4, 2), 0), ((1, 5), 0), ((2, 7, 3), 1)]:
            whole = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)
            cut = Cut(axis, dim, whole.shape)
            chunks = whole.chunk(3, dim)  # as FSDP cuts
            part = cut.part(whole)
            assert torch.equal(part, chunks[rank]) if rank < len(chunks) else not part.numel()
            joined = cut.joined(part)
            assert torch.equal(joined, whole) and joined.is_contiguous()
        dist.barrier()

    ranks = [forked(lambda rank=rank: cut_and_join(rank)) for rank in range(3)]
    assert list(map(status, ranks)) == [0, 0, 0]
