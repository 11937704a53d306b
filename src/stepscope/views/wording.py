"""Numbers and names as people read them."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Sequence

# Controls would let a layer's name move the cursor, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "?", text)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def in_order(names: Iterable[str]) -> list[str]:
    """With rank2 before rank10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def some(names: Sequence[str], most: int = 4) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def figure(value: float) -> str:
    """Three significant digits, without an exponent at everyday sizes."""
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def rate(per_second: float) -> str:
    return f"{per_second / 1e6:.3g} million" if 1e6 <= per_second < 1e9 else figure(per_second)


def duration(seconds: float) -> str:
    if 0 < seconds < 1e-6:
        return "<0.001 ms"
    if seconds < 0.9995:  # Three digits of any more would be "1e+03".
        return f"{seconds * 1e3:.{2 if seconds < 1e-3 else 3}g} ms"
    if seconds < 60:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def size(number_of_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if number_of_bytes >= scale:
            return f"{figure(number_of_bytes / scale)} {unit}"
    return f"{number_of_bytes / 1e3:.0f} kB" if number_of_bytes >= 1e3 else f"{number_of_bytes:.0f} B"


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.095 else f"{share:.0%}"


def command_line(arguments: Sequence[str]) -> str:
    return printable(shlex.join(arguments))
