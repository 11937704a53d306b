"""Samples the machine, and the job's share of it."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from typing import Any

import psutil

from stepscope.format.layout import RunFolder
from stepscope.format.rows import SystemRow
from stepscope.probe.faults import Faults, contained
from stepscope.supervisor.cgroup import Cgroup
from stepscope.supervisor.gpus import Gpus

_TREE_SECONDS = 2.0  # Finding a process's children means reading every process of the machine.
_MEMORY_SHARE = 0.005  # Of a core.


class System:
    """Each group of figures is read on its own, so one that fails leaves the others."""

    def __init__(self, folder: RunFolder, job_pid: int, faults: Faults) -> None:
        self.faults = faults
        self.gpus: Gpus | None = None
        self._folder = folder
        self._job_pid = job_pid
        self._host = socket.gethostname()
        self._cgroup: Cgroup | None = None
        self._counters: dict[str, tuple[float, float]] = {}
        self._cores: list[Any] = []
        self._tree: list[psutil.Process] = []
        self._tree_read = -_TREE_SECONDS
        self._cpu_seconds: dict[int, float] = {}
        self._job_seconds = 0.0
        self._next_memory = 0.0

    def sample(self) -> SystemRow:
        columns: dict[str, Any] = {}
        for read in (self._cpu, self._memory, self._job, self._disk, self._network, self._gpu):
            columns.update(read() or {})
        return SystemRow(time.time(), self._host, **columns)

    def _rate(self, counter: str, total: float) -> float | None:
        now = time.monotonic()
        before, self._counters[counter] = self._counters.get(counter), (now, total)
        if before is None or total < before[1] or now <= before[0]:
            return None
        return round((total - before[1]) / (now - before[0]), 2)

    def _limits(self) -> Cgroup:
        self._cgroup = self._cgroup or Cgroup()
        return self._cgroup

    @contained("CPU use")
    def _cpu(self) -> dict[str, Any]:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        columns: dict[str, Any] = {"cpu_limit": float(min(usable, self._limits().cpu_limit() or usable))}
        before, self._cores = self._cores, psutil.cpu_times(percpu=True)
        spent = [_difference(now, then) for now, then in zip(self._cores, before, strict=False)]
        if spent and all(total > 0 for total, _, _ in spent):
            cores = [round(100 * (1 - (idle + waiting) / total), 1) for total, idle, waiting in spent]
            columns |= {"core_percent": cores, "cpu_percent": round(sum(cores) / len(cores), 1)}
            if hasattr(before[0], "iowait"):
                columns["io_wait_percent"] = round(100 * sum(s[2] / s[0] for s in spent) / len(spent), 1)
        return columns

    @contained("memory use")
    def _memory(self) -> dict[str, Any]:
        machine, group = psutil.virtual_memory(), self._limits().memory()
        used, limit = (
            group if group and group[1] < machine.total else (machine.total - machine.available, machine.total)
        )
        return {"memory_used_bytes": float(used), "memory_limit_bytes": float(limit)}

    @contained("the job's share of the machine")
    def _job(self) -> dict[str, Any]:
        if time.monotonic() - self._tree_read >= _TREE_SECONDS:
            self._tree_read = time.monotonic()
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._job_pid)
                self._tree = [p for p in (root, *root.children(recursive=True)) if p.pid != os.getpid()]
        seconds = {}
        for process in self._tree:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                seconds[process.pid] = times.user + times.system
        self._job_seconds += sum(max(now - self._cpu_seconds.get(pid, now), 0) for pid, now in seconds.items())
        self._cpu_seconds = seconds
        if not seconds:
            return {}
        return {"job_cpu_cores": self._rate("job", self._job_seconds), "job_memory_bytes": self._job_memory()}

    def _job_memory(self) -> float | None:
        """Forked workers share most of their pages. Counting those once is dear, so it is done less often."""
        started, total = time.monotonic(), 0
        if started < self._next_memory:
            return None
        for process in self._tree:
            with contextlib.suppress(psutil.Error):
                memory: Any = process.memory_full_info() if len(self._tree) > 1 else process.memory_info()
                total += getattr(memory, "pss", memory.rss)
        self._next_memory = started + min((time.monotonic() - started) / _MEMORY_SHARE, 60)
        return float(total) or None

    @contained("disk use")
    def _disk(self) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            columns["disk_free_bytes"] = float(psutil.disk_usage(str(self._folder.path)).free)
        with contextlib.suppress(OSError, NotImplementedError):  # Some sandboxes have no disk counters.
            if counters := psutil.disk_io_counters():
                columns["disk_read_bytes_per_s"] = self._rate("read", counters.read_bytes)
                columns["disk_write_bytes_per_s"] = self._rate("write", counters.write_bytes)
        return columns

    @contained("network use")
    def _network(self) -> dict[str, Any]:
        cards = [card for name, card in psutil.net_io_counters(pernic=True).items() if name not in ("lo", "lo0")]
        return {
            "network_received_bytes_per_s": self._rate("received", sum(card.bytes_recv for card in cards)),
            "network_sent_bytes_per_s": self._rate("sent", sum(card.bytes_sent for card in cards)),
        }

    @contained("GPU use")
    def _gpu(self) -> dict[str, Any]:
        self.gpus = self.gpus or Gpus()
        return self.gpus.read()


def _difference(now: Any, then: Any) -> tuple[float, float, float]:
    """A core's total, idle and I/O wait time between two readings. Guest time is part of user time already."""
    spent = {name: max(a - b, 0) for name, a, b in zip(now._fields, now, then, strict=True) if "guest" not in name}
    return sum(spent.values()), spent["idle"], spent.get("iowait", 0.0)
