"""System metrics over time, and what the training did between two of their samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import AlgorithmMetricsReader
from stepscope.compat.smdebug.profiler.analysis.notebook_utils import panels
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.selection import TOTAL, Selection, checked
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.showing import Chart, plotly_figure, show
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval
from stepscope.compat.smdebug.profiler.records import Ints
from stepscope.compat.smdebug.profiler.system_metrics import Metric
from stepscope.compat.smdebug.profiler.system_metrics_reader import SystemMetricsReader
from stepscope.compat.smdebug.profiler.utils import us_since_epoch_to_human_readable_time
from stepscope.views import wording
from stepscope.views.charts import machine, style
from stepscope.views.charts.style import Figure

_MOST_BARS = 2000
_MOST_LINES = 40
_MOST_NAMED = 6


class TimelineCharts(Chart):
    """A panel for each dimension, with the latest `x` samples in view. Hovering gives a sample's index."""

    def __init__(
        self,
        system_metrics_reader: SystemMetricsReader,
        framework_metrics_reader: AlgorithmMetricsReader | None = None,
        starttime: float = 0,
        endtime: float | None = None,
        select_dimensions: Iterable[str] = (".*",),
        select_events: Iterable[str] = (".*",),
        x: int = 1000,
        show_workers: bool = True,
    ) -> None:
        self.system_metrics_reader = checked(system_metrics_reader, SystemMetricsReader)
        self.framework_metrics_reader = framework_metrics_reader
        self.width = max(x, 2)
        self.detail_figure: Any = None
        self._start, self._selection = starttime, Selection(select_dimensions, select_events, show_workers)
        self._show(self._chart(endtime))

    def update_data(self, current_timestamp: float | None = None) -> None:
        self.system_metrics_reader.refresh_event_file_list()
        self._show(self._chart(current_timestamp), in_place=True)

    @property
    def system_metrics(self) -> dict[str, dict[str, Any]]:
        """What is drawn, by dimension and event: a row of seconds since 1970 and value for each sample."""
        return {
            dimension: {name: np.column_stack([m.times / 1e6, m.values]) for name, m in events.items()}
            for dimension, events in self._chosen.items()
        }

    def _chart(self, end: float | None) -> Figure:
        reader = self.system_metrics_reader
        self.last_timestamp_system_metrics = reader.get_timestamp_of_latest_available_file() if end is None else end
        metrics = reader.metrics(*interval(self._start, self.last_timestamp_system_metrics))
        self._chosen = self._selection.of(metrics)
        times = (metric.times for events in self._chosen.values() for metric in events.values())
        self._times: Ints = max(times, key=len, default=np.empty(0, np.int64))  # An index is a place in these.
        if not self._chosen:
            return panels.empty(self._selection.absence(metrics))
        groups: dict[str, list[Metric]] = {}
        for dimension, events in self._chosen.items():
            for metric in events.values():
                title = dimension if metric.dimension else metric.type + dimension
                groups.setdefault(title, []).append(metric)
        return panels.grid(dict(itertools.starmap(self._panel, groups.items())), 1, 130, one_time=True)

    def _panel(self, title: str, metrics: list[Metric]) -> tuple[str, Figure]:
        launch = self.system_metrics_reader.records.launch
        scale, axis = style.time_unit((self._times[-1] - launch) / 1e6)
        unit, size = ("%", 1.0) if metrics[0].is_percent else ("MB/s", 1e6)
        many, drawn = len(metrics) > _MOST_NAMED, []
        for metric, colour in zip(metrics, itertools.cycle(style.SERIES)):
            minor = many and metric.name != TOTAL
            places = panels.drawn_places(metric.values, self.width, 100 if minor else 1000)
            times = metric.times[places]
            x = (times - launch) / 1e6 / scale
            line = style.line(metric.name, x, metric.values[places] / size, colour, points=len(x))
            line |= {"x": np.round(x, 6).tolist(), "customdata": np.searchsorted(self._times, times).tolist()}
            line |= {"hovertemplate": f"%{{y:.3~r}} {unit} at index %{{customdata}}"}
            drawn.append(line | {"line": {"color": style.GREY, "width": 0.6}} if minor else line)
        _, top = machine.limits(drawn, unit)
        chart = style.figure(drawn[::-1], axis, unit, range=[-top / 50, top])  # The first lies on top.
        chart["layout"] |= {"hovermode": "closest"}
        if len(self._times) > self.width:
            chart["layout"]["xaxis"]["range"] = ((self._times[[-self.width, -1]] - launch) / 1e6 / scale).tolist()
        named = [line for line in drawn if not many or line["name"] == TOTAL]
        chart["key"] = {line["name"]: line["line"]["color"] for line in named}
        chart["key"] |= {f"{len(drawn) - len(named)} devices": style.GREY} if many else {}
        return title, chart

    def find_time_annotations(self, indexes: Sequence[int]) -> None:
        """Print the time that events of each name took between the lowest and the highest of these samples."""
        rows, start, end = self._events(indexes)
        inside = rows["end"].clip(upper=end) - rows["start"].clip(lower=start)
        totals = inside.groupby([rows["track"], rows["name"]], observed=True).agg(["sum", "count"])
        for (track, name), spent, count in totals.nlargest(_MOST_LINES, "sum").itertuples(name=None):
            what = track if name == track else f"{track}: {wording.printable(name)}"
            print(f"{wording.duration(spent / 1e6):>10} in {what} ({wording.count(count, 'event')})")
        if len(totals) > _MOST_LINES:
            print(f"and less in {len(totals) - _MOST_LINES:,} more")

    def plot_detailed_profiler_data(self, indexes: Sequence[int]) -> None:
        """Draw those events as bars, and keep that as `detail_figure`."""
        rows, start, end = self._events(indexes)
        if len(rows) > _MOST_BARS:
            print(f"Of {len(rows):,} events, the longest {_MOST_BARS:,} are drawn.")
            rows = rows.loc[(rows["end"] - rows["start"]).nlargest(_MOST_BARS).index]
        self.detail_figure = plotly_figure(
            _bars(rows, start, end) if len(rows) else panels.empty("There are no events.")
        )
        show(self.detail_figure)

    def _events(self, indexes: Sequence[int]) -> tuple[pd.DataFrame, int, int]:
        if not len(indexes) or not 0 <= min(indexes) < len(self._times):
            raise SMDebugValueError(
                f"the indexes are {indexes!r}, but the chart has {len(self._times):,} samples. Hovering shows an index."
            )
        reader = self.framework_metrics_reader or AlgorithmMetricsReader(self.system_metrics_reader.trace_root_folder)
        reader.refresh_event_file_list()
        start, end = self._times[[min(indexes), min(max(indexes), len(self._times) - 1)]].tolist()
        rows = reader.between(start, end)
        first, last = map(us_since_epoch_to_human_readable_time, (start, end))
        print(f"{wording.count(len(rows), 'event')} from {first} to {last}")
        return rows, start, end


