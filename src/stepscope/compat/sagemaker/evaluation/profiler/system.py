"""Rules on the system samples."""

from __future__ import annotations

import collections
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.compat.sagemaker.evaluation.profiler.base import PATIENCE, Datapoint, OnSystem
from stepscope.compat.sagemaker.evaluation.profiler.figures import Distribution, box
from stepscope.rules import parameter

_LONGEST_WINDOW = 1e6
_LISTED_BOTTLENECKS = 10_000
_WORKLOAD_BINS = 49

_ByNode = dict[str, dict[str, Any]]


class _Windows:
    """The latest values of each resource of each node."""

    def __init__(self, length: float) -> None:
        self._length = math.ceil(length)
        self.by_node: dict[str, dict[str, collections.deque[float]]] = collections.defaultdict(dict)

    def add(self, node: str, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.by_node[node].setdefault(name, collections.deque(maxlen=self._length)).append(value)


@dataclass
class _WithBoxes(OnSystem):
    """Its details are the box plots of its latest violations."""

    def start(self) -> None:
        super().start()
        self._boxes: _ByNode = {}
        self._last_time = 0.0

    def violate(self, node: str, boxes: dict[str, dict[str, float]], message: str) -> None:
        self._boxes.setdefault(node, {}).update(boxes)
        self.violations, self._last_time = self.violations + 1, self.time
        self.trigger(message)

    def details(self) -> dict[str, Any]:
        return {**self._boxes, "last_timestamp": round(self._last_time * 1e6)} if self._boxes else {}


@dataclass
class BatchSize(_WithBoxes):
    cpu_threshold_p95: float = parameter(70.0, "the 95th percentile of the CPU's use is under this", most=100)
    gpu_threshold_p95: float = parameter(70.0, "and that of a GPU's", most=100)
    gpu_memory_threshold_p95: float = parameter(70.0, "and that of its memory", most=100)
    patience: float = parameter(1000.0, PATIENCE)
    window: float = parameter(500.0, "the latest samples that are judged", least=1, most=_LONGEST_WINDOW)

    def start(self) -> None:
        super().start()
        self._windows = _Windows(self.window)

    def take(self, point: Datapoint) -> None:
        memory = {f"{gpu}_memory": percent for gpu, percent in point.gpu_memory.items()}
        self._windows.add(point.node, {"cpu": point.row["cpu_percent"], **point.gpus, **memory})

    def scan(self) -> None:
        for node, windows in self._windows.by_node.items():
            for gpu in (name for name in windows if f"{name}_memory" in windows):
                self.has_looked = True
                boxes = {name: box(windows[name]) for name in ("cpu", gpu, f"{gpu}_memory")}
                limits = self.cpu_threshold_p95, self.gpu_threshold_p95, self.gpu_memory_threshold_p95
                if all(each["p95"] < limit for each, limit in zip(boxes.values(), limits)):
                    self.violate(node, boxes, f"The CPU, {gpu} and its memory are all underused.")


@dataclass
class LowGPUUtilization(_WithBoxes):
    threshold_p95: float = parameter(70.0, "the least 95th percentile of a GPU's use", most=100)
    threshold_p5: float = parameter(10.0, "and the least 5th", most=100)
    window: float = parameter(500.0, "the latest samples that are judged", least=1, most=_LONGEST_WINDOW)
    patience: float = parameter(1000.0, PATIENCE)

    def start(self) -> None:
        super().start()
        self._windows = _Windows(self.window)

    def take(self, point: Datapoint) -> None:
        self._windows.add(point.node, point.gpus)

    def scan(self) -> None:
        for node, windows in self._windows.by_node.items():
            for gpu, window in windows.items():
                self.has_looked, figures = True, box(window)
                most, high, low = figures.pop("max"), figures["p95"], figures.pop("p05")
                if high < self.threshold_p95 or low < self.threshold_p5:
                    boxes = {gpu: {"gpu_max": most, "gpu_95": high, "gpu_5": low, **figures}}
                    self.violate(node, boxes, f"The use of {gpu} is mostly from {low:.0f}% to {high:.0f}%.")


@dataclass
class GPUMemoryIncrease(_WithBoxes):
    increase: float = parameter(5.0, "percentage points from one window's mean to the next")
    patience: float = parameter(1000.0, PATIENCE)
    window: float = parameter(10.0, "samples in a window", least=1, most=_LONGEST_WINDOW)

    def start(self) -> None:
        super().start()
        self._length = math.ceil(self.window)
        self._windows = _Windows(2 * self._length)

    def take(self, point: Datapoint) -> None:
        self._windows.add(point.node, point.gpu_memory)
        for gpu, window in self._windows.by_node[point.node].items():
            if len(window) == window.maxlen:
                earlier, lately = np.reshape(window, (2, -1))
                if self.datapoints >= self.patience:
                    self._judge(point.node, gpu, float(lately.mean() - earlier.mean()), lately)
                for _ in range(self._length):
                    window.popleft()

    def _judge(self, node: str, gpu: str, increase: float, lately: NDArray[np.float64]) -> None:
        self.has_looked = True
        if increase > self.increase:
            figures = box(lately)
            boxes = {gpu: {"increase": increase, "gpu_max": figures.pop("max"), **figures}}
            self.violate(node, boxes, f"The memory in use on {gpu} rose by {increase:.0f} percentage points.")


@dataclass
class _Bottleneck(OnSystem):
    threshold: float = parameter(50.0, "percent of the samples", most=100)
    gpu_threshold: float = parameter(10.0, "a GPU that is less busy is waiting", most=100)
    patience: float = parameter(1000.0, PATIENCE)

    def start(self) -> None:
        super().start()
        self._low = 0
        self._has_gpus = False
        self._latest: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=_LISTED_BOTTLENECKS)

    def cores_at_fault(self, row: dict[str, Any]) -> int:
        raise NotImplementedError

    def take(self, point: Datapoint) -> None:
        self._has_gpus |= bool(point.gpus)
        if waiting := sum(percent < self.gpu_threshold for percent in point.gpus.values()):
            self._low += 1
            if cores := self.cores_at_fault(point.row):
                self.violations += 1
                self._latest.append((point.time, waiting, cores))

    def scan(self) -> None:
        self.has_looked = self._has_gpus
        if 100 * self.violations > self.threshold * self.datapoints:
            self.trigger(f"It held up a GPU in {self.violations:,} of {self.datapoints:,} samples.")

    def details(self) -> dict[str, Any]:
        listed = {f"{time:.3f}": {"GPUs": gpus, "CPUs": cores} for time, gpus, cores in self._latest}
        return {"low_gpu_utilization": self._low, "bottlenecks": listed}


