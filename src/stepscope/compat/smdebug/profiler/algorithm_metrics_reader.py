"""Reading what a run's workers did, and when."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
import pyarrow as pa

from stepscope.compat.smdebug.profiler.metrics_reader_base import MetricsReaderBase, interval, listed
from stepscope.compat.smdebug.profiler.records import Ints, micros
from stepscope.compat.smdebug.profiler.tracks import spans, steps
from stepscope.compat.smdebug.profiler.tracks.events import SCHEMA, STEP, UNKNOWN
from stepscope.compat.smdebug.profiler.tracks.loaders import loader_events
from stepscope.compat.smdebug.profiler.utils import TimeUnits

_FIELDS = ["name", "track", "start", "end", "pid", "tid", "node", "step"]
_ARGUMENTS = {"bytes": int, "worker_id": int, "num_workers": int, "pin_memory": bool}


@dataclass(slots=True)
class TraceEvent:
    """Times are microseconds."""

    event_name: str
    event_phase: str  # The track.
    start_time: int
    end_time: int
    duration: int
    pid: int
    tid: int
    node_id: str
    event_args: dict[str, Any]
    phase: str = "X"


class AlgorithmMetricsReader(MetricsReaderBase):
    _columns: ClassVar[Mapping[str, Sequence[str]]] = {"steps": steps.COLUMNS, "spans": spans.COLUMNS}

    def _take_new_rows(self) -> None:
        vars(self).pop("_events", None)
        extents = [self._extents(table) for table in self._columns if len(self.records[table])]
        self._first = min((int(starts.min()) for starts, _ in extents), default=0)
        self._latest = max((int(ends.max()) for _, ends in extents), default=0)

    def _extents(self, table: str) -> tuple[Ints, Ints]:
        """A step's row has the time of its end, and a span's that of its start."""
        rows = self.records[table]
        time, duration = micros(rows["time"].to_numpy()), micros(rows["duration_ms"].fill_null(0).to_numpy() / 1e3)
        return (time - duration, time) if table == "steps" else (time, time + duration)

    def _frame(self, table: str) -> pd.DataFrame:
        start, end = self._extents(table)
        rows: pd.DataFrame = self.records[table].to_pandas(strings_to_categorical=True, use_threads=False)
        return rows.assign(start=start, end=end)

    def _tracks(self) -> Iterator[pa.Table]:
        step_rows, span_rows = self._frame("steps"), self._frame("spans").sort_values("start", kind="stable")
        span_rows["train_step"] = span_rows["step"]
        facts = self.records.events("window", "loader")
        writers = pd.concat([rows[["worker", "attempt"]].drop_duplicates() for rows in (step_rows, span_rows)])
        for worker, attempt in writers.drop_duplicates().itertuples(index=False):
            pid, node = self.records.process(worker, attempt)
            own_steps, own_spans = (
                rows[(rows["worker"] == worker) & (rows["attempt"] == attempt)].assign(pid=pid, tid=pid, node=node)
                for rows in (step_rows, span_rows)
            )
            yield from steps.step_events(own_steps, own_spans)
            if len(own_spans):
                yield from spans.span_events(own_spans)
                yield from loader_events(own_spans, [f for f in facts if (f.worker, f.attempt) == (worker, attempt)])

    @cached_property
    def _events(self) -> pd.DataFrame:
        rows: pd.DataFrame = pa.concat_tables([SCHEMA.empty_table(), *self._tracks()]).to_pandas(use_threads=False)
        return rows.sort_values("start", kind="stable", ignore_index=True)

    def between(self, start: int, end: int) -> pd.DataFrame:
        """The events that overlap a stretch of time, as a table of `tracks.events.SCHEMA`."""
        rows: pd.DataFrame = self._events.iloc[: self._events["start"].searchsorted(end, "right")]
        return rows if start <= self._first else rows.loc[rows["end"].to_numpy() >= start]

    def of_steps(self, first: int, last: int) -> pd.DataFrame:
        """Of these training steps, with any evaluation between them. A run that does not train goes by its batches."""
        rows = self._events
        if not (rows["track"] == f"{STEP}TRAIN").any():
            return rows[rows["step"].between(first, last)]
        rows = rows[rows["train_step"].between(first, last)]
        begin = rows["start"][rows["track"] == f"{STEP}TRAIN"].min()
        later: pd.DataFrame = rows[(rows["start"] + rows["end"]) // 2 >= begin]
        return later

    def get_events(
        self,
        start_time: float,
        end_time: float,
        unit: TimeUnits = TimeUnits.MICROSECONDS,
        event_type: str | None = None,
        file_suffix_filter: Sequence[str] | None = None,
    ) -> list[TraceEvent]:
        return _objects(self.between(*interval(start_time, end_time, unit)), file_suffix_filter)

    def get_events_by_step(
        self,
        start_step: int,
        end_step: int,
        event_type: str | None = None,
        file_suffix_filter: Sequence[str] | None = None,
    ) -> list[TraceEvent]:
        if self._time_of_steps(start_step, end_step) is None:
            return []
        return _objects(self.of_steps(start_step, end_step - 1), file_suffix_filter)


def _objects(rows: pd.DataFrame, suffixes: Sequence[str] | None) -> list[TraceEvent]:
    if suffixes is not None:
        files = [file for file in rows["file"].cat.categories if file.endswith(tuple(listed(suffixes)))]
        rows = rows[rows["file"].isin(files)]
    made = [
        TraceEvent(name, track, start, end, end - start, pid, tid, node, {"step_num": str(step)})
        for name, track, start, end, pid, tid, node, step in zip(*(rows[column].tolist() for column in _FIELDS))
    ]
    for argument, kind in _ARGUMENTS.items():
        values = rows[argument].to_numpy()
        for place in (values != UNKNOWN).nonzero()[0]:
            made[place].event_args[argument] = kind(values[place])
    return made


class LocalAlgorithmMetricsReader(AlgorithmMetricsReader):
    pass


class S3AlgorithmMetricsReader(AlgorithmMetricsReader):
    def __init__(self, s3_trial_path: str | os.PathLike[str], use_in_memory_cache: bool = False) -> None:
        super().__init__(s3_trial_path, use_in_memory_cache)
