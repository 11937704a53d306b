"""NVIDIA GPUs, through NVML. It never initialises CUDA, and a figure that it cannot give is NaN, never 0."""

from __future__ import annotations

import contextlib
import math
import os
from typing import Any

import pynvml


class Gpus:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.absence: str | None = None  # Why there are no figures.
        self._handles: dict[int, Any] = {}
        try:
            pynvml.nvmlInit()
            handles, uuids = {}, {}
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):  # One that is lost, or that we may not open.
                    handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
                    uuids[index] = pynvml.nvmlDeviceGetUUID(handles[index])
            self._handles = {index: handles[index] for index in _visible(uuids)}
            self.names = {index: pynvml.nvmlDeviceGetName(handle) for index, handle in self._handles.items()}
        except pynvml.NVMLError as error:
            self.absence = f"no NVIDIA driver answered ({error})"
        else:
            self.absence = None if self._handles else "no GPU is visible to the job"

    def read(self) -> dict[str, Any]:
        """The GPU columns of a system row."""
        if not self._handles:
            return {}
        busy, used, total = ([math.nan] * len(self._handles) for _ in range(3))
        for place, handle in enumerate(self._handles.values()):
            with contextlib.suppress(pynvml.NVMLError):  # A GPU that is split by MIG has no such figure.
                busy[place] = float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
            with contextlib.suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                used[place], total[place] = float(memory.used), float(memory.total)
        return {
            "gpu_index": list(self._handles),
            "gpu_percent": busy,
            "gpu_memory_used_bytes": used,
            "gpu_memory_total_bytes": total,
        }


def _visible(uuids: dict[int, str]) -> list[int]:
    """NVML lists every GPU of the machine, so apply CUDA_VISIBLE_DEVICES as CUDA does: up to its first bad entry."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(uuids)
    visible = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            index
            for number, (index, uuid) in enumerate(uuids.items())  # CUDA numbers only those that it can open.
            if entry == str(number) or (len(entry) > 4 and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        visible += matches
    return visible
