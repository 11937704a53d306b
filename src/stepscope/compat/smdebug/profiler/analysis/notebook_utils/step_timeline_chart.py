"""How long each step took, over time."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import AlgorithmMetricsReader
from stepscope.compat.smdebug.profiler.analysis.notebook_utils import panels
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.selection import checked
from stepscope.compat.smdebug.profiler.analysis.notebook_utils.showing import Chart
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval
from stepscope.compat.smdebug.profiler.tracks.events import STEP
from stepscope.views.charts import style
from stepscope.views.charts.style import Figure


class StepTimelineChart(Chart):
    """The latest `width` steps are in view. A worker's first is left out, since it would flatten the rest."""

    def __init__(self, metrics_reader: AlgorithmMetricsReader | None = None, width: int = 1000) -> None:
        self.metrics_reader, self.width = checked(metrics_reader, AlgorithmMetricsReader), max(width, 2)
        self._show(self._chart(None))

    def update_data(self, current_timestamp: float | None = None) -> None:
        self.metrics_reader.refresh_event_file_list()
        self._show(self._chart(current_timestamp), in_place=True)

    def _chart(self, end: float | None) -> Figure:
        self.last_timestamp = self.metrics_reader.get_timestamp_of_latest_available_file() if end is None else end
        rows = self.metrics_reader.between(*interval(0, self.last_timestamp))
        tracks = [track for track in rows["track"].cat.categories if track.startswith(STEP)]
        rows = rows.loc[rows["track"].isin(tracks), ["track", "pid", "step", "start", "end"]]
        rows = rows[rows["pid"].duplicated()]
        if rows.empty:
            return panels.empty("There is no step after the first one yet.")
        launch, workers = self.metrics_reader.records.launch, rows["pid"].nunique()
        scale, axis = style.time_unit((rows["start"].iloc[-1] - launch) / 1e6)
        rows = rows.assign(x=(rows["start"] - launch) / 1e6 / scale, ms=(rows["end"] - rows["start"]) / 1e3)
        drawn: list[dict[str, Any]] = []
        for ((track, pid), own), colour in zip(
            rows.groupby(["track", "pid"], observed=True), itertools.cycle(style.SERIES)
        ):
            own = own.iloc[panels.drawn_places(own["ms"].to_numpy(), self.width)]
            exact = {"x": np.round(own["x"], 7).tolist(), "customdata": own["step"].tolist()}
            name = f"{track}, pid {pid}" if workers > 1 else str(track)
            line = style.line(name, own["x"], own["ms"], colour, points=len(own))
            # Evaluation comes in bursts, which a line would join.
            look = {} if track == f"{STEP}TRAIN" else {"mode": "markers", "marker": {"color": colour, "size": 4}}
            drawn.append(line | exact | look | {"hovertemplate": "step %{customdata}: %{y:.3~r} ms"})
        chart = style.figure(drawn, axis, "ms a step", type=style.scale_for(rows["ms"]), rangemode="tozero")
        chart["layout"] |= {"showlegend": True, "hovermode": "closest"}
        if len(rows) > self.width * workers:
            chart["layout"]["xaxis"]["range"] = rows["x"].iloc[[-self.width * workers, -1]].tolist()
        return chart
