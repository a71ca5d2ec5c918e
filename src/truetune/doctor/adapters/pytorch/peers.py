"""Each process's part in a step, passed through the job's key-value store.

A collective would hang the run if one process's doctor failed. The store never makes anyone wait.
"""

import json
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from truetune.doctor.evidence import Peer

LAST_WAIT = timedelta(seconds=5)
_runs = count()


class Peers:
    def __init__(self) -> None:
        self.rank, self.count = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.count = dist.get_rank(), dist.get_world_size()
            store = dist.distributed_c10d._get_default_store()
            self._store = dist.PrefixStore(f"truetune/{next(_runs)}", store)

    def post(self, step: int, peer: Peer) -> None:
        self._store.set(f"{step}/{self.rank}", json.dumps(asdict(peer)))

    def collect(self, step: int, wait: bool) -> list[Peer] | None:
        """None until every other process has posted."""
        if not (keys := [f"{step}/{rank}" for rank in range(1, self.count)]):
            return []
        with suppress(RuntimeError):  # the wait ran out, or the job's store is gone
            if wait:
                self._store.wait(keys, LAST_WAIT)
            if self._store.check(keys):
                peers = [Peer(**json.loads(text)) for text in self._store.multi_get(keys)]
                for key in keys:
                    self._store.delete_key(key)
                return peers
        return None
