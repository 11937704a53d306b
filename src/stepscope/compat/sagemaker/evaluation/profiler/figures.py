"""Percentiles of a series of any length, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_KEPT = 4096


class Distribution:
    """Extremes and moments are exact. The rest is of evenly spaced values."""

    def __init__(self) -> None:
        self.count = 0
        self._kept: list[float] = []
        self._stride = 1
        self._min, self._max, self._sum, self._squares = math.inf, -math.inf, 0.0, 0.0

    def extend(self, values: Sequence[float]) -> None:
        if not values:
            return
        self._kept += values[-self.count % self._stride :: self._stride]
        self.count += len(values)
        self._min, self._max = min(self._min, *values), max(self._max, *values)
        self._sum, self._squares = self._sum + sum(values), self._squares + sum(value * value for value in values)
        while len(self._kept) > _KEPT:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def std(self) -> float:
        return math.sqrt(max(self._squares / self.count - self.mean**2, 0.0))

    def percentiles(self, *percents: int) -> dict[str, float]:
        return {f"p{percent}": value for percent, value in zip(percents, np.percentile(self._kept, percents).tolist())}

    def summary(self) -> dict[str, float]:
        return {"max": self._max, **self.percentiles(99, 95, 50), "min": self._min}

    def histogram(self) -> dict[str, Any]:
        counts, edges = np.histogram(self._kept, 100, (self._min, max(self._max, self._min + 1e-6)))
        return {"probs": (counts / counts.sum()).tolist(), "binedges": edges.tolist()}


def box(values: ArrayLike) -> dict[str, float]:
    """The figures of a box plot."""
    least, p05, p25, p50, p75, p95, most = np.percentile(np.asarray(values), [0, 5, 25, 50, 75, 95, 100]).tolist()
    whiskers = {"upper": min(p75 + 1.5 * (p75 - p25), most), "lower": max(p25 - 1.5 * (p75 - p25), least)}
    return {"max": most, "p05": p05, "p25": p25, "p50": p50, "p75": p75, "p95": p95, **whiskers}
