"""The dearest Python functions, as cProfile or pyinstrument measured them."""

from __future__ import annotations

from collections.abc import Collection

import pandas as pd

from stepscope.store.tables import Event
from stepscope.views import wording
from stepscope.views.profile.recording import Recording
from stepscope.views.table import Table, milliseconds, table, worded

_ROWS = 20
_FIGURES = ["calls", "self_ms", "total_ms"]
_PARTS = {"start": "before the first step", "end": "after the last step"}
_TIMERS = {"cpu": "CPU time", "off_cpu": "time off the CPU"}


def dearest(recording: Recording, parts: Collection[str | None] = (None, *_PARTS)) -> list[Table]:
    """A table for each profiler, timer and part of the script, since those do not add up."""
    groups: dict[tuple[str, str, str], list[Event]] = {}
    for event in recording.events("python_profile"):
        wanted = event.data.get("functions") and event.data.get("part") in parts
        if wanted and recording.covers((event.worker, event.attempt, event.data["window"])):
            part, timer = _PARTS.get(event.data.get("part", ""), "in training"), event.data.get("timer", "")
            groups.setdefault((part, _TIMERS.get(timer, ""), event.subject), []).append(event)
    titles = {key: ", ".join(filter(None, [f"Functions {key[0]}", key[1], f"by {key[2]}"])) for key in groups}
    return [found for key, events in groups.items() if (found := _table(titles[key], events))]


def _table(title: str, events: list[Event]) -> Table | None:
    rows = pd.DataFrame([row for e in events for row in e.data["functions"]], columns=["function", "where", *_FIGURES])
    rows = rows.astype(dict.fromkeys(_FIGURES, float)).fillna({"where": ""})
    sums = rows.groupby(["function", "where"], as_index=False)[_FIGURES].sum(min_count=1)
    top = sums.sort_values("self_ms", ascending=False).head(_ROWS)
    return table(
        title,
        {
            "Function": top["function"],
            "Own time": milliseconds(top["self_ms"]),
            "With callees": milliseconds(top["total_ms"]),
            "Where": top["where"],
            "Calls": worded(top["calls"], "{:,.0f}".format),
        },
        names=["Function", "Where"],
        bars=top["self_ms"] / sums["self_ms"].sum(),
        note=f"Totals of {wording.count(len(events), 'window')}.",
    )
