"""Brings values to the host. From an accelerator they come in one asynchronous copy, which is polled."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepscope.probe.values import Array, Later, Number

_IN_FLIGHT_LIMIT = 256


class _Parcel(NamedTuple):
    event: Any
    host: Tensor
    places: list[tuple[Later, int]]


class Courier:
    def __init__(self) -> None:
        self.device: torch.device | None = None  # The accelerator that values last came from.
        self._waiting: list[tuple[Later, Tensor]] = []
        self._in_flight: collections.deque[_Parcel | Callable[[], object]] = collections.deque()

    def is_direct(self, tensor: Tensor) -> bool:
        """Whether reading this tensor makes nobody wait."""
        return tensor.is_cpu

    def number(self, tensor: Tensor) -> Number:
        """The value that a tensor of one element has now. The script may change the tensor afterwards."""
        if self.is_direct(tensor):
            return float(tensor.item())
        return self._order(tensor.reshape(1).to(_carrier(tensor), copy=True))

    def array(self, tensor: Tensor) -> Array:
        """The values of a flat tensor, which must be our own."""
        tensor = tensor.to(_carrier(tensor))
        return tensor.numpy() if self.is_direct(tensor) else self._order(tensor)

    def _order(self, tensor: Tensor) -> Later:
        place = Later()
        self._waiting.append((place, tensor))
        return place

    def send(self) -> None:
        """Start the copy of all that was asked for."""
        waiting, self._waiting = self._waiting, []
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[Later, Tensor]]] = {}
        for place, tensor in waiting:
            groups.setdefault((tensor.device, tensor.dtype), []).append((place, tensor))
        for (device, _), group in groups.items():
            self.device = device
            host = torch.cat([tensor for _, tensor in group]).to("cpu", non_blocking=True)
            places = [(place, tensor.numel()) for place, tensor in group]
            self._in_flight.append(_Parcel(self._mark(device), host, places))

    def _mark(self, device: torch.device) -> Any:
        """An event behind all the work that is now queued on the device."""
        module = getattr(torch, device.type)
        event = module.Event()
        event.record(*([] if device.type == "mps" else [module.current_stream(device)]))
        return event

    def when_delivered(self, action: Callable[[], object]) -> None:
        if not self._waiting and not self._in_flight:
            action()
            return
        self.send()
        self._in_flight.append(action)
        self.poll()

    def poll(self, until: Later | None = None, *, everything: bool = False) -> None:
        """Take in what has arrived. Wait only for `until`, or for `everything` at the end of the run."""
        queue = self._in_flight
        while queue:
            head = queue[0]
            if not isinstance(head, _Parcel):
                queue.popleft()
                head()
                continue
            if everything or len(queue) > _IN_FLIGHT_LIMIT or not (until is None or hasattr(until, "value")):
                head.event.synchronize()
            elif not head.event.query():
                return
            queue.popleft()
            values, start = head.host.numpy().copy(), 0  # A copy, so that the pinned buffer is reused.
            for place, size in head.places:
                place.value = values[start : start + size]
                start += size

    def memory_bytes(self) -> float | None:
        """What tensors hold on the accelerator, or else this process's resident memory."""
        if self.device is not None and self.device.type != "cpu":
            module = getattr(torch, self.device.type)
            if self.device.type == "mps":
                return float(module.current_allocated_memory())
            return float(module.memory_allocated(self.device))
        if sys.platform != "linux":
            return None
        try:
            with open("/proc/self/statm", "rb", buffering=0) as file:
                return float(int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        except OSError:  # Such as a script that has used up its file descriptors.
            return None


def _carrier(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32
