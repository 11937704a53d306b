"""How often each system metric had each value."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from stepscope.compat.smdebug.profiler.analysis.notebook_utils import panels
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.selection import Selection, checked
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.showing import Chart
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval
from stepscope.compat.smdebug.profiler.system_metrics import Metric
from stepscope.compat.smdebug.profiler.system_metrics_reader import SystemMetricsReader
from stepscope.views.charts import style
from stepscope.views.charts.style import Figure

_BINS = 50


class MetricsHistogram(Chart):
    def __init__(self, metrics_reader: SystemMetricsReader) -> None:
        self.metrics_reader = checked(metrics_reader, SystemMetricsReader)
        self.last_timestamp: float = 0
        self._start: float = 0
        self._selection = Selection([".*"], [".*"], show_workers=True)

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Iterable[str] = (".*",),
        select_events: Iterable[str] = (".*",),
        show_workers: bool = True,
    ) -> None:
        self._start, self._selection = starttime, Selection(select_dimensions, select_events, show_workers)
        self._show(self._chart(endtime))

    def update_data(self, current_timestamp: float | None = None) -> None:
        self.metrics_reader.refresh_event_file_list()
        self._show(self._chart(current_timestamp), in_place=True)

    def _chart(self, end: float | None) -> Figure:
        self.last_timestamp = self.metrics_reader.get_timestamp_of_latest_available_file() if end is None else end
        metrics = self.metrics_reader.metrics(*interval(self._start, self.last_timestamp))
        chosen = self._selection.of(metrics)
        self.system_metrics = {key: {name: m.values for name, m in events.items()} for key, events in chosen.items()}
        titled = {f"{key}_{name}".lstrip("-"): m for key, events in chosen.items() for name, m in events.items()}
        charts = {title: _histogram(title, metric) for title, metric in titled.items()}
        return panels.grid(charts, 3, 140) if charts else panels.empty(self._selection.absence(metrics))


def _histogram(title: str, metric: Metric) -> Figure:
    values, unit = (metric.values, "%") if metric.is_percent else (metric.values / 1e6, "MB/s")
    most = 100.0 if metric.is_percent else max(float(values.max()), 1.0)
    counts, edges = np.histogram(values.clip(0, most), _BINS, (0, most))
    bars = {
        "type": "bar",
        "name": title,
        "x": style.numbers((edges[:-1] + edges[1:]) / 2),
        "y": counts.tolist(),
        "width": 0.9 * most / _BINS,
        "marker": {"color": style.BLUE, "line": {"width": 0}},
        "hovertemplate": "%{y:,} samples<extra></extra>",
    }
    chart = style.figure([bars], unit, "samples", **({"dtick": 1} if counts.max() < 6 else {}))
    chart["layout"]["xaxis"]["range"] = [0, most]
    return chart
