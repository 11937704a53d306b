"""Collectives: how large they are, how long the training waits for them, and how much computing hides."""

from __future__ import annotations

import pandas as pd

from stepscope.views import wording
from stepscope.views.profile.recording import Recording
from stepscope.views.table import Table, milliseconds, table, worded

_ROWS = 20
_TIMES = ["duration_ms", "wait_ms", "overlap_ms"]


def summary(recording: Recording) -> str | None:
    rows = recording.spans("collective")
    if not len(rows):
        return None
    steps = _steps(rows)
    calls = wording.figure(len(rows) / steps)
    text = f"A worker's step makes {calls} collective call{'s' * (calls != '1')}"
    if rows["bytes"].notna().any():
        text += f" with {wording.size(rows['bytes'].sum() / steps)}"
    if rows["wait_ms"].notna().any():
        waited = wording.duration(rows["wait_ms"].sum() / steps / 1e3)
        text += f", and waits {waited} for {'it' if calls == '1' else 'them'}"
    if rows["overlap_ms"].notna().any() and rows["duration_ms"].any():
        text += f". {wording.percent(rows['overlap_ms'].sum() / rows['duration_ms'].sum())} of the time in collectives"
        text += " runs beside computing"
    return f"{text}."


def by_call(recording: Recording) -> Table | None:
    rows = recording.spans("collective")
    grouped = rows.groupby(["name", "bytes"], dropna=False)
    sums = grouped[_TIMES].sum(min_count=1).assign(calls=grouped.size())
    top = sums.sort_values(["wait_ms", "duration_ms"], ascending=False).head(_ROWS) / max(_steps(rows), 1)
    return table(
        "By collective",
        {
            "Collective": [name for name, _ in top.index],
            "Size": worded([size for _, size in top.index], wording.size),
            **_figures(top),
        },
        names=["Collective"],
        note="Means of one worker's step.",
    )


def by_worker(recording: Recording) -> Table | None:
    rows = recording.spans("collective")
    if rows["worker"].nunique() < 2:
        return None
    grouped = rows.groupby("worker")
    steps = rows.drop_duplicates(["worker", "attempt", "step"]).groupby("worker").size()
    means = grouped[_TIMES].sum(min_count=1).assign(calls=grouped.size()).div(steps, axis=0)
    top = means.sort_values("wait_ms").head(_ROWS)
    return table(
        "By worker",
        {"Worker": top.index, **_figures(top)},
        names=["Worker"],
        note="Means of a step. The worker that waits least comes first: the others wait for it.",
    )


def _steps(rows: pd.DataFrame) -> int:
    return len(rows.drop_duplicates(["worker", "attempt", "step"]))


def _figures(rows: pd.DataFrame) -> dict[str, list[str | None]]:
    return {
        "Waited": milliseconds(rows["wait_ms"]),
        "Took": milliseconds(rows["duration_ms"]),
        "Overlap": worded(rows["overlap_ms"] / rows["duration_ms"], wording.percent),
        "Calls": worded(rows["calls"], wording.figure),
    }
