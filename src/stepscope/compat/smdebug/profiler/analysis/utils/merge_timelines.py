"""A stretch of a run as one trace: the Perfetto export, chosen and named as smdebug does."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import MappingProxyType

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.metrics_reader_base import interval, listed
from stepscope.compat.smdebug.profiler.profiler_constants import MERGEDTIMELINE_SUFFIX
from stepscope.compat.smdebug.profiler.records import FIRST_NODE
from stepscope.compat.smdebug.profiler.system_metrics import GPU, Metric
from stepscope.compat.smdebug.profiler.system_metrics_reader import LocalSystemMetricsReader
from stepscope.compat.smdebug.profiler.tracks.spans import file_of
from stepscope.format import home
from stepscope.format.errors import StepscopeError, reason
from stepscope.format.files import replacing
from stepscope.jobs import storage
from stepscope.rules.engine import Diagnosis
from stepscope.store.reader import Store
from stepscope.views.exports import perfetto
from stepscope.views.exports.trace_events import Event, Slice, document
from stepscope.views.overview import Overview

_LOW_GPU_PERCENT = 85
_MOST_MARKS = 20_000


class MergeUnit(Enum):
    TIME = "time"
    STEP = "step"


class MergedTimeline:
    def __init__(
        self,
        path: str | os.PathLike[str],
        file_suffix_filter: Sequence[str] | None = None,
        output_directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._reader = LocalSystemMetricsReader(path)
        self.path, self.file_suffix_filter = path, file_suffix_filter
        self.out_dir = os.fspath(path if output_directory is None else output_directory)

    def merge_timeline(
        self,
        start: float,
        end: float,
        unit: MergeUnit | str = MergeUnit.TIME,
        sys_metrics_filter: Mapping[str, object] | None = MappingProxyType({"lowgpu": ()}),
    ) -> str:
        """Write the trace, and return its path. `end` is a time, or the first step that is left out."""
        self._reader.refresh_event_file_list()
        first, last = self._extent(start, end, unit)
        if (store := self._reader.records.store) is None:
            raise StepscopeError(f"the job of {self.path} has not begun. Wait for its data first.")
        export = _Stretch(store, first, last)
        suffixes = None if self.file_suffix_filter is None else listed(self.file_suffix_filter)
        events = export.chosen(suffixes, self._reader.metrics(first, last) if sys_metrics_filter else None)
        name, folder = f"{last}_{FIRST_NODE}_{MERGEDTIMELINE_SUFFIX}", home.local_path(self.out_dir)
        if folder is not None:
            written = str(_write(folder / name, events))
        else:
            with tempfile.TemporaryDirectory() as scratch:
                storage.upload(_write(Path(scratch, name), events), written := storage.join(self.out_dir, name))
        for note in export.notes:
            print(f"{note} A shorter stretch is written in full.")
        return written

    def _extent(self, start: float, end: float, unit: MergeUnit | str) -> tuple[int, int]:
        if unit not in (*MergeUnit, "time", "step"):
            raise SMDebugValueError(f"the unit is {unit!r}, but must be MergeUnit.TIME or MergeUnit.STEP.")
        if MergeUnit(unit) is MergeUnit.TIME:
            first, last = interval(start, end)
        else:
            begun, ended = self._reader.records.step_starts(int(start), int(end))
            if begun is None:
                raise SMDebugValueError(f"the run has no step {start}. Choose an earlier one.")
            first, last = begun, math.ceil(self._reader.records.clock.ended * 1e6) if ended is None else ended - 1
        if end <= start:
            raise SMDebugValueError(f"the end {end} must come after the start {start}.")
        if last < self._reader.records.launch:
            raise SMDebugValueError(f"the time {end} is before the launch. For steps, give unit=MergeUnit.STEP.")
        return first, last


class _Stretch(perfetto.Export):
    def __init__(self, store: Store, first: int, last: int) -> None:
        super().__init__(Overview(store, Diagnosis([], {}, {})), None)
        self._since, self._until = self._run.curves.clock.seconds([first / 1e6, last / 1e6]).tolist()

    def chosen(self, suffixes: Collection[str] | None, metrics: list[Metric] | None) -> Iterator[Event]:
        for part in (self._steps(), self._spans()):
            yield from (e for e in part if suffixes is None or file_of(e["cat"]).endswith(tuple(suffixes)))
        if metrics is not None:
            yield from self._counters()
            yield from self._low_use([metric for metric in metrics if metric.dimension == GPU])
        yield from self._trace.names()

    def _low_use(self, gpus: list[Metric]) -> Iterator[Event]:
        most = _MOST_MARKS // max(len(gpus), 1)
        for gpu in gpus:
            low = (gpu.values < _LOW_GPU_PERCENT).nonzero()[0]
            if len(low) > most:
                self.notes.append(f"Only the first {most:,} low samples of {gpu.name} are marked.")
            seconds = self._run.curves.clock.seconds(gpu.times[low[:most]] / 1e6)
            for moment, value in zip(seconds.tolist(), gpu.values[low].tolist()):
                mark = Slice(max(round(moment * 1e6), 0), 0, "sys_metrics_bottlenecks", "low GPU use", {GPU: value})
                yield self._trace.instant(f"low GPU use on {gpu.node}", gpu.name, mark)


def _write(file: Path, events: Iterator[Event]) -> Path:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft, draft.open("w", encoding="ascii") as opened:
            opened.writelines(document(events, {}))
    except OSError as error:
        raise StepscopeError(f"cannot write {file}: {reason(error)}. Choose another output_directory.") from None
    return file
