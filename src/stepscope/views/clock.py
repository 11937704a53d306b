"""The one axis of time that all of a run's processes share."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepscope.format.processes import ProcessRecord

Floats = NDArray[np.float64]


class Clock:
    """Seconds since the launch. A resume follows at once, however long the job lay idle."""

    def __init__(self, created: float, processes: Sequence[ProcessRecord]) -> None:
        launchers = [record for record in processes if record.role == "launcher"]
        starts = [record.started for record in launchers] or [created]
        ends = []
        for number, (start, following) in enumerate(zip(starts, [*starts[1:], math.inf], strict=True)):
            own = [record for record in processes if start <= record.started < following]
            signs = [time.time() if record.is_alive() else record.ended or record.heartbeat for record in own]
            ends.append((launchers[number].ended if launchers else None) or max(signs, default=start))
        self.started, self.ended = starts[0], ends[-1]
        self._starts = np.array(starts)
        # Where each launch begins on the axis, and where the last one ends.
        self.bounds: Floats = np.concatenate([[0.0], np.cumsum(np.maximum(np.array(ends) - self._starts, 0))])

    @property
    def length(self) -> float:
        return float(self.bounds[-1])

    def seconds(self, times: ArrayLike) -> Floats:
        times = np.asarray(times, np.float64)
        launch = np.searchsorted(self._starts[1:], times, "right") if len(self._starts) > 1 else 0
        seconds: Floats = times - (self._starts - self.bounds[:-1])[launch]
        return seconds
