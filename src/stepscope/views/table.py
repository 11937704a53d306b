"""A table of figures, worded once and shown in both the report and the terminal."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from stepscope.views import wording

Cells = Mapping[str, Iterable[str | None]]  # By heading.

UNKNOWN = "-"

_GAP = 2
_LEAST_NAME = 18
_LONGEST_CELL = 200


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    style: str  # "figure", "name" (of something in the user's program) or "words".


@dataclass(frozen=True)
class Table:
    """Its columns come in the order of their worth, since a narrow terminal drops the last ones."""

    title: str
    columns: list[Column]
    note: str = ""
    bars: list[float] | None = None  # For each row, its share of the whole.

    @property
    def rows(self) -> list[list[tuple[str, str]]]:
        return [[(c.cells[row], c.style) for c in self.columns] for row in range(len(self.columns[0].cells))]

    def lines(self, width: int, most_rows: int) -> list[Text]:
        columns = [[c.title, *c.cells[:most_rows]] for c in self.columns]
        widths = [max(map(cell_len, cells)) for cells in columns]
        least = [w if c.style == "figure" else min(w, _LEAST_NAME) for c, w in zip(self.columns, widths, strict=True)]
        while len(least) > 2 and sum(least) + _GAP * len(least) > width:
            del least[-1], widths[-1], columns[-1]
        while sum(widths) + _GAP * len(widths) > width and widths != least:
            widths[max(range(len(widths)), key=lambda n: (widths[n] > least[n], widths[n]))] -= 1
        lines = []
        for number, cells in enumerate(zip(*columns, strict=True)):
            fitted = map(_fitted, cells, widths, self.columns)
            lines.append(Text("".join(" " * _GAP + cell for cell in fitted).rstrip(), "" if number else "dim"))
        return lines


def _fitted(cell: str, width: int, column: Column) -> str:
    while cell_len(cell) > width:  # Paths of layers and files differ at their ends.
        cell = "…" + cell[2:] if column.style == "name" else cell[:-2] + "…"
    padding = " " * (width - cell_len(cell))
    return padding + cell if column.style == "figure" else cell + padding


def table(
    title: str,
    columns: Cells,
    *,
    names: Collection[str] = (),
    words: Collection[str] = (),
    note: str = "",
    bars: Iterable[float] | None = None,
) -> Table | None:
    """Leaves out a column of which nothing is known, and gives None for no rows."""
    kept = []
    for heading, given in columns.items():
        cells = [wording.printable(cell)[:_LONGEST_CELL] if isinstance(cell, str) else "" for cell in given]
        style = "name" if heading in names else "words" if heading in words else "figure"
        if any(cells):
            kept.append(Column(heading, [cell or (UNKNOWN if style == "figure" else "") for cell in cells], style))
    shares = None if bars is None else [min(max(bar, 0.0), 1.0) if math.isfinite(bar) else 0.0 for bar in bars]
    return Table(title, kept, note, shares) if kept else None


def worded(values: Iterable[Any], word: Callable[[float], str]) -> list[str | None]:
    return [word(value) if value is not None and math.isfinite(value) else None for value in values]


def milliseconds(values: Iterable[Any]) -> list[str | None]:
    return worded(values, lambda ms: wording.duration(ms / 1e3))
