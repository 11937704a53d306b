"""All that differs between CUDA, ROCm, XPU and MPS. No call here waits for the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Accelerator:
    def __init__(self, device: torch.device) -> None:
        self.type = device.type
        self._device = device
        self._module = getattr(torch, device.type)
        self._pool: list[Any] = []

    def mark(self) -> Any:
        """An event behind all the work that is now queued. Hand it to `release` when done with it."""
        event = self._pool.pop() if self._pool else self._module.Event(enable_timing=True)
        if self._device.type == "mps":
            event.record()
        else:
            event.record(self._module.current_stream(self._device))
        return event

    def release(self, event: Any) -> None:
        self._pool.append(event)

    def to_host(self, tensor: Tensor) -> Tensor:
        """Start a copy. It holds the values that the tensor has now, once a later mark is reached."""
        return tensor.to("cpu", non_blocking=True)

    def memory_bytes(self) -> float:
        if self._device.type == "mps":
            return float(self._module.current_allocated_memory())
        return float(self._module.memory_allocated(self._device))
