"""Scalars in TensorBoard's event files.

Importing TensorBoard takes longer than `explain` may, and four of its messages are all that is
needed: Event, Summary, Summary.Value and TensorProto.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from truetune.doctor.logs.table import Series, Table, joined, role_of, rows_by

FLOAT_FORMATS = {1: "<f", 2: "<d"}  # by TensorProto.dtype
FIXED_SIZES = {1: 8, 5: 4}  # by wire type
TIME, STEP = 0x09, 0x10
"""The keys of an Event's first two fields."""
MARK = -12345.5
MARKER = struct.pack("<f", MARK)
SAMPLED = 61
DAMAGE = (LookupError, ValueError, OverflowError, struct.error)
"""What parsing a damaged record raises."""


def is_events(content: bytes) -> bool:
    return b"brain.Event:" in content[:64]


def table(files: Iterable[tuple[bytes, str]]) -> Table:
    """Each file's content comes with a prefix for its tags. A step's scalars make one row."""
    parts: dict[str, list[Series]] = defaultdict(list)
    steps = np.empty(0)
    for content, prefix in files:
        starts, ends = _records(content)
        own, starts = _steps(np.frombuffer(content, np.uint8), starts)
        for tag, series in _columns(content, starts, ends):
            parts[prefix + tag].append(Series(series.at + len(steps), series.values))
        steps = np.append(steps, own)
    by_epoch = "epoch_loss" in parts  # Keras
    found = {
        tag: joined(each)
        for tag, each in parts.items()
        if role_of(tag) and ("epoch_" in tag or not by_epoch)
    }
    records = joined(found.values()).at
    if by_epoch:
        records = records[steps[records].argsort(kind="stable")]
    rows = np.zeros(len(steps), int)
    rows[records] = np.cumsum(np.diff(steps[records], prepend=-1) != 0)
    found["epoch" if by_epoch else "step"] = Series(records, steps[records])
    return {tag: joined([Series(rows[each.at], each.values)]) for tag, each in found.items()}


def _records(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """A record that is cut short, as the last of a running job's may be, ends the file."""
    size_at, start, last, edges = struct.Struct("<Q").unpack_from, 0, len(content) - 12, [0]
    while start <= last and (start := start + size_at(content, start)[0] + 16) <= last + 16:
        edges.append(start)
    found = np.array(edges)
    return found[:-1] + 12, found[1:] - 4


def _steps(content: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's step, and where its later fields begin."""
    at = starts + 9 * (content.take(starts, mode="clip") == TIME)
    reading = content.take(at, mode="clip") == STEP
    at, steps = at + reading, np.zeros(len(at))
    for digit in range(10):
        byte = content.take(at, mode="clip")
        steps += reading * (byte & 0x7F) * 128.0**digit
        at, reading = at + reading, reading & (byte >= 0x80)
        if not reading.any():
            break
    return steps, at


def _columns(content: bytes, starts: np.ndarray, ends: np.ndarray) -> Iterator[tuple[str, Series]]:
    """Most records of a tag differ only in a value's four bytes, so one is parsed for all."""
    tail = _usual_tail(content, starts, ends)
    cuts = np.maximum(ends - tail - 4, starts)
    spans = zip(starts.tolist(), cuts.tolist(), ends.tolist(), strict=True)
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(content, np.uint8), 4)
    singles: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for marked, rows in rows_by(
        content[start:cut] + MARKER + content[cut + 4 : end] for start, cut, end in spans
    ).items():
        if len(rows) > 1 and (tag := _marked_tag(marked)) is not None:
            yield tag, Series(np.array(rows), windows[cuts[rows]].view("<f4").ravel().astype(float))
            continue
        for row in rows:
            for tag, value in _scalars(content[starts[row] : ends[row]]):
                singles[tag].append((row, value))
    for tag, points in singles.items():
        yield tag, Series(*np.array(points).T)


def _usual_tail(content: bytes, starts: np.ndarray, ends: np.ndarray) -> int:
    """How many bytes follow a value. TensorFlow and Keras put its metadata there."""
    some = np.linspace(0, len(starts), min(len(starts), SAMPLED), endpoint=False, dtype=int)
    tails = Counter(
        len(value[9]) + 2 if 9 in value else 0
        for row in some
        for value in _values(content[starts[row] : ends[row]])
        if _scalar(value) is not None
    )
    return max(tails, key=tails.__getitem__, default=0)


def _marked_tag(event: bytes) -> str | None:
    """None unless the marker stands where the event's only scalar does."""
    with suppress(*DAMAGE):
        ((tag, value),) = _scalars(event)
        return tag if value == MARK else None
    return None


def _values(event: bytes) -> Iterator[dict[int, bytes]]:
    return (dict(_fields(value)) for _, value in _fields(dict(_fields(event)).get(5, b"")))


def _scalars(event: bytes) -> Iterator[tuple[str, float]]:
    for value in _values(event):
        if (number := _scalar(value)) is not None:
            yield value.get(1, b"").decode(), number


def _scalar(value: dict[int, bytes]) -> float | None:
    if 2 in value:  # simple_value
        return struct.unpack("<f", value[2])[0]
    tensor = dict(_fields(value.get(8, b"")))
    layout = FLOAT_FORMATS.get(tensor.get(1, b"\0")[0])
    content = tensor.get(4) or tensor.get(5) or tensor.get(6) or b""
    if layout and len(content) == struct.calcsize(layout):
        return struct.unpack(layout, content)[0]
    return None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field of a protocol buffer: its number and its bytes."""
    end = 0
    while end < len(message):
        key, start = _varint(message, end)
        if key & 7 == 0:
            end = _varint(message, start)[1]
        elif key & 7 == 2:
            size, start = _varint(message, start)
            end = start + size
        else:
            end = start + FIXED_SIZES[key & 7]
        yield key >> 3, message[start:end]


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] & 0x80:
        value, shift, at = value | (message[at] & 0x7F) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1
