"""The devices of a job: rows are dealt along one axis, and layers are split along the other."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from truetune.engine.mesh.meeting import PATIENCE, Seat


class Grid:
    def __init__(self, seat: Seat, kind: str, tensor_parallel: int) -> None:
        if kind == "cuda":
            torch.cuda.set_device(seat.local_rank)
        if not dist.is_initialized():  # under torchrun, a process may serve several jobs
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo",
                store=seat.store(),
                rank=seat.rank,
                world_size=seat.world,
                timeout=PATIENCE,
            )
        shape = seat.world // tensor_parallel, tensor_parallel
        mesh = init_device_mesh(kind, shape, mesh_dim_names=("data", "tensor"))
        self.data, self.tensor = mesh["data"], mesh["tensor"]
        self.seat, self.leads = seat, seat.rank == 0


def most(count: int) -> int:
    """Over all ranks. It goes between the hosts, so it waits for no device."""
    counts = torch.tensor(count)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return int(counts)


def least(count: int) -> int:
    return -most(-count)
