"""The system metrics that a chart's regexes choose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

from stepscope.compat.smdebug.exceptions import SMDebugTypeError
from stepscope.compat.smdebug.profiler.metrics_reader_base import MetricsReaderBase, listed, matching
from stepscope.compat.smdebug.profiler.system_metrics import Metric
from stepscope.compat.smdebug.profiler.system_metrics_reader import SystemMetricsReader, in_order_of_time

TOTAL = "total"

_Reader = TypeVar("_Reader", bound=MetricsReaderBase)


def checked(reader: object, kind: type[_Reader]) -> _Reader:
    if isinstance(reader, kind):
        return reader
    wait, get = ("sys", "systems") if kind is SystemMetricsReader else ("framework", "framework")
    raise SMDebugTypeError(
        f"this needs a job's get_{get}_metrics_reader(), but got {reader!r}. That gives a reader after "
        f"wait_for_{wait}_profiling_data_to_be_available()."
    )


class Selection:
    def __init__(self, dimensions: Iterable[str], events: Iterable[str], show_workers: bool) -> None:
        self._dimensions, self._events, self._apart = listed(dimensions), listed(events), show_workers
        matching([*self._dimensions, *self._events], [])  # A bad regex is refused even while there is no data.

    def of(self, metrics: Sequence[Metric]) -> dict[str, dict[str, Metric]]:
        """By dimension and event. Memory and disks share a dimension with no name and no unit, so it has no total."""
        grouped: dict[str, dict[str, list[Metric]]] = {}
        for metric in metrics:
            dimension = f"{metric.dimension}-nodeid:{metric.node}" if self._apart else metric.dimension
            events = grouped.setdefault(dimension, {})
            for name in (TOTAL, metric.name) if metric.dimension else (metric.name,):
                events.setdefault(name, []).append(metric)
        chosen = {
            dimension: {
                name: _mean(name, grouped[dimension][name]) for name in matching(self._events, grouped[dimension])
            }
            for dimension in matching(self._dimensions, grouped)
        }
        return {dimension: events for dimension, events in chosen.items() if events}

    def absence(self, metrics: Sequence[Metric]) -> str:
        dimensions = ", ".join(dict.fromkeys(metric.dimension or '""' for metric in metrics))
        if not dimensions:
            return "There are no system samples in this stretch of time."
        return f"Nothing matches {self._dimensions} and {self._events}. The dimensions are: {dimensions}."


def _mean(name: str, metrics: list[Metric]) -> Metric:
    first = metrics[0]
    if all(metric.times is first.times or np.array_equal(metric.times, first.times) for metric in metrics):
        return first._replace(name=name, values=np.array([metric.values for metric in metrics]).mean(axis=0))
    _, times, values = in_order_of_time(metrics)
    means = pd.Series(values).groupby(times).mean()
    return first._replace(name=name, times=means.index.to_numpy(), values=np.asarray(means, np.float64))
