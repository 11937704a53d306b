"""Sizes and lengths of time as people read them, in findings and in views alike."""

from __future__ import annotations

import math


def figure(value: float) -> str:
    """Three significant digits, without an exponent at everyday sizes."""
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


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
