"""In a container, the limits are the container's."""

import os
from pathlib import Path

import pytest
from support.commands import write

from stepscope.format.layout import RunFolder
from stepscope.probe.faults import Faults
from stepscope.supervisor import system
from stepscope.supervisor.cgroup import Cgroup

V1 = "5:cpu,cpuacct:/pod/job\n4:memory:/pod/job\n1:name=systemd:/pod/job"
V2 = "0::/pod/job"


def cgroup(membership, files):
    for name, content in files.items():
        write(f"cgroup/{name}", f"{content}\n")
    return Cgroup(Path("cgroup").absolute(), Path(write("membership", membership)))


def quota_v1(group, microseconds):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": microseconds, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}


CPU_CASES = {
    "a fraction": (V2, {"pod/job/cpu.max": "150000 100000"}, 1.5),
    "no quota": (V2, {"pod/job/cpu.max": "max 100000"}, None),
    "a tighter parent": (V2, {"pod/job/cpu.max": "400000 100000", "pod/cpu.max": "25000 50000"}, 0.5),
    "only the container's own group is mounted": (V2, {"cpu.max": "200000 100000"}, 2),
    "a fraction in v1": (V1, quota_v1("pod/job", 250000), 2.5),
    "no quota in v1": (V1, quota_v1("pod/job", -1), None),
    "a parent's quota in v1": (V1, quota_v1("pod/job", -1) | quota_v1("pod", 50000), 0.5),
    "both versions at once": (f"{V1}\n0::/", quota_v1(".", 300000), 3),
    "no groups": ("", {}, None),
}


@pytest.mark.parametrize("case", CPU_CASES)
def test_the_cpu_limit_is_the_tightest_quota(case):
    membership, files, cores = CPU_CASES[case]
    assert cgroup(membership, files).cpu_limit() == cores


MEMORY_CASES = {
    "page cache": (
        V2,
        {
            "pod/job/memory.max": 1000,
            "pod/job/memory.current": 900,
            "pod/job/memory.stat": "anon 250\nshmem 50\nfile 650\nactive_file 200\ninactive_file 400",
        },
        (300, 1000),
    ),
    "no limit": (V2, {"pod/job/memory.max": "max", "pod/job/memory.current": 900}, None),
    "a tighter parent": (
        V2,
        {"pod/job/memory.max": 5000, "pod/job/memory.current": 100, "pod/memory.max": 2000, "pod/memory.current": 700},
        (700, 2000),
    ),
    "page cache of the whole tree in v1": (
        V1,
        {
            "memory/memory.limit_in_bytes": 1000,
            "memory/memory.usage_in_bytes": 900,
            "memory/memory.stat": "inactive_file 1\nactive_file 1\ntotal_inactive_file 400\ntotal_active_file 100",
        },
        (400, 1000),
    ),
    "no limit in v1": (
        V1,
        {"memory/memory.limit_in_bytes": 9223372036854771712, "memory/memory.usage_in_bytes": 900},
        None,
    ),
}


@pytest.mark.parametrize("case", MEMORY_CASES)
def test_memory_is_measured_against_the_tightest_limit_without_page_cache(case):
    membership, files, used_and_limit = MEMORY_CASES[case]
    assert cgroup(membership, files).memory() == used_and_limit


def sample_within(limits, monkeypatch):
    monkeypatch.setattr(system, "Cgroup", lambda: limits)
    return system.System(RunFolder("."), os.getpid(), Faults(RunFolder("."))).sample()


def test_a_sample_has_the_containers_limits(monkeypatch):
    row = sample_within(cgroup(V2, {"cpu.max": "50000 100000", "memory.max": 1000, "memory.current": 10}), monkeypatch)
    assert (row.cpu_limit, row.memory_used_bytes, row.memory_limit_bytes) == (0.5, 10, 1000)


def test_limits_beyond_the_machine_give_way_to_the_machines(monkeypatch):
    files = {"cpu.max": "900000000 100000", "memory.max": 1 << 55, "memory.current": 10}
    row = sample_within(cgroup(V2, files), monkeypatch)
    assert row.cpu_limit <= os.cpu_count()
    assert row.memory_limit_bytes == system.psutil.virtual_memory().total
