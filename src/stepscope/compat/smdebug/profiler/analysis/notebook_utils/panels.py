"""Several charts as one figure."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepscope.views.charts import style
from stepscope.views.charts.style import Figure
from stepscope.views.clock import Floats
from stepscope.views.curves import thin

_TITLE_PIXELS, _AXIS_PIXELS, _TICK_PIXELS = 26, 48, 24


def empty(why: str) -> Figure:
    chart = style.figure([], "", height=100, visible=False)
    chart["layout"]["xaxis"]["visible"] = False
    note = {"text": html.escape(why, quote=False), "showarrow": False, "font": {"color": style.SLATE}}
    chart["layout"]["annotations"] = [{**note, "xref": "paper", "yref": "paper", "x": 0, "y": 0.5, "xanchor": "left"}]
    return chart


def grid(charts: Mapping[str, Figure], columns: int, height: int, *, one_time: bool = False) -> Figure:
    """Each under its title, `height` pixels high. With `one_time` they share the axis of the last.

    A chart's `key`, of names and their colours, stands beside its title in place of a legend.
    """
    columns = min(columns, len(charts))
    pitch = _TITLE_PIXELS + height + (_TICK_PIXELS if one_time else _AXIS_PIXELS)
    whole = -(-len(charts) // columns) * pitch
    margin = {"l": 64, "r": 12, "t": 8, "b": 28 if one_time else 4}
    first = next(iter(charts.values()))["layout"]
    layout: dict[str, Any] = {"height": whole + margin["t"] + margin["b"], "margin": margin, "annotations": []}
    layout |= {"hovermode": first["hovermode"], "showlegend": False, "barmode": "overlay"}
    traces = []
    for place, (title, chart) in enumerate(charts.items()):
        (row, column), number = divmod(place, columns), str(place + 1) if place else ""
        top, left = 1 - (row * pitch + _TITLE_PIXELS) / whole, column / columns
        across: dict[str, Any] = {
            "domain": [left, 1 if columns == 1 else left + 1 / columns - 0.08],
            "anchor": f"y{number}",
        }
        if one_time:
            across |= {"matches": "x"} if place else {}
            across |= {"title": None} if place < len(charts) - 1 else {}
        up = {"domain": [top - height / whole, top], "anchor": f"x{number}"}
        layout[f"xaxis{number}"] = {**chart["layout"]["xaxis"], **across, "automargin": False}
        layout[f"yaxis{number}"] = {**chart["layout"]["yaxis"], **up, "automargin": False}
        key = "".join(
            f'   <span style="color:{colour}">━ {name}</span>' for name, colour in chart.get("key", {}).items()
        )
        heading = {"text": style.text(title, 64) + key, "showarrow": False, "font": {"size": 11 if columns > 1 else 12}}
        at = {"xref": "paper", "yref": "paper", "x": left, "y": top, "xanchor": "left", "yanchor": "bottom"}
        layout["annotations"].append(heading | at)
        traces += [{**trace, "xaxis": f"x{number}", "yaxis": f"y{number}"} for trace in chart["data"]]
    return {"data": traces, "layout": layout}


def drawn_places(values: Floats, latest: int, earlier: int = 1000) -> Any:
    """The `latest` points in full, and those before them thinned to about `earlier`, with their peaks."""
    split = max(len(values) - min(latest, 10_000), 0)
    kept, _ = thin(np.arange(split, dtype=np.float64), values[:split], earlier)
    return np.concatenate([kept.astype(np.int64), np.arange(split, len(values))])
