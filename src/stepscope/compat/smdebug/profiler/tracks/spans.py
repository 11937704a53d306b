"""The tracks of layers, operators and collectives, which one worker has in its profiling windows."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from stepscope.compat.smdebug.profiler.profiler_constants import (
    MODELTIMELINE_SUFFIX,
    PYTHONTIMELINE_SUFFIX,
    SMDATAPARALLELTIMELINE_SUFFIX,
)
from stepscope.compat.smdebug.profiler.tracks.events import UNKNOWN, events

COLUMNS = ["worker", "attempt", "window", "step", "kind", "name", "lane", "time", "duration_ms", "module", "bytes"]

_FILES = {"operator": MODELTIMELINE_SUFFIX, "kernel": MODELTIMELINE_SUFFIX, "collective": SMDATAPARALLELTIMELINE_SUFFIX}
_TRACKS = {
    "module": "Forward-SubModuleInternal",
    "operator": "cpu_functions",
    "collective": "Collectives",
    "gc": "GarbageCollection",
}
_BACKWARD_NODE = "autograd::engine::evaluate_function: "


def file_of(kind: str) -> str:
    """The file in which smdebug keeps such events."""
    return _FILES.get(kind, PYTHONTIMELINE_SUFFIX)


def span_events(spans: pd.DataFrame) -> Iterator[pa.Table]:
    for (kind, lane), rows in spans.groupby(["kind", "lane"], observed=True):
        numbers = [int(word) for word in str(lane).split() if word.isdecimal()]
        track = f"gpu_functions-dev:{numbers[0] if numbers else 0}" if kind == "kernel" else _TRACKS.get(str(kind))
        if track is None:
            continue
        rows = rows.assign(tid=numbers[-1] % 2**31) if numbers else rows
        size = rows["bytes"].fillna(UNKNOWN) if kind == "collective" else UNKNOWN
        yield events(rows, track, rows["name"], file_of(str(kind)), bytes=size)
        if kind == "operator":
            yield _layers_backward(rows)


def _layers_backward(operators: pd.DataFrame) -> pa.Table:
    """A layer's backward pass is the graph's nodes that belong to it, one after another."""
    nodes = operators[operators["name"].str.startswith(_BACKWARD_NODE) & operators["module"].notna()]
    stretch = (nodes["module"].ne(nodes["module"].shift()) | nodes["step"].diff().ne(0)).cumsum()
    layers = nodes.assign(end=nodes.groupby(stretch)["end"].transform("max"))[~stretch.duplicated()]
    return events(layers, "Backward-SubModuleInternal", layers["module"], bytes=UNKNOWN)
