"""What a section is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepscope.views.charts.style import Figure
from stepscope.views.clock import Floats
from stepscope.views.table import Table


class Chart(NamedTuple):
    title: str
    figure: Figure
    note: str = ""
    wide: bool = False


class Part(NamedTuple):
    label: str
    share: float
    amount: str
    colour: str


class Shares(NamedTuple):
    """One bar that is divided among its parts."""

    title: str
    parts: list[Part]
    note: str = ""


class Tiles(NamedTuple):
    """A few figures in large print, by their captions."""

    figures: dict[str, str]


class Tabs(NamedTuple):
    blocks: list[Chart | Table]


Block = Chart | Shares | Tiles | Tabs | Table


@dataclass
class Section:
    """`hint` says what is missing and how to get it. It is our own text, with commands in backticks."""

    lines: list[str] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    hint: str = ""


def section(lines: Iterable[str | None], blocks: Iterable[Block | None], hint: str = "") -> Section:
    return Section([line for line in lines if line], [block for block in blocks if block is not None], hint)


def chart(title: str, figure: Figure | None, note: str = "", *, wide: bool = False) -> Chart | None:
    return None if figure is None else Chart(title, figure, note, wide)


def tabs(*blocks: Chart | Table | None) -> Block | None:
    kept = [block for block in blocks if block is not None]
    return Tabs(kept) if len(kept) > 1 else next(iter(kept), None)


def shares(title: str, parts: Mapping[str, tuple[float, str, str]], note: str = "") -> Shares | None:
    """`parts` has each one's size, that size in words, and its colour."""
    whole = sum(size for size, _, _ in parts.values())
    kept = [Part(label, size / whole, *look) for label, (size, *look) in parts.items() if size > 5e-4 * whole]
    return Shares(title, kept, note) if kept else None


def percentiles(rows: list[Floats]) -> dict[str, list[float]]:
    """Columns for a table with a row for each array. None may be empty."""
    levels = {"Median": 50, "p95": 95, "p99": 99, "Max": 100, "Min": 0}
    found = [np.percentile(values, list(levels.values())).tolist() for values in rows]
    return {title: [row[place] for row in found] for place, title in enumerate(levels)}
