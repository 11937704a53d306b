"""One tensor's rows, kept as columns. An object for each row would set off the garbage collector, which is slow."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepscope.compat.smdebug.trials.sources import Kept, Source, dtype_of

Parts = dict[str, Kept]  # "" is the value, and the others are "shape" and the reductions.

_COLUMNS = ("worker", "part", "dtype", "value", "file", "key")


class History:
    def __init__(self, source: Source) -> None:
        self.chunks = 0  # How many of the index's it has taken.
        self.latest: dict[int, int] = {}  # Each global step's last row.
        self._source = source
        self._earlier: list[int] = []  # For each row, the one before it at the same step, or -1.
        self._columns: dict[str, list[Any]] = {name: [] for name in _COLUMNS}
        self._sizes: list[int] = []  # All shapes, end to end.
        self._bounds = [0]
        self._checked: dict[int, Kept] = {}

    def extend(self, rows: pa.Table) -> None:
        first, shapes = len(self._earlier), rows["shape"].combine_chunks()
        for name, column in self._columns.items():
            column += listed(rows[name])
        self._bounds += (len(self._sizes) + np.cumsum(shapes.value_lengths().to_numpy())).tolist()
        self._sizes += shapes.flatten().to_numpy().tolist()
        latest, earlier, check = self.latest, self._earlier, self._source.check
        for row, step in enumerate(listed(rows["step"]), first):
            earlier.append(latest.get(step, -1))
            if check is not None:
                if (kept := check(self._kept(row))) is None:
                    continue
                self._checked[row] = kept
            latest[step] = row

    def at(self, step: int) -> dict[str, Parts] | None:
        """By worker. Where a name was saved twice, the later counts."""
        found: dict[str, Parts] = {}
        rows, row = [], self.latest.get(step, -1)
        while row >= 0:
            rows.append(row)
            row = self._earlier[row]
        for row in reversed(rows):
            found.setdefault(self._columns["worker"][row], {})[self._columns["part"][row]] = self._kept(row)
        return found or None

    def numbers(self, steps: list[int], worker: str | None) -> list[NDArray[Any]] | None:
        """The values at these steps at once, if all rows are single numbers of one type and worker, like a loss."""
        columns, count = self._columns, len(self._earlier)
        alike = all(len(set(columns[name])) == 1 for name in ("worker", "part", "dtype"))
        if not alike or columns["part"][0] or any(columns["file"]) or worker not in (None, columns["worker"][0]):
            return None
        if len(set(np.diff(self._bounds).tolist())) > 1:
            return None
        block = np.array(columns["value"]).astype(dtype_of(columns["dtype"][0])).reshape(count, *self._kept(0).shape)
        return [block[self.latest[step], ...] for step in steps]

    def _kept(self, row: int) -> Kept:
        columns, shape = self._columns, self._sizes[self._bounds[row] : self._bounds[row + 1]]
        stored = Kept(columns["dtype"][row], shape, columns["value"][row], columns["file"][row], columns["key"][row])
        return self._checked.get(row, stored)


def listed(column: pa.ChunkedArray) -> list[Any]:
    """By way of NumPy where that gives the same, because it is many times faster."""
    if column.null_count == len(column):
        return [None] * len(column)
    plain: list[Any] = column.to_pylist() if column.null_count else column.to_numpy().tolist()
    return plain
