"""In a container, the limits are the container's."""

import os
import subprocess
from pathlib import Path

import pytest
from support.commands import write
from support.rows import fired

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


def sampler_within(limits, monkeypatch, pid=None):
    monkeypatch.setattr(system, "Cgroup", lambda: limits)
    monkeypatch.setattr(system, "SHORTEST_SECONDS", 0)
    return system.System(RunFolder("."), pid or os.getpid(), Faults(RunFolder(".")))


def test_a_sample_has_the_containers_limits(monkeypatch):
    row = sampler_within(
        cgroup(V2, {"cpu.max": "50000 100000", "memory.max": 1000, "memory.current": 10}), monkeypatch
    ).sample()
    assert (row.cpu_limit, row.memory_used_bytes, row.memory_limit_bytes) == (0.5, 10, 1000)


def test_limits_beyond_the_machine_give_way_to_the_machines(monkeypatch):
    files = {"cpu.max": "900000000 100000", "memory.max": 1 << 55, "memory.current": 10}
    row = sampler_within(cgroup(V2, files), monkeypatch).sample()
    assert row.cpu_limit <= os.cpu_count()
    assert row.memory_limit_bytes == system.psutil.virtual_memory().total


THROTTLING_CASES = {
    "v2": (V2, {"pod/job/cpu.max": "50000 100000"}, "pod/job/cpu.stat"),
    "a tighter parent": (V2, {"pod/job/cpu.max": "400000 100000", "pod/cpu.max": "50000 100000"}, "pod/cpu.stat"),
    "v1": (V1, quota_v1("pod/job", 50000), "cpu,cpuacct/pod/job/cpu.stat"),
}


@pytest.mark.parametrize("case", THROTTLING_CASES)
def test_throttling_is_the_share_of_the_periods_since_the_last_sample(case, monkeypatch):
    membership, files, counts = THROTTLING_CASES[case]
    sampler, shares = sampler_within(cgroup(membership, files), monkeypatch), []
    for periods, throttled in [(1000, 10), (1020, 25), (1020, 25)]:
        write(f"cgroup/{counts}", f"nr_periods {periods}\nnr_throttled {throttled}\nthrottled_usec 5\n")
        shares.append(sampler.sample().cpu_throttled_percent)
    assert shares == [None, 75, 0]


def test_without_a_quota_throttling_is_unknown(monkeypatch):
    files = {"pod/job/cpu.max": "max 100000", "pod/job/cpu.stat": "nr_periods 0\nnr_throttled 0"}
    sampler = sampler_within(cgroup(V2, files), monkeypatch)
    assert [sampler.sample().cpu_throttled_percent for _ in range(2)] == [None, None]


@pytest.mark.parametrize(
    ("membership", "counts"),
    [(V2, "pod/job/memory.events"), (V1, "memory/pod/job/memory.oom_control"), ("", "vmstat")],
    ids=["v2", "v1", "the machine"],
)
def test_the_sample_after_the_jobs_death_shows_its_kill_and_no_earlier_one(membership, counts, monkeypatch):
    monkeypatch.setattr(system, "MACHINE_COUNTERS", "cgroup/vmstat")
    limits = cgroup(membership, {"vmstat": "oom_kill 50", counts: "oom_kill_disable 0\noom_kill 3"})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        sampler = sampler_within(limits, monkeypatch, job.pid)
        assert sampler.sample().oom_kills == 0
    write(f"cgroup/{counts}", "oom_kill_disable 0\noom_kill 4")
    last = sampler.sample()
    assert (last.oom_kills, last.job_cpu_cores, last.job_threads) == (1, None, None)
    assert sampler_within(limits, monkeypatch, job.pid).sample().oom_kills is None


@pytest.mark.parametrize(
    ("kills", "findings"), [(1, [("out_of_memory", "error")]), (0, [])], ids=["the kernel", "kill -9"]
)
def test_a_killed_job_is_out_of_memory_only_if_the_kernel_counted_it(kills, findings, monkeypatch):
    files = {"memory.max": 10**8, "memory.current": 10**8 - 1, "memory.events": "oom_kill 0"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        sampler = sampler_within(cgroup(V2, files), monkeypatch, job.pid)
        first = sampler.sample()
        job.kill()
    write("cgroup/memory.events", f"oom_kill {kills}")
    assert fired([first, sampler.sample()]) == findings
