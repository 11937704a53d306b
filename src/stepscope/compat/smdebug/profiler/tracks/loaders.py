"""The data loader tracks, which one worker has in its `dataloader` windows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from stepscope.compat.smdebug.profiler.profiler_constants import (
    PT_DATALOADER_INITIALIZE,
    PT_DATALOADER_ITER,
    PT_DATALOADER_WORKER,
)
from stepscope.compat.smdebug.profiler.records import Ints, micros
from stepscope.compat.smdebug.profiler.tracks.events import UNKNOWN, events
from stepscope.store.tables import Event

GET_NEXT = "DataLoaderIter::GetNext"
WITH_WORKERS, WITHOUT_WORKERS = "_MultiProcessingDataLoaderIter.__init__", "_SingleProcessDataLoaderIter.__init__"

_KINDS = ["worker_start", "fetch", "collate", "queue_wait"]


def loader_events(spans: pd.DataFrame, facts: Sequence[Event]) -> Iterator[pa.Table]:
    rows = spans[spans["kind"].isin(_KINDS)].drop(columns="bytes")
    rows = rows.assign(name=rows["name"].astype(str), kind=rows["kind"].astype(str))
    number = pd.to_numeric(rows["lane"].astype(str).str.removeprefix("loader "), errors="coerce")
    rows = rows.assign(worker_id=number.fillna(UNKNOWN), tid=number.fillna(rows["tid"]))

    made = rows[rows["kind"].isin(["fetch", "collate"])]
    yield events(made, "Dataset", made["name"] + "::" + made["kind"])
    yield _workers(rows[rows["worker_id"] != UNKNOWN])

    phases = spans[(spans["kind"] == "phase") & spans["name"].isin(["data", "forward", "backward"])]
    pinned = {(f.subject, f.data.get("num_workers")): f.data.get("pin_memory") for f in facts if f.kind == "loader"}
    for window in (fact.data for fact in facts if (fact.kind, fact.subject) == ("window", "dataloader")):
        start, end = micros([window["start"], window["end"]])
        inside = phases[phases["start"].between(start, end)].drop(columns="bytes")
        yield from _calls(inside, rows[rows["window"] == window["window"]], pinned)


def _workers(rows: pd.DataFrame) -> pa.Table:
    """From a worker's launch, or its first batch in the window, to its last."""
    keys = [rows["window"], rows["worker_id"], rows["name"]]
    keys.append((rows["kind"] == "worker_start").groupby(keys).cumsum())
    lives = rows.groupby(keys)
    firsts = rows.assign(end=lives["end"].transform("max"))[lives.cumcount() == 0]
    return events(firsts, PT_DATALOADER_WORKER, PT_DATALOADER_WORKER)


def _calls(phases: pd.DataFrame, rows: pd.DataFrame, pinned: dict[tuple[str, object], object]) -> Iterator[pa.Table]:
    """Each stretch of the phase `data` is one call of `iter` or `next`. What happened inside tells which."""
    asks = (phases["name"] == "data").to_numpy()
    ends = phases["end"].to_numpy()

    def calls_around(own: pd.DataFrame) -> Ints:
        return np.searchsorted(ends, own["start"].to_numpy())

    launches = rows[rows["kind"] == "worker_start"]
    fetches = rows[(rows["kind"] == "fetch") & (rows["worker_id"] == UNKNOWN)]
    fetching = dict(zip(calls_around(fetches).tolist(), fetches["name"]))
    made: dict[int, tuple[str, int]] = {}  # For each call that made an iterator: its dataset, and how many workers.
    for place, dataset in fetching.items():  # Without workers, `iter` is the idle call just before a fetch.
        if place and place - 1 not in fetching:
            made[place - 1] = dataset, 0
    for place in calls_around(rows[rows["kind"] == "queue_wait"]).tolist():
        made.pop(place, None)
    for place, own in launches.groupby(calls_around(launches)):
        made[int(str(place))] = own["name"].iloc[0], len(own)
    made = {place: loader for place, loader in made.items() if place < len(asks) and asks[place]}

    names = pd.Series([WITH_WORKERS if workers else WITHOUT_WORKERS for _, workers in made.values()])
    workers = [workers for _, workers in made.values()]
    pins = [UNKNOWN if pinned.get(loader) is None else bool(pinned[loader]) for loader in made.values()]
    yield events(phases.iloc[list(made)], PT_DATALOADER_INITIALIZE, names, num_workers=workers, pin_memory=pins)
    yield events(phases[asks & ~np.isin(np.arange(len(asks)), list(made))], PT_DATALOADER_ITER, GET_NEXT)
