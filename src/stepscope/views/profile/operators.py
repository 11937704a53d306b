"""Operators by name, by module and by shapes, and the kernels that they launched."""

from __future__ import annotations

import json
from typing import Any

import pandas as pd

from stepscope.views import wording
from stepscope.views.profile.recording import Recording
from stepscope.views.table import Table, milliseconds, table, worded

_ROWS = 20
_FIGURES = ["self_ms", "device_ms", "duration_ms", "bytes", "calls"]


def summary(recording: Recording) -> str | None:
    rows = recording.sums("operator")
    if not len(rows):
        return None
    text = f"In a step, operators take {wording.duration(rows['self_ms'].sum() / 1e3)} on the host"
    if rows["device_ms"].any():
        text += f" and {wording.duration(rows['device_ms'].sum() / 1e3)} on the device"
    return f"{text}. Figures are means of {wording.count(recording.operator_steps, 'profiled step')}."


def dearest(recording: Recording) -> str | None:
    if not recording.windows or not len(rows := recording.sums("operator")):
        return None
    top = _top(rows, ["name"]).head(1)
    (module,) = _dearest(rows, "name", "module", top)
    text = (
        f"The dearest operator is {top.index[0]}, with {wording.percent(top['share'].iloc[0])} of the operators' time"
    )
    return f"{text}, mostly in {module}." if module else f"{text}."


def by_name(recording: Recording) -> Table | None:
    rows = recording.sums("operator")
    top = _top(rows, ["name"])
    return table(
        "By operator",
        {"Operator": top.index, **_figures(top), "Mostly in": _dearest(rows, "name", "module", top)},
        names=["Operator", "Mostly in"],
        bars=top["share"],
        note="An operator's time and memory are its own, without the operators that it called.",
    )


def by_module(recording: Recording) -> Table | None:
    rows = recording.sums("operator")
    if not any(rows["module"]):
        return None
    rows = rows.assign(module=rows["module"].mask(rows["module"] == "", "(no layer: " + rows["phase"] + ")"))
    rows = rows.replace({"module": {"(no layer: )": "(no layer)"}})
    top, cost = _top(rows, ["module"]), _cost(rows)
    figures = _figures(top.assign(calls=None))
    passes = {
        phase.title(): milliseconds(rows[rows["phase"] == phase].groupby("module")[cost].sum().reindex(top.index))
        for phase in ("forward", "backward")
    }
    return table(
        "By module",
        {"Module": top.index, **figures, **passes, "Dearest operator": _dearest(rows, "module", "name", top)},
        names=["Module", "Dearest operator"],
        bars=top["share"],
        note="A module's figures are those of its own operators, without the layers inside it.",
    )


def by_shapes(recording: Recording) -> Table | None:
    rows = recording.sums("operator")
    if not any(rows["shapes"]):
        return None
    top = _top(rows, ["name", "shapes"])
    return table(
        "By shapes",
        {"Operator": [name for name, _ in top.index], "Inputs": [_shapes(s) for _, s in top.index], **_figures(top)},
        names=["Operator", "Inputs"],
        bars=top["share"],
    )


def kernels(recording: Recording) -> Table | None:
    rows = recording.sums("kernel")
    rows = rows.assign(device_ms=rows["duration_ms"], self_ms=float("nan"))
    top = _top(rows, ["name"])
    return table(
        "Kernels",
        {"Kernel": top.index, **_figures(top), "Mostly in": _dearest(rows, "name", "module", top)},
        names=["Kernel", "Mostly in"],
        bars=top["share"],
    )


def _cost(rows: pd.DataFrame) -> str:
    """With a device, the host only queues the work."""
    return "device_ms" if rows["device_ms"].any() else "self_ms"


def _top(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    cost, sums = _cost(rows), rows.groupby(keys)[_FIGURES].sum(min_count=1)
    sums = sums.assign(share=sums[cost] / sums[cost].sum())
    return sums.sort_values([cost, "self_ms"], ascending=False).head(_ROWS)


def _figures(top: pd.DataFrame) -> dict[str, list[str | None]]:
    return {
        "Share": worded(top["share"], wording.percent),
        "Host": milliseconds(top["self_ms"]),
        "Device": milliseconds(top["device_ms"]) if top["device_ms"].any() else [],
        "Allocates": worded(top["bytes"], wording.size) if top["bytes"].any() else [],
        "Calls": worded(top["calls"], wording.figure),
    }


def _dearest(rows: pd.DataFrame, key: str, within: str, top: pd.DataFrame) -> list[str | None]:
    """For each row of `top`, the value of `within` that has most of its time."""
    sums = rows.groupby([key, within], as_index=False)[[_cost(rows)]].sum().sort_values(_cost(rows))
    dearest = dict(zip(sums[key], sums[within], strict=True))
    return [dearest.get(name) for name in top.index]


def _shapes(text: str) -> str:
    """An input that is no tensor has the empty shape."""
    try:
        return _shape(json.loads(text)) if text else ""
    except ValueError:  # Cut short by the probe.
        return text


def _shape(shape: Any) -> str:
    if not isinstance(shape, list):
        return str(shape)
    return (", " if any(isinstance(part, list) for part in shape) else "×").join(filter(None, map(_shape, shape)))
