"""What the front and a worker say to each other, over a pair of sockets."""

from __future__ import annotations

import json
import struct
from typing import NamedTuple

SIZES = struct.Struct("!IQ")


class Message(NamedTuple):
    """A request, or with a status its answer."""

    body: bytes
    headers: dict[str, str]
    status: int = 0

    def head(self) -> bytes:
        """All but the body, which follows it."""
        facts = json.dumps([self.headers, self.status]).encode()
        return SIZES.pack(len(facts), len(self.body)) + facts

    @classmethod
    def parse(cls, facts: bytes, body: bytes) -> Message:
        return cls(body, *json.loads(facts))


def refusal(status: int, text: str) -> Message:
    return Message(text.encode(errors="replace"), {"content-type": "text/plain; charset=utf-8"}, status)
