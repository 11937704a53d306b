"""A made-up accelerator: CPU tensors take the probe's asynchronous path, on a device that runs behind the host."""

import collections
import time

import torch

from stepscope.probe.torch import courier, updates
from stepscope.probe.torch.tensors import readable


class Device:
    """Until the device gets to a copy, the host's buffer holds garbage."""

    def __init__(self):
        self.calls = collections.Counter()
        self.busy_until = 0.0
        self.copies = collections.deque()

    def queue_work(self, seconds):
        self.busy_until = max(self.busy_until, time.perf_counter()) + seconds

    def Event(self, enable_timing):
        self.calls["new event"] += 1
        return Event(self)

    def current_stream(self, device):
        return None

    def memory_allocated(self, device):
        return 12345


class Event:
    def __init__(self, device):
        self.device = device

    def record(self, stream):
        self.reached = max(self.device.busy_until, time.perf_counter())
        self.copies, self.device.copies = self.device.copies, collections.deque()

    def query(self):
        if time.perf_counter() < self.reached:
            return False
        while self.copies:
            host, values = self.copies.popleft()
            host.copy_(values)
        return True

    def synchronize(self):
        self.device.calls["wait"] += 1
        time.sleep(max(self.reached - time.perf_counter(), 0))

    def elapsed_time(self, later):
        assert time.perf_counter() >= later.reached
        return 1e3 * (later.reached - self.reached)


def simulate_accelerator(monkeypatch):
    device = Device()

    class Simulated(courier.Accelerator):
        def __init__(self, torch_device):
            super().__init__(torch_device)
            self._module = device

        def to_host(self, tensor):
            device.calls["copy"] += 1
            host = torch.full_like(tensor, 77)
            device.copies.append((host, tensor.clone()))
            return host

    monkeypatch.setattr(courier, "Accelerator", Simulated)
    monkeypatch.setattr(courier.Courier, "is_direct", lambda self, tensor: False)
    monkeypatch.setattr(updates, "single", readable)
    return device
