"""A long series in bounded memory, for judging a trend against its noise."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCKS = 512


class Level(NamedTuple):
    mean: float
    error: float  # The standard error of the mean.

    def is_above(self, other: Level, errors: float) -> bool:
        return self.mean - other.mean > errors * math.hypot(self.error, other.error)


def level(count: float, total: float, squares: float) -> Level:
    mean = total / count
    return Level(mean, math.sqrt(max(squares / count - mean * mean, 0.0) / max(count - 1, 1)))


class Trend:
    """Sums over blocks of equal length. When there are too many, neighbours merge."""

    def __init__(self) -> None:
        self.count = 0
        self._length = 1
        self._sums = np.zeros((3, _BLOCKS))

    def extend(self, values: NDArray[np.float64]) -> None:
        while self.count + len(values) > _BLOCKS * self._length:
            merged = self._sums.reshape(3, -1, 2).sum(axis=2)
            self._sums = np.concatenate([merged, np.zeros_like(merged)], axis=1)
            self._length *= 2
        blocks = np.arange(self.count, self.count + len(values)) // self._length
        values = np.clip(values, -1e100, 1e100)  # So that a diverging loss can still be squared.
        for row, weights in enumerate((None, values, values * values)):
            self._sums[row] += np.bincount(blocks, weights, _BLOCKS)
        self.count += len(values)

    def between(self, start: float, stop: float) -> Level:
        """The level from position `start` up to `stop`, widened to whole blocks."""
        first = min(int(start), self.count - 1) // self._length
        last = max(math.ceil(stop / self._length), first + 1)
        return level(*self._sums[:, first:last].sum(axis=1).tolist())

    def over(self, start: float, stop: float) -> Level:
        """The level over a part of the series, given as shares from 0 to 1."""
        return self.between(start * self.count, stop * self.count)
