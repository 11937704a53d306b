"""How long a DataLoader's iterators, workers and batches took in the `dataloader` windows."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from stepscope.compat.smdebug.profiler.analysis.notebook_utils.timeline_charts import TimelineCharts
from stepscope.compat.smdebug.profiler.analysis.utils.profiler_data_to_pandas import PandasFrame
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval
from stepscope.compat.smdebug.profiler.profiler_constants import PT_DATALOADER_INITIALIZE, PT_DATALOADER_WORKER
from stepscope.compat.smdebug.profiler.tracks.loaders import GET_NEXT
from stepscope.compat.smdebug.profiler.utils import TEXT_FORMAT
from stepscope.views import wording

_OUTLIER = ["start_time", "end_time", "duration_us", "worker_id"]
_NO_WINDOW = "Profile the loader with DataloaderProfilingConfig, or with `--profile dataloader`."


class PT_dataloader_analysis:
    """Each analysis prints what it finds, and returns the outliers, longest first, or None."""

    def __init__(self, pandas_frame: PandasFrame) -> None:
        self.pd_data_frame = pandas_frame
        self.dataIter_metric = pandas_frame.get_all_dataloader_metrics([GET_NEXT])
        self.initialize_metric = pandas_frame.get_all_dataloader_metrics([PT_DATALOADER_INITIALIZE])
        self.dataWorker_metric = pandas_frame.get_all_dataloader_metrics([PT_DATALOADER_WORKER])

    def analyze_dataloaderIter_initialization(self) -> pd.DataFrame | None:
        if self.initialize_metric.empty:
            self._tell_absence("No iterator was made in a window. Let one cover the start of an epoch.")
        found = []
        for (name, workers, pinned), rows in self.initialize_metric.groupby(
            ["framework_metric", "num_workers", "pin_memory"]
        ):
            found.append(_judged(rows, f"{name}, with num_workers={workers} and pin_memory={pinned}"))
        outliers = [rows for rows in found if rows is not None]
        return pd.concat(outliers).sort_values("duration_us", ascending=False, ignore_index=True) if outliers else None

    def analyze_dataloaderWorkers(self) -> pd.DataFrame | None:
        if self.dataWorker_metric.empty:
            self._tell_absence("The loader has no workers: the training thread makes its batches.")
            return None
        return _judged(self.dataWorker_metric, "Workers, for as long as a window saw them")

    def analyze_dataloader_getnext(self) -> pd.DataFrame | None:
        if self.dataIter_metric.empty:
            self._tell_absence("")
            return None
        return _judged(self.dataIter_metric, "GetNext calls")

    def analyze_batchtime(self) -> pd.DataFrame | None:
        """A batch lasts from one GetNext call to the next. Adds that to `dataIter_metric`."""
        rows = self.dataIter_metric.sort_values(["node_id", "pid", "start_time_us"])
        for column in ("start_time", "end_time"):
            rows[column] = pd.to_datetime(rows[column], format=TEXT_FORMAT)
        workers = rows.groupby(["node_id", "pid"])
        # What lies between two windows is no batch.
        rows["previous_batch_start"] = workers["start_time"].shift().where(workers["step"].diff() <= 1)
        rows["BatchTime_in_seconds"] = (rows["start_time"] - rows["previous_batch_start"]).dt.total_seconds()
        self.dataIter_metric, rows = rows, rows.dropna(subset="BatchTime_in_seconds")
        if rows.empty:
            self._tell_absence("The window saw only one batch. Give it more steps.")
            return None
        columns = ["previous_batch_start", "start_time", "BatchTime_in_seconds", "worker_id"]
        return _judged(rows, "Batches", "BatchTime_in_seconds", 1.0, columns)

    def plot_the_window(
        self,
        start_timestamp: float,
        end_timestamp: float,
        select_events: Iterable[str] = (".*",),
        select_dimensions: Iterable[str] = (".*",),
    ) -> TimelineCharts:
        """With the sample before and the one after, since a batch is often shorter than the time between two."""
        system, framework = self.pd_data_frame.system_metrics_reader, self.pd_data_frame.framework_metrics_reader
        system.refresh_event_file_list()
        framework.refresh_event_file_list()
        (start, end), times = interval(start_timestamp, end_timestamp), system.sample_times()
        before, after = times[times <= start], times[times >= end]
        start, end = int(np.max(before)) if len(before) else start, int(np.min(after)) if len(after) else end
        return TimelineCharts(system, framework, start, end, select_dimensions, select_events)

    def _tell_absence(self, why: str) -> None:
        print(f"No data loader events were recorded. {_NO_WINDOW}" if self.dataIter_metric.empty else why)


def _judged(
    rows: pd.DataFrame, what: str, column: str = "duration_us", unit: float = 1e-6, shown: list[str] = _OUTLIER
) -> pd.DataFrame | None:
    median, longest = rows[column].median(), rows[column].max()
    outliers = rows.loc[rows[column] >= 2 * median, shown].sort_values(column, ascending=False, ignore_index=True)
    print(
        f"{what}: {len(rows):,}, with a median of {wording.duration(median * unit)} and a maximum of "
        f"{wording.duration(longest * unit)}. {len(outliers) or 'None'} took twice the median or more."
    )
    return outliers if len(outliers) else None
