"""How long the events of each track took."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import AlgorithmMetricsReader
from stepscope.compat.smdebug.profiler.analysis.notebook_utils import panels
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.selection import checked
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.showing import Chart
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval, listed, matching
from stepscope.compat.smdebug.profiler.tracks.events import BACKWARD, FORWARD, STEP
from stepscope.views.charts import pace, style
from stepscope.views.charts.style import Figure
from stepscope.views.clock import Floats

_DEFAULT = ("Step:ModeKeys", "Forward-node", r"Backward\(post-forward\)-node")
_COLOURS = {
    FORWARD: style.PHASE_COLOURS["forward"],
    BACKWARD: style.PHASE_COLOURS["backward"],
    f"{STEP}EVAL": style.EVALUATION,
}


class StepHistogram(Chart):
    def __init__(self, metrics_reader: AlgorithmMetricsReader, width: int = 500) -> None:
        self.metrics_reader, self.width = checked(metrics_reader, AlgorithmMetricsReader), width
        self.last_timestamp: float = metrics_reader.get_timestamp_of_latest_available_file()
        self.select_metrics, self.show_workers = list(_DEFAULT), True
        self.step_metrics: dict[str, Floats] = {}  # In seconds.
        self._start: float = 0

    def plot(
        self,
        starttime: float = 0,
        endtime: float | None = None,
        select_metrics: Iterable[str] = _DEFAULT,
        show_workers: bool = True,
    ) -> None:
        self._start, self.select_metrics, self.show_workers = starttime, listed(select_metrics), show_workers
        self._show(self._chart(endtime))

    def update_data(self, current_timestamp: float | None = None) -> None:
        self.metrics_reader.refresh_event_file_list()
        self._show(self._chart(current_timestamp), in_place=True)

    def _chart(self, end: float | None) -> Figure:
        self.last_timestamp = self.metrics_reader.get_timestamp_of_latest_available_file() if end is None else end
        rows = self.metrics_reader.between(*interval(self._start, self.last_timestamp))
        several = (rows.groupby("node", observed=True)["pid"].nunique() > 1).any()
        found: dict[tuple[str, str], list[Floats]] = {}
        durations = (rows["end"] - rows["start"]) / 1e6
        for (track, node, pid), seconds in durations.groupby([rows["track"], rows["node"], rows["pid"]], observed=True):
            track = str(track)
            key = f"{track}-nodeid:{pid}-{node}" if several else f"{track}-nodeid:{node}"
            if matching(self.select_metrics, [key, track]):
                found.setdefault((track, key if self.show_workers else track), []).append(seconds.to_numpy())
        self.step_metrics = {key: np.concatenate(parts) for (_, key), parts in found.items()}
        charts = {
            key: _histogram(key, self.step_metrics[key] * 1e3, _COLOURS.get(track, style.SLATE)) for track, key in found
        }
        if charts:
            return panels.grid(charts, 2 if len(charts) == 4 else 3, 170)
        tracks = ", ".join(rows["track"].unique())
        return panels.empty(
            f"Nothing matches. The tracks are: {tracks}." if tracks else "There are no events in this stretch of time."
        )


def _histogram(name: str, milliseconds: Floats, colour: str) -> Figure:
    chart = pace.histogram(milliseconds, "times", colour)
    if chart is None:  # There is only one value.
        bar = {
            "type": "bar",
            "x": style.numbers(milliseconds[:1]),
            "y": [len(milliseconds)],
            "marker": {"color": colour},
        }
        chart = style.figure([bar], "ms", "times", dtick=1)
    bars, *longer = chart["data"]
    bars["name"] = name
    for bar in longer:  # Panels have no legend, so the axis says what that bar is.
        chart["layout"]["xaxis"]["title"]["text"] = f"ms; in red, {bar['name']}"
    return chart
