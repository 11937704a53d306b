"""NVIDIA GPUs, through NVML. It never initialises CUDA, and a figure that it cannot give is NaN, never 0."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from stepscope.supervisor import kernel
from stepscope.supervisor.gpu_visibility import Device, visible_devices

SLOW_SECONDS = 2.0

# The bits of nvml.h's clock event reasons, whose names vary by release. The others are idleness and settings.
_REASONS = {"power_cap": 0x4, "hardware_slowdown": 0x8, "thermal": 0x20 | 0x40, "power_brake": 0x80}


class Gpus:
    def __init__(self) -> None:
        self.absence: str | None = None  # Why there are no figures.
        self._devices: list[Device] = []
        self._slow: dict[str, list[float]] = {}
        self._slow_read = -math.inf
        try:
            pynvml.nvmlInit()
            self._devices = visible_devices()
        except pynvml.NVMLError as error:
            self.absence = f"no NVIDIA driver answered ({error})"
        else:
            self.absence = None if self._devices else "no GPU is visible to the job"
        self.names = {device.number: device.name for device in self._devices}
        self._top_clocks = {
            device.uuid: _figure(lambda d: pynvml.nvmlDeviceGetMaxClockInfo(d.card, pynvml.NVML_CLOCK_SM), device)
            for device in self._devices
        }

    def read(self, job_pids: Collection[int] = ()) -> dict[str, Any]:
        """The GPU columns of a system row."""
        if not self._devices:
            return {}
        if time.monotonic() - self._slow_read >= SLOW_SECONDS:
            self._slow_read = time.monotonic()
            self._slow = {
                "gpu_job_memory_bytes": self._each(lambda device: _job_memory(device, job_pids)),
                "gpu_power_limit_watts": self._each(lambda d: pynvml.nvmlDeviceGetEnforcedPowerLimit(d.card) / 1e3),
                "gpu_temperature_celsius": self._each(_temperature),
            }
        used, total = zip(*map(_memory, self._devices), strict=True)
        return self._slow | {
            "gpu_index": [device.number for device in self._devices],
            "gpu_uuid": [device.uuid for device in self._devices],
            # Of the driver's last period, of 1/6 to 1 second. A GPU that is split by MIG has no such figure.
            "gpu_percent": self._each(lambda device: pynvml.nvmlDeviceGetUtilizationRates(device.handle).gpu),
            "gpu_memory_used_bytes": list(used),
            "gpu_memory_total_bytes": list(total),
            "gpu_power_watts": self._each(lambda device: pynvml.nvmlDeviceGetPowerUsage(device.card) / 1e3),
            "gpu_clock_percent": self._each(self._clock),
            "gpu_throttle_reasons": list(map(_reasons, self._devices)),
        }

    def _each(self, read: Callable[[Device], float]) -> list[float]:
        return [_figure(read, device) for device in self._devices]

    def _clock(self, device: Device) -> float:
        clock: int = pynvml.nvmlDeviceGetClockInfo(device.card, pynvml.NVML_CLOCK_SM)
        return round(100 * clock / (self._top_clocks[device.uuid] or math.nan), 1)


def _figure(read: Callable[[Device], float], device: Device) -> float:
    try:
        return float(read(device))
    except pynvml.NVMLError:
        return math.nan


def _renamed(new: str, old: str, *arguments: Any) -> Any:
    """The driver, or the bindings, may know a function by only one of its names."""
    for name in (new, old):
        if hasattr(pynvml, name):
            with contextlib.suppress(pynvml.NVMLError_FunctionNotFound):
                return getattr(pynvml, name)(*arguments)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _temperature(device: Device) -> float:
    name = "nvmlDeviceGetTemperature"
    return float(_renamed(f"{name}V", name, device.card, pynvml.NVML_TEMPERATURE_GPU))


def _reasons(device: Device) -> str | None:
    try:
        bits = _renamed(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons", device.card
        )
    except pynvml.NVMLError as error:
        return "lost" if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else None
    return ",".join(reason for reason, mask in _REASONS.items() if bits & mask)


def _memory(device: Device) -> tuple[float, float]:
    """What is in use, and all that programs can have. Only version 2 tells the driver's reserve from use."""
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(device.handle, version=pynvml.nvmlMemory_v2)
        return float(memory.used), float(memory.total - memory.reserved)
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(device.handle)
        return float(memory.used), float(memory.total)
    return math.nan, math.nan


def _job_memory(device: Device, pids: Collection[int]) -> float:
    # Under the name without a version, a driver that lacks version 3 raises an error that is no NVMLError.
    name = "nvmlDeviceGetComputeRunningProcesses"
    processes = _renamed(f"{name}_v3", f"{name}_v2", device.handle)
    sizes = [process.usedGpuMemory for process in processes if process.pid in pids]
    # In a container the driver may give the host's pids, so there it means nothing that none is the job's.
    if None in sizes or not (sizes or (pids and kernel.has_host_pids())):
        return math.nan
    return float(sum(sizes))
