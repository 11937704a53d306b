"""The readers' events as DataFrames."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import LocalAlgorithmMetricsReader
from stepscope.compat.smdebug.profiler.metrics_reader_base import ALL_TIME, interval, listed, matching
from stepscope.compat.smdebug.profiler.records import Ints
from stepscope.compat.smdebug.profiler.system_metrics import Metric
from stepscope.compat.smdebug.profiler.system_metrics_reader import LocalSystemMetricsReader, in_order_of_time
from stepscope.compat.smdebug.profiler.tracks.events import STEP
from stepscope.store.tables import to_frame

Names = Iterable[str]
Frames = tuple[pd.DataFrame, pd.DataFrame]
Totals = dict[str, float]

_NO_TIME = (0, -1)


class PandasFrame:
    """Each call reads what a running job has added. Columns that end in `_us` count from `start_time`."""

    def __init__(
        self, path: str | os.PathLike[str], use_in_memory_cache: bool = False, scan_interval: int = 5_000_000_000
    ) -> None:
        self.path, self.interval = path, scan_interval
        self.system_metrics_reader = LocalSystemMetricsReader(path)
        self.framework_metrics_reader = LocalAlgorithmMetricsReader(path)
        self._cached: Frames | None = None

    @property
    def start_time(self) -> int:
        """The launch, in microseconds since 1970."""
        first = self.system_metrics_reader.get_timestamp_of_first_available_file()
        return first or self.framework_metrics_reader.records.launch

    def get_all_system_metrics(self, selected_system_metrics: Names = ()) -> pd.DataFrame:
        return self._system_frame(ALL_TIME, selected_system_metrics)

    def get_all_framework_metrics(self, selected_framework_metrics: Names = ()) -> pd.DataFrame:
        """Of the events or tracks with exactly these names, or of all."""
        return self._framework_frame(self._events(ALL_TIME, selected_framework_metrics))

    def get_all_dataloader_metrics(self, selected_framework_metrics: Names = ()) -> pd.DataFrame:
        """Of the events or tracks in whose names these regexes are found, or of all."""
        rows = self._events(ALL_TIME, ())
        if patterns := listed(selected_framework_metrics):
            rows = _named(rows, matching(patterns, [*rows["name"].cat.categories, *rows["track"].cat.categories]))
        return _frame(
            **self._times(rows),
            duration_us=rows["end"] - rows["start"],
            pid=rows["pid"],
            framework_metric=rows["name"],
            step=rows["step"],
            worker_id=rows["worker_id"],
            num_workers=rows["num_workers"],
            pin_memory=_labels(["NA", "False", "True"], rows["pin_memory"].to_numpy() + 1),
            process=rows["track"],
            node_id=rows["node"],
        )

    def get_profiler_data_by_time(
        self,
        start_time_us: float,
        end_time_us: float,
        cache_metrics: bool = False,
        selected_framework_metrics: Names = (),
        selected_system_metrics: Names = (),
        get_framework_metrics: bool = True,
        get_system_metrics: bool = True,
    ) -> Frames:
        """The times count from 1970. With `cache_metrics`, the rows of earlier such calls are given too."""
        asked = interval(start_time_us, end_time_us)
        system = self._system_frame(asked if get_system_metrics else _NO_TIME, selected_system_metrics)
        events = self._events(asked if get_framework_metrics else _NO_TIME, selected_framework_metrics)
        return self._with_cached((system, self._framework_frame(events)), cache_metrics)

    def get_profiler_data_by_step(self, start_step: int, end_step: int, cache_metrics: bool = False) -> Frames:
        """`end_step` is included."""
        self.framework_metrics_reader.refresh_event_file_list()
        events = self.framework_metrics_reader.of_steps(start_step, end_step)
        steps = events[_is_step(events)]
        system = self._system_frame((steps["start"].min(), steps["end"].max()) if len(steps) else _NO_TIME, ())
        return self._with_cached((system, self._framework_frame(events)), cache_metrics)

    def get_framework_metrics_by_timesteps(
        self, timestep_list: Iterable[Any] = (), selected_framework_metrics: Names = ()
    ) -> tuple[Totals, Totals, Totals]:
        """The durations of the events under way at these times: by track, scaled to 1; by name; and by mode."""
        times = _microseconds(timestep_list)
        rows = self._events(ALL_TIME, selected_framework_metrics)
        rows = _spent(rows, np.searchsorted(times, rows["end"]) - np.searchsorted(times, rows["start"], "right"))
        steps, others = rows[_is_step(rows)], rows[~_is_step(rows)]
        return _scaled(_totals(others, "track")), _totals(others, "name"), _totals(steps, "track")

    def get_framework_metrics_by_begin_and_end_timesteps(
        self,
        begin_timestep_list: Iterable[Any],
        end_timestep_list: Iterable[Any],
        selected_framework_metrics: Names = (),
    ) -> tuple[Totals, Totals]:
        """The durations of the events that overlap these stretches, by track and by name, each scaled to 1."""
        begins, ends = _microseconds(begin_timestep_list), _microseconds(end_timestep_list)
        if len(begins) != len(ends):
            raise SMDebugValueError(f"there are {len(begins)} begins and {len(ends)} ends. Give as many of each.")
        rows = self._events(ALL_TIME, selected_framework_metrics)
        rows = rows[~_is_step(rows)]
        rows = _spent(rows, np.searchsorted(begins, rows["end"]) - np.searchsorted(ends, rows["start"], "right"))
        return _scaled(_totals(rows, "track")), _scaled(_totals(rows, "name"))

    def convert_datetime_to_timestamp(self, timestamp: Any) -> int:
        """From a frame's text, or a datetime in UTC, to microseconds since 1970."""
        return int(_microseconds([timestamp])[0])

    def _events(self, during: tuple[int, int], names: Names) -> pd.DataFrame:
        self.framework_metrics_reader.refresh_event_file_list()
        rows, wanted = self.framework_metrics_reader.between(*during), listed(names)
        return _named(rows, wanted) if wanted else rows

    def _system_frame(self, during: tuple[int, int], names: Names) -> pd.DataFrame:
        self.system_metrics_reader.refresh_event_file_list()
        wanted = listed(names)
        metrics: list[Metric] = [
            m for m in self.system_metrics_reader.metrics(*during) if not wanted or m.name in wanted
        ]
        owners, times, values = in_order_of_time(metrics)
        codes, distinct = pd.factorize(times)
        return _frame(
            timestamp=_texts(distinct).take(codes),
            timestamp_us=times - self.start_time,
            value=values,
            system_metric=_labels([metric.name for metric in metrics], owners),
            dimension=_labels([metric.dimension for metric in metrics], owners),
            nodeID=_labels([metric.node for metric in metrics], owners),
            type=_labels([metric.type for metric in metrics], owners),
        )

    def _framework_frame(self, rows: pd.DataFrame) -> pd.DataFrame:
        return _frame(
            **self._times(rows),
            tid=rows["tid"],
            pid=rows["pid"],
            framework_metric=rows["name"],
            step=rows["step"],
            bytes=rows["bytes"],
            process=rows["track"],
            nodeID=rows["node"],
        )

    def _times(self, rows: pd.DataFrame) -> dict[str, Any]:
        start, end = rows["start"].to_numpy(), rows["end"].to_numpy()
        texts = {"start_time": _texts(start), "end_time": _texts(end)}
        return {**texts, "start_time_us": start - self.start_time, "end_time_us": end - self.start_time}

    def _with_cached(self, frames: Frames, cache: bool) -> Frames:
        if cache and self._cached is not None:
            system, framework = (
                pd.concat(pair).drop_duplicates(ignore_index=True) for pair in zip(self._cached, frames)
            )
            frames = system, framework
        if cache:
            self._cached = frames[0].copy(), frames[1].copy()
        return frames


