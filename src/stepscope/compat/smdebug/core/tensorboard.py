"""Scalars and histograms in TensorBoard's event files, encoded by hand so that a hook needs no protobuf."""

from __future__ import annotations

import os
import struct
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.format import tfrecord

_BINS = 30


class TensorBoard:
    """One file for each mode. Events are kept until `flush`."""

    def __init__(self, folder: str, worker: str) -> None:
        self._folder = Path(folder).absolute()
        self._name = f"{int(time.time())}.{worker}.{os.getpid()}.tfevents"
        self._waiting: dict[str, list[bytes]] = {}

    def scalar(self, mode: str, step: int, tag: str, value: float, when: float | None = None) -> None:
        with np.errstate(all="ignore"):
            self._add(mode, step, tag, b"\x15" + np.array(value).astype("<f4").tobytes(), when)

    def histogram(self, mode: str, step: int, tag: str, array: NDArray[Any]) -> None:
        if array.dtype.kind not in "fiu":
            return
        values = array[np.isfinite(array)].astype(np.float64)
        if not len(values):
            return
        low, high = values.min(), values.max()
        with np.errstate(all="ignore"):
            places = np.nan_to_num((values - low) / (high - low) * _BINS).clip(0, _BINS - 1).astype(np.intp)
            limits = np.linspace(low, high, _BINS + 1)[1:]
            totals = (low, high, len(values), values.sum(), values @ values)
        message = b"".join(struct.pack("<Bd", number << 3 | 1, total) for number, total in enumerate(totals, 1))
        message += _field(6, limits.astype("<f8").tobytes())
        message += _field(7, np.bincount(places, minlength=_BINS).astype("<f8").tobytes())
        self._add(mode, step, tag, _field(5, message), None)

    def flush(self) -> None:
        while self._waiting:
            mode, events = self._waiting.popitem()
            (self._folder / mode).mkdir(parents=True, exist_ok=True)
            with (self._folder / mode / self._name).open("ab") as file:
                if not file.tell():
                    events.insert(0, struct.pack("<Bd", 9, time.time()) + _field(3, b"brain.Event:2"))
                file.write(b"".join(map(tfrecord.frame, events)))

    def _add(self, mode: str, step: int, tag: str, content: bytes, when: float | None) -> None:
        summary = _field(1, _field(1, tag.encode("utf-8", "replace")) + content)
        event = struct.pack("<Bd", 9, when or time.time()) + b"\x10" + _varint(step) + _field(5, summary)
        self._waiting.setdefault(mode, []).append(event)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
