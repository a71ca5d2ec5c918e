"""The device, the precision of its arithmetic, and its memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from truetune.findings import UsageError
from truetune.options import Options, Precision
from truetune.progress import Choice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Below this width, casting costs a CPU more than bf16 products save.
NARROWEST_FOR_CPU_BF16 = 512


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: Precision

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[None]:
        # A cached cast would be replayed stale by a CUDA graph.
        half = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype, enabled=half, cache_enabled=False)

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # a container's limit; "max" where there is none
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
        return free

    def fetch(self, values: Tensor) -> Callable[[], np.ndarray]:
        """Starts a copy to the host. Calling the result waits for it, and for no later work."""
        if self.device.type != "cuda":
            return lambda: values.cpu().numpy()
        copy, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

        def wait() -> np.ndarray:
            arrived.synchronize()
            return copy.numpy()

        return wait

    @contextmanager
    def capped(self, memory: int | None) -> Iterator[None]:
        """Makes CUDA's allocator refuse to go past `memory`."""
        if self.device.type != "cuda" or memory is None:
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        share = min(1.0, memory / torch.cuda.mem_get_info(self.device)[1])
        torch.cuda.set_per_process_memory_fraction(share, self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)


def choose_machine(options: Options, width: int) -> tuple[Machine, list[Choice]]:
    """`width` is the model's hidden size."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    best = next(name for name, there in present.items() if there)
    kind: str = options.device or best
    if kind == "tpu":  # training takes another layout, and never gets here
        raise UsageError("A TPU only trains. Leave --device out, or pass cpu.")
    if not present[kind]:
        raise UsageError(f"torch finds no {kind} device here. Leave --device out, or pass cpu.")
    device = (
        torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    )
    about = torch.cuda.get_device_name(device) if kind == "cuda" else "the fastest device here"
    precision, why = _fastest_precision(device, width)
    return Machine(device, options.precision or precision), [
        Choice("device", kind, "as asked" if options.device else about),
        Choice(
            "precision", options.precision or precision, "as asked" if options.precision else why
        ),
    ]


def cpu_has_bf16() -> bool:
    """oneDNN offers it even where it emulates it, and refuses it if it is held to AVX2."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _fastest_precision(device: torch.device, width: int) -> tuple[Precision, str]:
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16", "this card has bf16; trained weights stay float32"
        return "fp16", "this card has no bf16; the loss is scaled and trained weights are float32"
    if device.type == "cpu" and cpu_has_bf16():
        if width >= NARROWEST_FOR_CPU_BF16:
            return "bf16", "this CPU has bf16 instructions; trained weights stay float32"
        return "fp32", "16 bits gain nothing on so small a model"
    return "fp32", "16 bits are no faster on this device"
