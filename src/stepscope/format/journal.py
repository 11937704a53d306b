"""The framing of a journal: an append-only file that stays readable wherever it is cut or damaged.

A frame is a marker, the payload's length, a CRC-32 of that length and the payload, and the payload. The
payload is the length of a JSON header, the header, and the raw arrays that the header points to.
"""

from __future__ import annotations

import json
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepscope.format.rows import TABLES, Row

SUFFIX = ".journal"

# JSON is written as ASCII, so no name or message can imitate this marker.
_MARKER = b"\xf5SS\xfa"
_HEAD = struct.Struct("<4sII")
_LENGTH = struct.Struct("<I")


@dataclass
class Frame:
    """The rows of one flush, as columns by table. A frame with no tables closes its segment."""

    worker: str
    attempt: int
    tables: dict[str, dict[str, Any]]


@dataclass
class Scan:
    """What a stretch of a journal holds. Offsets count from the start of that stretch."""

    frames: list[Frame] = field(default_factory=list)
    damaged: list[tuple[int, int]] = field(default_factory=list)
    end: int = 0  # After the last good frame. What follows is torn, or still being written.
    closed: bool = False


def segment_name(worker: str, attempt: int, number: int) -> str:
    return f"{worker}.{attempt}.{number:06d}"


def split_segment_name(name: str) -> tuple[str, int, int]:
    worker, attempt, number = name.rsplit(".", 2)
    return worker, int(attempt), int(number)


def encode_frame(worker: str, attempt: int, rows: Mapping[str, Sequence[Row]]) -> bytes:
    arrays = bytearray()
    tables: dict[str, dict[str, Any]] = {}
    for table, table_rows in rows.items():
        columns = tables[table] = {}
        for name, values in zip(TABLES[table]._fields, zip(*table_rows)):
            # Floats are far cheaper to write raw than as text.
            if isinstance(values[0], np.ndarray) or (
                type(values[0]) is float and len(values) > 4 and None not in values
            ):
                block = np.array(values)
                columns[name] = {"dtype": block.dtype.str, "shape": block.shape, "offset": len(arrays)}
                arrays += block.tobytes()
            else:
                columns[name] = values
    header = json.dumps({"worker": worker, "attempt": attempt, "tables": tables}, separators=(",", ":"))
    payload = _LENGTH.pack(len(header)) + header.encode("ascii") + arrays
    return _HEAD.pack(_MARKER, len(payload), _checksum(payload)) + payload


def scan(data: bytes) -> Scan:
    """Read every intact frame, and step over damage to the next one."""
    found = Scan()
    start = data.find(_MARKER)
    while start >= 0:
        decoded = _decode_frame(data, start)
        if decoded is None:
            start = data.find(_MARKER, start + 1)
            continue
        frame, end = decoded
        if start > found.end:
            found.damaged.append((found.end, start))
        found.end = end
        if frame.tables:
            found.frames.append(frame)
        else:
            found.closed = True
        start = data.find(_MARKER, end)
    return found


def _checksum(payload: bytes) -> int:
    return zlib.crc32(payload, zlib.crc32(_LENGTH.pack(len(payload))))


def _decode_frame(data: bytes, start: int) -> tuple[Frame, int] | None:
    if start + _HEAD.size > len(data):
        return None
    _, length, checksum = _HEAD.unpack_from(data, start)
    end = start + _HEAD.size + length
    if end > len(data):
        return None
    payload = data[start + _HEAD.size : end]
    if _checksum(payload) != checksum:
        return None
    arrays = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
    header = json.loads(payload[_LENGTH.size : arrays])
    for columns in header["tables"].values():
        for name, column in columns.items():
            if isinstance(column, dict):
                flat = np.frombuffer(payload, column["dtype"], math.prod(column["shape"]), arrays + column["offset"])
                columns[name] = flat.reshape(column["shape"])
    return Frame(header["worker"], header["attempt"], header["tables"]), end