def _bars(rows: pd.DataFrame, start: int, end: int) -> Figure:
    several, lanes, drawn = rows["pid"].nunique() > 1, list[str](), []
    tracks = dict(zip(rows["track"].cat.categories, itertools.cycle(style.SERIES)))
    for (pid, track, worker), own in rows.groupby(["pid", "track", "worker_id"], observed=True):
        lanes.append(str(track) + (f" {worker}" if worker != -1 else "") + (f", pid {pid}" if several else ""))
        own = own.sort_values(["start", "end"], ascending=[True, False])  # So that a callee lies on its caller.
        drawn.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": lanes[-1],
                "y": [lanes[-1]] * len(own),
                "base": ((own["start"] - start) / 1e3).tolist(),
                "x": ((own["end"] - own["start"]) / 1e3).tolist(),
                "customdata": [
                    [style.text(n), s, d / 1e3] for n, s, d in zip(own["name"], own["step"], own["end"] - own["start"])
                ],
                "hovertemplate": "%{customdata[0]}, step %{customdata[1]}: %{customdata[2]:.3~r} ms<extra></extra>",
                "marker": {"color": tracks[track], "opacity": 0.7, "line": {"color": "white", "width": 0.3}},
            }
        )
    chart = style.figure(drawn, "ms since the first sample", height=90 + 26 * len(lanes), autorange="reversed")
    chart["layout"] |= {"barmode": "overlay", "showlegend": False, "hovermode": "closest"}
    chart["layout"]["xaxis"] |= {"exponentformat": "none", "range": [0, (end - start) / 1e3] if end > start else None}
    return chart
