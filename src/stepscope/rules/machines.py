"""The system samples of one machine, cut down to the figures that rules judge."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.rules import excerpts
from stepscope.rules.excerpts import Excerpts

_Column = NDArray[np.float64]


class Readings(NamedTuple):
    """A value for each sample, and NaN for what is unknown. Most are the columns of that name."""

    time: _Column
    seconds: _Column  # Since the sample before.
    core_io_wait_percent: _Column  # Of the core that waited most.
    io_wait_cores: _Column
    loader_cores: _Column  # Used by what the workers started.
    runnable_threads: _Column  # Of the process that has most.
    cpu_limit: _Column
    job_cpu_cores: _Column
    cpu_throttled_percent: _Column
    job_blocked_processes: _Column
    job_read_bytes_per_s: _Column
    job_write_bytes_per_s: _Column
    disk_read_bytes_per_s: _Column
    disk_busy_percent: _Column
    # These have a column for each GPU.
    gpu_percent: _Column
    gpu_memory_used_bytes: _Column
    gpu_memory_total_bytes: _Column
    gpu_job_memory_bytes: _Column

    def where(self, chosen: NDArray[np.bool_] | slice) -> Readings:
        return Readings(*(column[chosen] for column in self))

    def between(self, since: float, until: float) -> Readings:
        return self.where(slice(*np.searchsorted(self.time, [since, until], side="right")))


_BY_GPU = [name for name in Readings._fields if name.startswith("gpu_")]
_SINGLE = len(Readings._fields) - len(_BY_GPU)
_COPIED = Readings._fields[Readings._fields.index("cpu_limit") : _SINGLE]
_MOST_NAMES = 1024


def known(values: _Column) -> _Column:
    return values[np.isfinite(values)]


def mean(values: _Column) -> float:
    """Of those that are known. NaN if none is, so that every comparison fails."""
    return float(found.mean()) if len(found := known(values)) else math.nan


def percentile(values: _Column, rank: float) -> float:
    return float(np.percentile(found, rank)) if len(found := known(values)) else math.nan


class Machine:
    def __init__(self, host: str, gpu_indices: tuple[int, ...], gpu_uuids: tuple[str, ...]) -> None:
        self.host, self.gpu_indices, self.gpu_uuids = host, gpu_indices, gpu_uuids
        self.process_names: set[str] = set()
        self._samples = Excerpts()
        self._latest: dict[tuple[str, int], float] = {}

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        stretches = collections.defaultdict(list)
        for row in rows:
            writer, number = (row["worker"], row["attempt"]), int(row["time"] // excerpts.SECONDS)
            seconds, self._latest[writer] = row["time"] - self._latest.get(writer, math.nan), row["time"]
            if len(self.process_names) < _MOST_NAMES:
                self.process_names.update(row["process_name"] or ())
            if self._samples.wants(number):
                stretches[number].append(self._figures(row, seconds))
        for number, figures in stretches.items():
            values = np.array(figures, float)
            if number in self._samples.kept:
                values = np.concatenate([self._samples.kept[number], values])
            self._samples.put(number, values[np.unique(values[:, 0], return_index=True)[1]])

    def _figures(self, row: Mapping[str, Any], seconds: float) -> list[float | None]:
        waits, threads = _numbers(row["core_io_wait_percent"]), _numbers(row["process_runnable_threads"])
        processes = zip(row["process_name"] or (), row["process_cpu_cores"] or (), strict=False)
        loaders = _numbers([cores for name, cores in processes if name.endswith("/child")])
        figures = [row["time"], seconds, max(waits, default=None), sum(waits) / 100 if waits else None]
        figures += [sum(loaders) if loaders else None, max(threads, default=None), *map(row.get, _COPIED)]
        for name in _BY_GPU:
            values = row[name] or ()
            figures += values if len(values) == len(self.gpu_indices) else [None] * len(self.gpu_indices)
        return figures

    @property
    def kept_share(self) -> float:
        return self._samples.share

    def readings(self) -> Readings:
        values = self._samples.joined()
        return Readings(*values[:, :_SINGLE].T, *np.split(values[:, _SINGLE:], len(_BY_GPU), axis=1))

    def place_of(self, uuid: str | None) -> int | None:
        """Which of the GPU columns a device has. Frameworks leave out the "GPU-" or "MIG-" in front."""
        return next((n for n, own in enumerate(self.gpu_uuids) if uuid and own.endswith(uuid)), None)


def _numbers(values: Iterable[float | None] | None) -> list[float]:
    return [value for value in values or () if value is not None and not math.isnan(value)]
