"""The framing of TensorBoard's event files, which smdebug used for its tensors too."""

from __future__ import annotations

import struct

HEAD = struct.Struct("<QI")  # The payload's length, and that length's checksum.
TAIL_BYTES = 4


def _table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(entry >> 1) ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table


_TABLE = _table()


def checksum(data: bytes) -> int:
    """The masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    head = HEAD.pack(len(payload), checksum(len(payload).to_bytes(8, "little")))
    return head + payload + checksum(payload).to_bytes(TAIL_BYTES, "little")
