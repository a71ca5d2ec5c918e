"""Token rows in one file, which is mapped and not loaded, so that their size costs no memory."""

import hashlib
import json
import mmap
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from truetune.data.rows import Row

TARGET = np.int32(-(2**31))
"""A stored token is its id, with the sign bit set if it is a target."""
Packed = NDArray[np.int32]
Indices = NDArray[np.int64]
Spanned = tuple[list[int], list[int]]
"""A sequence's ids, and the start and end of each of its runs of targets."""
_HEADER = 8
"""The file is the number of tokens, the tokens, and then an npz archive that indexes them."""
BLOCK = 2**21


class Units:
    """A batch of units on its way into the store, with its tokens end to end."""

    def __init__(self) -> None:
        self.ids = array("i")
        self.spans: list[int] = []
        """Where each run of targets starts and ends."""
        self.lengths: list[int] = []
        self.sizes: list[int] = []
        self.numbers: list[int] = []

    def add(self, number: int, sequences: Sequence[Spanned]) -> None:
        """One unit: a chat's sequences, or a window of text."""
        for ids, spans in sequences:
            at = len(self.ids)
            self.spans += [at + edge for edge in spans]
            self.ids.fromlist(ids)
            self.lengths.append(len(ids))
        self.sizes.append(len(sequences))
        self.numbers.append(number)


class StoreWriter:
    def __init__(self, file: IO[bytes], vocab_size: int, labelled: bool) -> None:
        """In `labelled` rows, the one target is the index of a class and not a token."""
        self._file, self._labelled = file, labelled
        self.seen = np.zeros(vocab_size + 1, bool)
        """Which ids occur. The last stands for all that are past the vocabulary."""
        self._columns = {name: array("q") for name in ("lengths", "targets", "sizes", "numbers")}
        self._keys = bytearray()
        file.write(bytes(_HEADER))

    def __len__(self) -> int:
        return len(self._columns["sizes"])

    def add(self, units: Units) -> None:
        if not units.numbers:
            return
        ids = np.frombuffer(units.ids, np.int32)
        lengths = np.array(units.lengths)
        starts = np.cumsum(lengths) - lengths
        edges = np.zeros(len(ids) + 1, np.int8)
        np.add.at(edges, units.spans[0::2], 1)
        np.add.at(edges, units.spans[1::2], -1)
        is_target = np.cumsum(edges[:-1], dtype=np.int8).astype(bool)
        is_target[starts] = False
        tokens = ids[~is_target] if self._labelled else ids
        self.seen[np.minimum(tokens, len(self.seen) - 1)] = True
        packed = np.where(is_target, ids | TARGET, ids)
        self._file.write(packed.data)
        bounds = np.append(starts, len(ids))[np.cumsum([0, *units.sizes])].tolist()
        for start, end in pairwise(bounds):
            self._keys += hashlib.sha256(packed.data[start:end]).digest()[:8]
        self._columns["targets"].extend(np.add.reduceat(is_target, starts, dtype=int).tolist())
        for name in ("lengths", "sizes", "numbers"):
            self._columns[name].extend(getattr(units, name))

    def finish(self, positions: Any, notes: dict[str, Any]) -> None:
        arrays: dict[str, Any] = {
            **self._columns,
            "keys": np.frombuffer(self._keys, np.int64),
            "positions": positions,
            "labelled": self._labelled,
            "notes": np.frombuffer(json.dumps(notes).encode(), np.uint8),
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
            self.positions, self.labelled = index["positions"], bool(index["labelled"])
            self.notes: dict[str, Any] = json.loads(index["notes"].tobytes())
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
                rows.append(Row(packed & ~TARGET, packed < 0, number, store.labelled))
        return rows

    @cached_property
    def _sequences(self) -> Indices:
        return _ranges(self.store.firsts[self.units], self.store.sizes[self.units])

    @property
    def lengths(self) -> Indices:
        """The tokens in each sequence."""
        return self.store.lengths[self._sequences] - self.store.labelled

    @property
    def classes(self) -> Packed:
        """The index of each labelled row's class."""
        return self.store.tokens[self.store.starts[self._sequences] + self.lengths] & ~TARGET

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
        """The most ids in a `Row`."""
        return int(self.store.lengths[self._sequences].max(initial=0))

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
