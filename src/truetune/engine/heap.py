"""What glibc does with the memory that a step frees."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
"""Where glibc's own adjustments end up, in a process that has freed large tensors."""


def reused() -> AbstractContextManager[None]:
    """It is kept, as a GPU's allocator does. Otherwise each step faults every page in again."""
    return _tuned({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})


def returned() -> AbstractContextManager[None]:
    """For whole layers that come and go, which would fragment the heap past the model's size."""
    return _tuned({_MMAP_THRESHOLD: 2**18})


@contextmanager
def _tuned(settings: dict[int, int]) -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, value in settings.items():
        libc.mallopt(setting, value)
    try:
        yield
    finally:
        for setting, value in _USUAL.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
