"""The limits that a container sets. The kernel's usual figures are those of the whole host."""

from __future__ import annotations

from pathlib import Path

from stepscope.supervisor.kernel import counters, read

_NO_LIMIT = 1 << 60  # Version 1 writes "no limit" as a huge number.


class Cgroup:
    """The limits as they were when this was made, and the present use of them."""

    def __init__(self, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> None:
        cpu: list[Path] = []
        memory: list[Path] = []
        for line in (read(membership) or "").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and not {"cpu", "memory"} & set(controllers.split(",")):
                continue
            mount = root / controllers
            # Any ancestor may set the limit. A container sees its own group as the mount's root.
            own = mount / path.lstrip("/")
            groups = [group for group in (own, *own.parents) if group.is_relative_to(mount)]
            if not controllers or "cpu" in controllers.split(","):
                cpu += groups
            if not controllers or "memory" in controllers.split(","):
                memory += groups
        self._quota = min(((cores, group) for group in cpu if (cores := _quota(group))), default=None)
        self._room = min(((size, group) for group in memory if (size := _room(group))), default=None)
        # A kill is counted in the victim's own group, whichever limit caused it.
        files = (group / name for group in memory for name in ("memory.events", "memory.oom_control"))
        self._kills = next((file for file in files if "oom_kill" in counters(file)), None)

    def cpu_limit(self) -> float | None:
        """The quota in cores, which may be a fraction."""
        return None if self._quota is None else self._quota[0]

    def throttling(self) -> tuple[int, int] | None:
        """In how many periods the tightest quota ran out, and of how many. Idle periods are in neither."""
        found = {} if self._quota is None else counters(self._quota[1] / "cpu.stat")
        return (found["nr_throttled"], found["nr_periods"]) if "nr_throttled" in found else None

    def memory(self) -> tuple[int, int] | None:
        """The bytes in use, less the page cache that can be dropped, and the limit. None if there is no limit."""
        if self._room is None:
            return None
        size, group = self._room
        used = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
        if used is None:
            return None
        found = counters(group / "memory.stat")
        cache = sum(found.get(f"total_{name}", found.get(name, 0)) for name in ("active_file", "inactive_file"))
        return max(int(used) - cache, 0), size

    def oom_kills(self) -> int | None:
        """How many of the group's processes the kernel has ever killed for lack of memory."""
        return None if self._kills is None else counters(self._kills).get("oom_kill")


def _quota(group: Path) -> float | None:
    both = read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
    quota, period = both.split()
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else None


def _room(group: Path) -> int | None:
    limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes") or ""
    return int(limit) if limit.isdecimal() and int(limit) < _NO_LIMIT else None