@dataclass
class CPUBottleneck(_Bottleneck):
    cpu_threshold: float = parameter(90.0, "a core that is busier is the limit", most=100)

    def cores_at_fault(self, row: dict[str, Any]) -> int:
        return sum(percent > self.cpu_threshold for percent in row["core_percent"] or ())


@dataclass
class IOBottleneck(_Bottleneck):
    io_threshold: float = parameter(50.0, "a core that waits more for I/O is the limit", most=100)

    def cores_at_fault(self, row: dict[str, Any]) -> int:
        return sum(percent > self.io_threshold for percent in row["core_io_wait_percent"] or ())


@dataclass
class LoadBalancing(OnSystem):
    needs = "{patience:,.0f} system samples of two GPUs"

    threshold: float = parameter(0.5, "the distance between two GPUs' histograms of use", most=100)
    patience: float = parameter(1000.0, PATIENCE)

    def start(self) -> None:
        super().start()
        self._workloads: dict[str, dict[str, list[int]]] = {}
        self._distances: _ByNode = {}

    def take(self, point: Datapoint) -> None:
        for gpu, percent in point.gpus.items():
            counts = self._workloads.setdefault(point.node, {}).setdefault(gpu, [0] * _WORKLOAD_BINS)
            counts[min(int(percent / 100 * _WORKLOAD_BINS), _WORKLOAD_BINS - 1)] += 1

    def scan(self) -> None:
        for node, workloads in self._workloads.items():
            below = {gpu: np.cumsum(counts)[:-1] / sum(counts) for gpu, counts in workloads.items()}
            for one, other in itertools.combinations(below, 2):
                self.has_looked = True
                # The earth mover's distance. Bin by bin, a steady 90% and a steady 93% would have nothing in common.
                if (distance := float(np.abs(below[one] - below[other]).mean())) > self.threshold:
                    self._distances.setdefault(node, {}).setdefault(one, {})[other] = distance
                    self.violations += 1
                    self.trigger(f"The loads of {one} and {other} differ by {distance:.0%} of a GPU.")

    def details(self) -> dict[str, Any]:
        return {
            node: {"workloads": workloads, **({"distances": self._distances[node]} if node in self._distances else {})}
            for node, workloads in self._workloads.items()
        }


@dataclass
class OverallSystemUsage(OnSystem):
    needs = "system samples"

    def start(self) -> None:
        super().start()
        self._metrics: dict[str, dict[str, Distribution]] = collections.defaultdict(dict)

    def take(self, point: Datapoint) -> None:
        self.has_looked, row = True, point.row
        used, limit, received = row["memory_used_bytes"], row["memory_limit_bytes"], row["network_received_bytes_per_s"]
        metrics = {
            "CPU": [row["cpu_percent"]],
            "GPU": list(point.gpus.values()),
            "CPU memory": [100 * used / limit] if used and limit else [],
            "GPU memory": list(point.gpu_memory.values()),
            "I/O": [] if row["io_wait_percent"] is None else [row["io_wait_percent"]],
            "Network": [] if received is None else [received + (row["network_sent_bytes_per_s"] or 0)],
        }
        for metric, values in metrics.items():
            if values:
                self._metrics[metric].setdefault(point.node, Distribution()).extend([sum(values) / len(values)])

    def details(self) -> dict[str, Any]:
        return {
            metric: {node: each.summary() for node, each in nodes.items()} for metric, nodes in self._metrics.items()
        }
