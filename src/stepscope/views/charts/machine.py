"""Charts of the system metrics. A figure that is unknown is left out, never drawn as zero."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd

from stepscope.views.charts import style
from stepscope.views.charts.style import Figure
from stepscope.views.curves import Curves

_POINTS = 600


def system(curves: Curves) -> dict[str, Figure]:
    rows = curves.system
    panels: dict[str, tuple[str, dict[str, Any]]] = {
        "CPU": ("%", {
            "machine": rows["cpu_percent"],
            "this job, of its cores": 100 * rows["job_cpu_cores"] / rows["cpu_limit"],
            "I/O wait": rows["io_wait_percent"],
        }),
        "Memory": ("GB", {"machine": rows["memory_used_bytes"] / 1e9, "this job": rows["job_memory_bytes"] / 1e9}),
        "GPU use": ("%", _per_gpu(rows, "gpu_percent", 1)),
        "GPU memory": ("GB", _per_gpu(rows, "gpu_memory_used_bytes", 1e9)),
        "Disk": ("MB/s", {
            "read": rows["disk_read_bytes_per_s"] / 1e6,
            "written": rows["disk_write_bytes_per_s"] / 1e6,
        }),
        "Network": ("MB/s", {
            "received": rows["network_received_bytes_per_s"] / 1e6,
            "sent": rows["network_sent_bytes_per_s"] / 1e6,
        }),
    }  # fmt: skip
    scale, axis = (60, "minutes") if len(rows) and rows["x"].max() > 600 else (1, "seconds")
    charts = {}
    for title, (unit, series) in panels.items():
        traces = [
            style.line(name, rows["x"] / scale, values, colour, points=_POINTS)
            for (name, values), colour in zip(series.items(), itertools.cycle(style.SERIES))
            if np.isfinite(values).any()
        ]
        if traces:
            peak = max(value for trace in traces for value in trace["y"])
            limits = [0, 1.05 * max(peak, 100 if unit == "%" else 1)]
            charts[title] = style.figure(traces, axis, unit, height=210, range=limits)
            charts[title]["layout"]["showlegend"] = True
    return charts


def _per_gpu(rows: pd.DataFrame, column: str, unit: float) -> dict[str, Any]:
    series: dict[str, Any] = {}
    for place, (indexes, values) in enumerate(zip(rows["gpu_index"], rows[column], strict=True)):
        if isinstance(indexes, np.ndarray):
            for index, value in zip(indexes.tolist(), values.tolist(), strict=True):
                if f"GPU {index}" not in series:
                    series[f"GPU {index}"] = np.full(len(rows), np.nan)
                series[f"GPU {index}"][place] = value / unit
    return series
