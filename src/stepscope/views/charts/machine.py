"""Charts of the system metrics. A figure that is unknown is left out, never drawn as zero."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.views.charts import style
from stepscope.views.charts.style import Figure
from stepscope.views.clock import Floats
from stepscope.views.usage import Usage, across, known, percent_of

Series = Mapping[str, Floats]

_POINTS = 400
_GPUS_APART = 4
_MAP_COLUMNS, _MAP_ROWS = 160, 64
_SHADES = [[0, "rgba(59,130,246,0.06)"], [1, style.BLUE]]


def cpu(usage: Usage) -> Series:
    throttled = usage["cpu_throttled_percent"]
    return {
        "this job": usage.job_cpu_percent,
        "machine": usage["cpu_percent"],
        "I/O wait": usage["io_wait_percent"],
        **({"throttled": throttled} if known(throttled).any() else {}),
    }


def memory(usage: Usage) -> Series:
    return {"this job": usage["job_memory_bytes"] / 1e9, "machine": usage["memory_used_bytes"] / 1e9}


def disk(usage: Usage) -> Series:
    return {"read": usage["disk_read_bytes_per_s"] / 1e6, "written": usage["disk_write_bytes_per_s"] / 1e6}


def network(usage: Usage) -> Series:
    return {"received": usage["network_received_bytes_per_s"] / 1e6, "sent": usage["network_sent_bytes_per_s"] / 1e6}


def gpus(usage: Usage, column: str, unit: float = 1.0) -> Series:
    """Each GPU that is in use. Many would be a tangle, so they are told by their mean and their extremes."""
    grid = usage.by_gpu(column)[:, usage.gpus_in_use] / unit
    if grid.shape[1] <= _GPUS_APART:
        return dict(zip(itertools.compress(usage.gpus, usage.gpus_in_use), grid.T, strict=True))
    ways: dict[str, Any] = {f"mean of {grid.shape[1]}": np.nanmean, "highest": np.nanmax, "lowest": np.nanmin}
    return {name: across(reduce, grid) for name, reduce in ways.items()}


def headroom(usage: Usage, rows: NDArray[np.bool_]) -> Series:
    """These samples, in percent of what the job may use."""
    series = {
        "CPU": usage.job_cpu_percent,
        "memory": percent_of(usage["memory_used_bytes"], usage["memory_limit_bytes"]),
        "GPU": usage.gpu_busy,
        "GPU memory": across(np.nanmax, usage.gpu_memory_percent[:, usage.gpus_in_use]),
    }
    return {name: kept for name, values in series.items() if len(kept := known(values[rows]))}


def traces(x: Floats, series: Series, unit: str) -> list[dict[str, Any]]:
    """A long run is drawn by the mean of each stretch, but memory by its peak, since that is what ends a job."""
    width, drawn = -(-len(x) // _POINTS), []
    for (name, values), colour in zip(series.items(), itertools.cycle(style.SERIES)):
        if len(known(values)):
            shown = _stretches(values, width, np.nanmax if unit == "GB" else np.nanmean)
            hover = f"%{{y:.3~r}} {unit}"
            drawn.append(style.line(name, _stretches(x, width, np.nanmean), shown, colour, hovertemplate=hover))
    return [{**trace, "legendrank": rank} for rank, trace in enumerate(drawn)][::-1]  # The first lies on top.


def _stretches(values: Floats, width: int, reduce: Any) -> Floats:
    if width < 2:
        return values
    return across(reduce, np.pad(values, (0, -len(values) % width), constant_values=np.nan).reshape(-1, width))


def limits(drawn: list[dict[str, Any]], unit: str) -> list[float]:
    """From zero, and never so narrow that an idle machine looks busy."""
    peak = max(value for trace in drawn for value in trace["y"])
    return [0, 1.06 * max(peak, {"%": 100, "MB/s": 1}.get(unit, 1e-3))]


def over_time(usage: Usage, series: Series, unit: str, level: tuple[str, Floats] | None = None) -> Figure | None:
    """`level` names a limit, which is drawn if the curves come near enough to keep their shape beside it."""
    scale, axis = style.time_unit(usage.x.max(initial=0))
    drawn = traces(usage.x / scale, series, unit)
    if not drawn:
        return None
    if level is not None and len(values := known(level[1])) and values.max() < 4 * limits(drawn, unit)[1]:
        drawn.append(style.level(level[0], usage.x / scale, values.max(), style.RED))
    chart = style.figure(drawn, axis, unit, height=230, range=limits(drawn, unit))
    chart["layout"]["showlegend"] = True
    return chart


def boxes(series: Series) -> Figure | None:
    """Percentages, each by its quartiles, with whiskers at the 5th and 95th percentile."""
    figures = {name: np.percentile(v, [5, 25, 50, 75, 95]) for name in series if len(v := known(series[name]))}
    if not figures:
        return None
    columns = map(style.numbers, np.array(list(figures.values())).T)
    trace = {
        "type": "box",
        "name": "in use",
        "x": list(map(style.text, figures)),
        **dict(zip(("lowerfence", "q1", "median", "q3", "upperfence"), columns, strict=True)),
        "line": {"color": style.BLUE, "width": 1.6},
        "hoverinfo": "y",
        "width": 0.5,
    }
    chart = style.figure([trace], "", "% in use", height=230, range=[-3, 105])
    chart["layout"]["xaxis"]["type"] = "category"
    chart["layout"]["hovermode"] = "closest"
    return chart


def workloads(names: list[str], percent: Floats) -> Figure | None:
    """Each GPU's histogram of its use, as one row of a heat map."""
    counts = {name: np.histogram(known(v), 20, (0, 100))[0] for name, v in zip(names, percent.T, strict=True)}
    shares = {name: 100 * row / row.sum() for name, row in counts.items() if row.any()}
    if len(shares) < 2:
        return None
    hover = "%{y}: about %{x}% busy in %{z:.0f}% of the samples"
    return heat_map(np.arange(2.5, 100, 5), shares, "% busy", hover)


def cores(usage: Usage) -> Figure | None:
    grid = usage.by_core("core_percent")
    if not len(known(grid)):
        return None
    scale, axis = style.time_unit(usage.x.max())
    width, together = -(-len(grid) // _MAP_COLUMNS), -(-grid.shape[1] // _MAP_ROWS)
    rows = {}
    for first in range(0, grid.shape[1], together):
        own = grid[:, first : first + together]
        name = f"core {first}" if own.shape[1] == 1 else f"cores {first} to {first + own.shape[1] - 1}"
        rows[name] = _stretches(across(np.nanmean, own), width, np.nanmean)
    return heat_map(_stretches(usage.x / scale, width, np.nanmean), rows, axis, "%{y}: %{z:.0f}% busy", zmax=100)


def heat_map(x: Floats, rows: Series, x_title: str, hover: str, **more: Any) -> Figure:
    trace = {
        "type": "heatmap",
        "x": np.round(x, 3).tolist(),
        "y": list(rows),
        "z": [style.numbers(np.round(row)) for row in rows.values()],
        "zmin": 0,
        "ygap": 1,
        "colorscale": _SHADES,
        "colorbar": {"thickness": 8, "ticksuffix": "%", "outlinewidth": 0, "ypad": 0},
        "hoverongaps": False,
        "hovertemplate": f"{hover}<extra></extra>",
        **more,
    }
    height = min(max(80 + 16 * len(rows), 160), 420)
    chart = style.figure([trace], x_title, height=height, autorange="reversed", showgrid=False)
    chart["layout"]["hovermode"] = "closest"
    return chart
