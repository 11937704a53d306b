"""Some tables of a run, kept in memory and extended as the run grows."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stepscope.compat.smdebug.profiler.location import locate
from stepscope.probe.recorder import flush_all
from stepscope.store.reader import Follower, Store
from stepscope.store.schemas import SCHEMAS
from stepscope.store.tables import Event, Tables
from stepscope.views.clock import Clock
from stepscope.views.profile.recording import where_in

Ints = NDArray[np.int64]

FIRST_NODE = "algo-1"

_EVENTS = ["window", "loader", "python_profile"]


class Process(NamedTuple):
    pid: int
    node: str


def micros(seconds: Any) -> Ints:
    return np.asarray(np.round(np.asarray(seconds, np.float64) * 1e6), np.int64)


class Records:
    def __init__(self, path: str | os.PathLike[str], columns: Mapping[str, Sequence[str]]) -> None:
        self.location = locate(path)
        self.store: Store | None = None  # Until a starting job has made its run.
        self.clock = Clock(0.0, [])
        self._columns = {**columns, "events": SCHEMAS["events"].names}
        self._tables = {name: SCHEMAS[name].empty_table().select(kept) for name, kept in self._columns.items()}
        self._follower: Follower | None = None
        self._nodes: dict[str, str] = {}
        self._processes: dict[tuple[str, int], Process] = {}
        self._warned = 0

    def refresh(self) -> bool:
        """Read what was added, and say whether there was anything."""
        flush_all()
        self.location.refresh()
        if self.store is None or self._follower is None:
            if not self.location.folder.manifest.exists():
                return False
            self.store = Store(self.location.folder.path)
            self._follower = self.store.follow(tables=list(self._columns))
        parts = {name: [table] for name, table in self._tables.items()}
        for rows in self._follower.new_rows():
            for name in filter(rows.has, parts):
                part = rows._arrow[name].select(self._columns[name])
                parts[name].append(where_in(part, "kind", _EVENTS) if name == "events" else part)
        self._tables = {name: pa.concat_tables(tables) for name, tables in parts.items()}
        records = self.store.processes()  # After the rows, so that each of their writers is among them.
        self.clock = Clock(self.store.manifest.created, records)
        self._processes = {(r.name, r.attempt): Process(r.pid, self.node(r.host)) for r in records}
        for damage in list(self.store.damage)[self._warned :]:
            warnings.warn(f"{self.location.folder}: {damage}", stacklevel=3)
        self._warned = len(self.store.damage)
        return any(len(tables) > 1 for tables in parts.values())

    def __getitem__(self, table: str) -> pa.Table:
        return self._tables[table]

    def events(self, *kinds: str) -> list[Event]:
        return Tables({"events": self._tables["events"]}).events(*kinds)

    @property
    def launch(self) -> int:
        return int(micros(self.clock.started))

    @property
    def has_ended(self) -> bool:
        return self.store is not None and bool(self.store.processes()) and self.store.status().state != "running"

    def node(self, host: str) -> str:
        """Machines are numbered as they appear."""
        return self._nodes.setdefault(host, f"algo-{len(self._nodes) + 1}")

    def process(self, worker: str, attempt: int) -> Process:
        return self._processes.get((worker, attempt), Process(-1, FIRST_NODE))

    def step_starts(self, *steps: int) -> list[int | None]:
        """When the first worker began each of these training steps; or batches, in a run that does not train."""
        if self.store is None:
            return [None] * len(steps)
        rows = self.store.arrow("steps", ["mode", "step", "time", "duration_ms"])
        rows = where_in(rows, "mode", ["train"]) or rows
        numbers, starts = rows["step"].to_numpy(), rows["time"].to_numpy() - rows["duration_ms"].to_numpy() / 1e3
        return [int(micros(own.min())) if len(own := starts[numbers == step]) else None for step in steps]
