"""The limits that a container sets. The kernel's usual figures are those of the whole host."""

from __future__ import annotations

from pathlib import Path

_NO_LIMIT = 1 << 60  # Version 1 writes "no limit" as a huge number.


class Cgroup:
    def __init__(self, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> None:
        self._cpu: list[Path] = []
        self._memory: list[Path] = []
        for line in (_read(membership) or "").splitlines():
            _, controllers, path = line.split(":", 2)
            mount = root / controllers
            # Any ancestor may set the limit. A container sees its own group as the mount's root.
            own = mount / path.lstrip("/")
            groups = [group for group in (own, *own.parents) if group.is_relative_to(mount)]
            if not controllers or "cpu" in controllers.split(","):
                self._cpu += groups
            if not controllers or "memory" in controllers.split(","):
                self._memory += groups

    def cpu_limit(self) -> float | None:
        """The quota in cores, which may be a fraction."""
        limits = []
        for group in self._cpu:
            both = (
                _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
            )
            quota, period = both.split()
            if quota.isdecimal() and period.isdecimal():
                limits.append(int(quota) / int(period))
        return min(limits, default=None)

    def memory(self) -> tuple[int, int] | None:
        """The bytes in use, less the page cache that can be dropped, and the limit. None if there is no limit."""
        limits = []
        for group in self._memory:
            limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes") or ""
            if limit.isdecimal() and int(limit) < _NO_LIMIT:
                limits.append((int(limit), group))
        if not limits:
            return None
        size, group = min(limits)
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if used is None:
            return None
        counters = dict(line.split() for line in (_read(group / "memory.stat") or "").splitlines())
        cache = sum(
            int(counters.get(f"total_{name}", counters.get(name, 0))) for name in ("active_file", "inactive_file")
        )
        return int(used) - cache, size


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None
