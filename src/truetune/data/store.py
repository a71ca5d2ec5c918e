"""Token rows in one file, which is mapped and not loaded, so that their size costs no memory."""

import hashlib
import json
import mmap
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from truetune.data.rows import Row

TARGET = np.int32(-(2**31))
"""A stored token is its id, with the sign bit set if it is a target."""
Packed = NDArray[np.int32]
Indices = NDArray[np.int64]
_HEADER = 8
"""The file is the number of tokens, the tokens, and then an npz archive that indexes them."""
BLOCK = 2**21


class StoreWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._columns = {name: array("q") for name in ("lengths", "targets", "sizes", "numbers")}
        self._keys = bytearray()
        file.write(bytes(_HEADER))

    def __len__(self) -> int:
        return len(self._columns["sizes"])

    def add(self, number: int, sequences: Sequence[Packed]) -> None:
        """One unit: a chat's sequences, or a window of text."""
        key = hashlib.sha256()
        for sequence in sequences:
            self._file.write(sequence.data)
            key.update(sequence.data)
            self._columns["lengths"].append(len(sequence))
            self._columns["targets"].append(int(np.count_nonzero(sequence[1:] < 0)))
        self._columns["sizes"].append(len(sequences))
        self._columns["numbers"].append(number)
        self._keys += key.digest()[:8]

    def finish(self, positions: Any, facts: dict[str, Any]) -> None:
        arrays: dict[str, Any] = {
            **self._columns,
            "keys": np.frombuffer(self._keys, np.int64),
            "positions": positions,
            "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
        }
        np.savez(self._file, **arrays)
        self._file.seek(0)
        self._file.write(sum(self._columns["lengths"]).to_bytes(_HEADER, "little"))
        self._file.flush()


class Store:
    """It stays readable after its file is closed or deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        count = int.from_bytes(file.read(_HEADER), "little")
        file.seek(_HEADER + 4 * count)
        with np.load(file, allow_pickle=False) as index:
            self.lengths, self.targets = index["lengths"], index["targets"]
            self.sizes, self.numbers, self.keys = index["sizes"], index["numbers"], index["keys"]
            self.positions = index["positions"]
            self.facts: dict[str, Any] = json.loads(index["facts"].tobytes())
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.tokens: Packed = np.frombuffer(self._map, np.int32, count, _HEADER)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.firsts = np.cumsum(self.sizes) - self.sizes

    def release(self) -> None:
        """Hands the pages that were read back to the system."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True, eq=False)
class Rows:
    """Units that are shuffled and counted as one: a chat with all its sequences, or a window."""

    store: Store
    units: Indices

    def __len__(self) -> int:
        return len(self.units)

    def take(self, indices: Iterable[int]) -> list[Row]:
        store, rows = self.store, []
        for unit in self.units[np.fromiter(indices, np.int64)].tolist():
            first, number = store.firsts[unit], int(store.numbers[unit])
            for at in range(first, first + store.sizes[unit]):
                packed = store.tokens[store.starts[at] :][: store.lengths[at]]
                rows.append(Row(packed & ~TARGET, packed < 0, number))
        return rows

    @cached_property
    def _sequences(self) -> Indices:
        return _ranges(self.store.firsts[self.units], self.store.sizes[self.units])

    @property
    def lengths(self) -> Indices:
        """Of each sequence."""
        return self.store.lengths[self._sequences]

    @property
    def numbers(self) -> Indices:
        """The data's row that each unit came from."""
        return self.store.numbers[self.units]

    @property
    def keys(self) -> Indices:
        """Equal for units with the same tokens and targets."""
        return self.store.keys[self.units]

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def targets(self) -> int:
        return int(self.store.targets[self._sequences].sum())

    def blocks(self) -> Iterator[tuple[Packed, NDArray[np.bool_], Indices, Indices]]:
        """All sequences, many at a time and end to end: ids, target flags, lengths, row numbers."""
        store, lengths = self.store, self.lengths
        numbers = np.repeat(self.numbers, store.sizes[self.units])
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // BLOCK)) + 1
        for part in np.split(np.arange(len(lengths)), cuts) if len(lengths) else ():
            packed = store.tokens[_ranges(store.starts[self._sequences[part]], lengths[part])]
            store.release()
            yield packed & ~TARGET, packed < 0, lengths[part], numbers[part]


def _ranges(starts: Indices, lengths: Indices) -> Indices:
    """The ranges' members, one range after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
