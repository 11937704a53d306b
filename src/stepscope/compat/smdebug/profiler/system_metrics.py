"""The table `system` as SageMaker's metrics. What was not measured is left out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.compat.smdebug.profiler.records import Ints, micros
from stepscope.views.clock import Floats
from stepscope.views.usage import Usage, percent_of

CPU, IO_WAIT, GPU, GPU_MEMORY = "CPUUtilization", "I/OWaitPercentage", "GPUUtilization", "GPUMemoryUtilization"

_RATES = {
    "disk_read_bytes_per_s": ("i/o", "", "ReadThroughputInBytesPerSecond"),
    "disk_write_bytes_per_s": ("i/o", "", "WriteThroughputInBytesPerSecond"),
    "network_received_bytes_per_s": ("network", "Platform", "ReceiveBytesPerSecond"),
    "network_sent_bytes_per_s": ("network", "Platform", "TransmitBytesPerSecond"),
}
COLUMNS = [
    "time", "host", "core_percent", "core_io_wait_percent", "memory_used_bytes", "memory_limit_bytes",
    "gpu_index", "gpu_percent", "gpu_memory_used_bytes", "gpu_memory_total_bytes", *_RATES,
]  # fmt: skip


class Metric(NamedTuple):
    type: str
    dimension: str
    name: str
    node: str
    times: Ints  # Ascending, in microseconds since 1970.
    values: Floats

    @property
    def is_percent(self) -> bool:
        return self.type in ("cpu", "gpu", "memory")


def metrics_of(usage: Usage, node: str) -> Iterator[Metric]:
    times = micros(usage["time"])
    for names, values in _series(usage):
        known = np.isfinite(values)
        if known.any():
            yield Metric(*names, node, times if known.all() else times[known], np.round(values[known], 2))


def _series(usage: Usage) -> Iterator[tuple[tuple[str, str, str], Floats]]:
    grids = (
        ("cpu", CPU, usage.by_core("core_percent")),
        ("cpu", IO_WAIT, usage.by_core("core_io_wait_percent")),
        ("gpu", GPU, usage.gpu_percent),
        ("gpu", GPU_MEMORY, usage.gpu_memory_percent),
    )
    for kind, dimension, grid in grids:
        for number, values in enumerate(np.ascontiguousarray(grid.T)):
            yield (kind, dimension, f"{kind}{number}"), values
    yield ("memory", "", "MemoryUsedPercent"), percent_of(usage["memory_used_bytes"], usage["memory_limit_bytes"])
    for column, names in _RATES.items():
        yield names, usage[column]
