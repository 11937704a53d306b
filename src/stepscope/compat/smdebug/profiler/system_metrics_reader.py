"""Reading a run's samples of the machine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from stepscope.compat.smdebug.profiler.metrics_reader_base import MetricsReaderBase, interval
from stepscope.compat.smdebug.profiler.records import Ints, micros
from stepscope.compat.smdebug.profiler.system_metrics import COLUMNS, Metric, metrics_of
from stepscope.compat.smdebug.profiler.utils import TimeUnits
from stepscope.views.clock import Floats
from stepscope.views.usage import Usage


@dataclass(slots=True)
class ProfilerSystemEvent:
    type: str
    name: str
    dimension: str
    value: float
    node_id: str
    timestamp: float  # In seconds.


class SystemMetricsReader(MetricsReaderBase):
    _columns: ClassVar[Mapping[str, Sequence[str]]] = {"system": COLUMNS}

    def _take_new_rows(self) -> None:
        if len(times := self.sample_times()):
            self._first, self._latest = min(int(times.min()), self.records.launch), int(times.max())

    def sample_times(self) -> Ints:
        return micros(self.records["system"]["time"].to_numpy())

    def metrics(self, start: int, end: int) -> list[Metric]:
        """The events as arrays, which is far cheaper."""
        times = self.sample_times()
        rows = self.records["system"].filter(pa.array((times >= start) & (times <= end)))
        machines = Usage.by_host(rows, self.records.clock) if len(rows) else []
        return [metric for usage in machines for metric in metrics_of(usage, self.records.node(usage.host))]

    def get_events(
        self,
        start_time: float,
        end_time: float,
        unit: TimeUnits = TimeUnits.MICROSECONDS,
        event_type: str | None = None,
        file_suffix_filter: Sequence[str] | None = None,
    ) -> list[ProfilerSystemEvent]:
        metrics = [m for m in self.metrics(*interval(start_time, end_time, unit)) if event_type in (None, m.type)]
        owners, times, values = in_order_of_time(metrics)
        return [
            ProfilerSystemEvent(m.type, m.name, m.dimension, value, m.node, time)
            for m, time, value in zip(
                map(metrics.__getitem__, owners.tolist()), (times / 1e6).tolist(), values.tolist()
            )
        ]


def in_order_of_time(metrics: Sequence[Metric]) -> tuple[Ints, Ints, Floats]:
    """For each value of these metrics: the place of its metric, its time, and itself."""
    times = np.concatenate([np.empty(0, np.int64), *(metric.times for metric in metrics)])
    values = np.concatenate([np.empty(0), *(metric.values for metric in metrics)])
    owners = np.repeat(np.arange(len(metrics)), [len(metric.times) for metric in metrics])
    order = np.argsort(times, kind="stable")
    return owners[order], times[order], values[order]


class LocalSystemMetricsReader(SystemMetricsReader):
    pass


class S3SystemMetricsReader(SystemMetricsReader):
    def __init__(self, s3_trial_path: str | os.PathLike[str], use_in_memory_cache: bool = False) -> None:
        super().__init__(s3_trial_path, use_in_memory_cache)
