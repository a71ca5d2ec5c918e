"""Scalars in TensorBoard's event files.

Importing TensorBoard takes longer than `explain` may, and four of its messages are all that is
needed: Event, Summary, Summary.Value and TensorProto.
"""

import struct
from collections.abc import Iterator

from truetune.doctor.logs.history import Entry

FLOAT_FORMATS = {1: "<f", 2: "<d"}  # by TensorProto.dtype
FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def is_events(content: bytes) -> bool:
    return b"brain.Event:" in content[:64]


def entries(content: bytes, prefix: str = "") -> Iterator[Entry]:
    """A record that is cut short, as the last of a running job's may be, ends the file."""
    start = 0
    while start + 12 <= len(content):
        (size,) = struct.unpack_from("<Q", content, start)
        record, start = content[start + 12 : start + 12 + size], start + size + 16
        if len(record) < size:
            return
        event = dict(_fields(record))
        for _, value in _fields(event.get(5, b"")):
            parts = dict(_fields(value))
            if (number := _scalar(parts)) is not None:
                tag = prefix + parts.get(1, b"").decode()
                yield {"step": _varint(event.get(2, b"\0"), 0)[0], tag: number}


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