def _frame(**columns: Any) -> pd.DataFrame:
    """With plain text and wide integers: programs group and count, where categories would behave otherwise."""

    def plain(values: Any) -> Any:
        if not isinstance(values, pd.Series):
            return values
        if isinstance(values.dtype, pd.CategoricalDtype):
            return _labels(list(values.cat.categories), values.cat.codes.to_numpy())
        return values.to_numpy(np.int64)

    return to_frame(pa.table({name: plain(values) for name, values in columns.items()}))


def _labels(labels: list[str], codes: Any) -> pa.Array:
    return pa.array(labels, pa.large_string()).take(codes)


def _texts(microseconds: Ints) -> pa.Array:
    """As in 2021-04-29T07:02:03:203000. `strftime` would take many times as long."""
    texts = pa.array(microseconds, pa.timestamp("us")).cast(pa.large_string())
    return pc.binary_replace_slice(pc.binary_replace_slice(texts, 10, 11, "T"), 19, 20, ":")


def _microseconds(times: Iterable[Any]) -> Ints:
    """Sorted."""
    try:
        given = pa.array(pd.Series(times if isinstance(times, pd.Series) else list(times)))
        if pa.types.is_string(given.type) or pa.types.is_large_string(given.type):
            given = pc.binary_replace_slice(given, 19, 20, ".").cast(pa.timestamp("us"))
        if not len(given) or (pa.types.is_timestamp(given.type) and not given.null_count):
            return np.sort(np.asarray(given.to_numpy(zero_copy_only=False), "datetime64[us]").astype(np.int64))
    except (TypeError, ValueError):
        pass
    raise SMDebugValueError("a time must be a datetime, or text as in the frames: 2021-04-29T07:02:03:203000.")


def _named(rows: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return rows[rows["name"].isin(names) | rows["track"].isin(names)]


def _is_step(rows: pd.DataFrame) -> pd.Series[bool]:
    return rows["track"].isin([track for track in rows["track"].cat.categories if track.startswith(STEP)])


def _spent(rows: pd.DataFrame, times_met: Ints) -> pd.DataFrame:
    met = rows[["track", "name"]].assign(spent=(rows["end"] - rows["start"]) * times_met)
    return met[times_met > 0]


def _totals(rows: pd.DataFrame, by: str) -> Totals:
    return {str(name): int(total) for name, total in rows.groupby(by, observed=True)["spent"].sum().items()}


def _scaled(totals: Totals) -> Totals:
    largest = max(totals.values(), default=0) or 1
    return {name: total / largest for name, total in totals.items()}
