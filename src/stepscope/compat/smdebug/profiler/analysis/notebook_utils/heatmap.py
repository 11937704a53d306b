"""System metrics as rows of colour over time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from stepscope.compat.smdebug.profiler.analysis.notebook_utils import panels
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.selection import Selection, checked
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.showing import Chart
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval
from stepscope.compat.smdebug.profiler.records import Ints
from stepscope.compat.smdebug.profiler.system_metrics import Metric
from stepscope.compat.smdebug.profiler.system_metrics_reader import SystemMetricsReader
from stepscope.views.charts import machine, style
from stepscope.views.charts.style import Figure
from stepscope.views.clock import Floats

_COLUMNS = 600
_ROW_PIXELS = 13


class Heatmap(Chart):
    """In smdebug's releases, the second argument is a framework reader or a list. Neither changes the chart."""

    def __init__(
        self,
        metrics_reader: SystemMetricsReader | None = None,
        select_metrics: object = (),
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Iterable[str] = (".*CPU", ".*GPU"),
        select_events: Iterable[str] = (".*",),
        plot_height: int = 350,
        show_workers: bool = True,
        *,
        system_metrics_reader: SystemMetricsReader | None = None,
        framework_metrics_reader: object = None,
    ) -> None:
        self.metrics_reader = checked(metrics_reader or system_metrics_reader, SystemMetricsReader)
        self.plot_height, self.show_workers = plot_height, show_workers
        self._start, self._selection = starttime, Selection(select_dimensions, select_events, show_workers)
        self._show(self._chart(endtime))

    def update_data(self, current_timestamp: float | None = None) -> None:
        self.metrics_reader.refresh_event_file_list()
        self._show(self._chart(current_timestamp), in_place=True)

    def _chart(self, end: float | None) -> Figure:
        self.last_timestamp = self.metrics_reader.get_timestamp_of_latest_available_file() if end is None else end
        metrics = self.metrics_reader.metrics(*interval(self._start, self.last_timestamp))
        chosen = [metric for events in self._selection.of(metrics).values() for metric in events.values()]
        if not chosen:
            return panels.empty(self._selection.absence(metrics))
        times = max((metric.times for metric in chosen), key=len)
        ends = times[:: -(len(times) // _COLUMNS + 1)][::-1]
        rows = {
            "_".join(filter(None, (m.dimension, m.name, m.node * self.show_workers))): _row(m, ends) for m in chosen
        }
        seconds = (ends - self.metrics_reader.records.launch) / 1e6
        scale, axis = style.time_unit(seconds[-1])
        chart = machine.heat_map(seconds / scale, rows, axis, "%{y}: %{z:.0f}%", zmax=100)
        chart["layout"]["height"] = max(self.plot_height, 90 + _ROW_PIXELS * len(rows))
        chart["layout"]["yaxis"] |= {"dtick": 1, "tickfont": {"size": 10}}
        return chart


def _row(metric: Metric, ends: Ints) -> Floats:
    """The mean of the samples up to each end. A rate is in percent of its peak."""
    values = metric.values if metric.is_percent else 100 * metric.values / (metric.values.max() or 1)
    places = np.minimum(np.searchsorted(ends, metric.times), len(ends) - 1)
    counts = np.bincount(places, minlength=len(ends))
    return np.bincount(places, values, len(ends)) / np.where(counts, counts, np.nan)
