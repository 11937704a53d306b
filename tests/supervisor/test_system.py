"""The job's share of the machine, on real processes. Times are CPU times, which a busy machine does not change."""

import contextlib
import math
import os
import subprocess
import sys
import time

import psutil
import pytest
from support import commands
from support.commands import write

import stepscope
from stepscope.format.layout import Manifest, create_run
from stepscope.format.processes import ProcessRecord, _birth
from stepscope.format.settings import Settings
from stepscope.probe.faults import Faults
from stepscope.supervisor import kernel, system
from stepscope.supervisor.job import Job
from stepscope.supervisor.system import System

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the figures are those of Linux")

PRELUDE = """
import os, signal, sys, time

def pause():
    print(flush=True)
    sys.stdin.readline()

def burn(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass

def child(*actions):
    if not (pid := os.fork()):
        for action in actions:
            action()
        os._exit(0)
    return pid
"""


@pytest.fixture
def folder():
    return create_run("run", Manifest.new("train.py", ["python"], Settings()))


@contextlib.contextmanager
def script(source):
    """Yields the pid at the first `pause()`, and a function that lets the script go on to the next."""
    command = [sys.executable, "-S", "-c", PRELUDE + source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:

        def advance():
            process.stdin.write(b"\n")
            process.stdout.readline()

        process.stdout.readline()
        yield process.pid, advance


def cpu_seconds(folder, source, stretches):
    """What the job is charged for each stretch between two pauses."""
    with script(source) as (pid, advance):
        job, spent = Job(folder, pid), []
        job.update()
        for _ in range(stretches):
            before = job.cpu_seconds
            advance()
            job.update()
            spent.append(job.cpu_seconds - before)
    return spent


@pytest.mark.parametrize(
    ("source", "seconds"),
    [
        ("for _ in range(4): os.waitpid(child(lambda: burn(0.05)), 0)", [0.2]),
        ("os.waitpid(child(lambda: burn(0.2), pause, lambda: burn(0.1)), 0)", [0.2, 0.1]),
        ("os.waitpid(child(lambda: os.waitpid(child(lambda: burn(0.2), pause), 0)), 0)", [0.2, 0]),
        (
            "signal.signal(signal.SIGCHLD, signal.SIG_IGN); child(lambda: burn(0.2), pause)\n"
            "try: os.wait()\nexcept ChildProcessError: burn(0.1)",
            [0.2, 0.1],
        ),
    ],
    ids=["never seen", "seen, then ended", "ended with its parent", "never waited for"],
)
def test_a_short_lived_worker_counts_once(folder, source, seconds):
    assert cpu_seconds(folder, f"pause()\n{source}\npause()", len(seconds)) == pytest.approx(seconds, abs=0.05)


def test_a_childs_writes_count_once(folder):
    source = "save = lambda: os.write(os.open('data', os.O_CREAT | os.O_WRONLY), bytes(4_000_000))\n"
    with script(source + "pause(); os.waitpid(child(save, pause), 0); pause()") as (pid, advance):
        job = Job(folder, pid)
        for _ in range(2):
            advance()
            job.update()
        assert job.written_bytes == kernel.disk_traffic(pid)[1]


def test_pages_that_workers_share_count_once_and_each_process_has_its_name(folder):
    source = "data = b'x' * 50_000_000\nos.waitpid(child(lambda: os.waitpid(child(pause), 0)), 0)"
    with script(source) as (pid, _):
        job = Job(folder, pid)
        job.update()
        unnamed = job.listing()
        ProcessRecord("worker", "rank0", pid=pid, birth=_birth(pid)).claim(folder)
        named = job.listing()
        assert unnamed["process_name"] == [psutil.Process(pid).name()] * 3
    assert 50e6 < named["job_memory_bytes"] == sum(named["process_memory_bytes"]) < 75e6
    assert (named["process_pid"][0], named["process_name"]) == (pid, ["rank0", "rank0/child", "rank0/child"])
    assert 50e6 < job.child_resident_bytes < 75e6
    assert named["process_private_bytes"][0] > 50e6 and max(named["process_private_bytes"][1:]) < 10e6
    assert all(map(math.isnan, unnamed["process_cpu_cores"]))


def test_only_the_threads_that_want_a_core_count_as_runnable(folder, monkeypatch):
    monkeypatch.setattr("stepscope.supervisor.job.THREAD_SECONDS", 0)
    source = """
import hashlib, threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for work in [lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9), lambda: time.sleep(99)] * 4:
    threading.Thread(target=work, daemon=True).start()
pause(); burn(0.3); pause(); os._exit(0)
"""
    with script(source) as (pid, advance):
        job = Job(folder, pid)
        job.listing()
        advance()
        assert 3 < job.listing()["process_runnable_threads"][0] < 6.5


def test_the_cpu_limit_is_that_of_the_job_and_not_of_the_monitor(folder):
    with script("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); pause()") as (pid, _):
        assert System(folder, pid, Faults(folder)).sample().cpu_limit <= 1


def test_the_second_sample_has_every_figure_and_one_right_after_it_no_rates(folder, monkeypatch):
    monkeypatch.setattr(system, "_LISTING_SHARE", math.inf)
    sampler = System(folder, os.getpid(), Faults(folder))
    first = sampler.sample()
    time.sleep(0.1)
    second = sampler.sample()
    monkeypatch.setattr(system, "SHORTEST_SECONDS", 60)
    third = sampler.sample()

    unknown = {name for name, value in second._asdict().items() if value is None and not name.startswith("gpu_")}
    assert unknown <= {"child_resident_bytes", "cpu_throttled_percent", "disk_busy_percent"}
    for row in (first, third):
        assert (row.cpu_percent, row.job_cpu_cores, row.network_sent_bytes_per_s) == (None, None, None)
        assert row.memory_used_bytes > 0


def test_without_a_shared_memory_mount_its_use_is_unknown(folder, monkeypatch):
    monkeypatch.setattr(system, "SHARED_MEMORY", "absent")
    row = System(folder, os.getpid(), Faults(folder)).sample()
    assert (row.shared_memory_used_bytes, row.shared_memory_limit_bytes) == (None, None)


def test_a_volume_on_top_of_a_disk_does_not_double_the_traffic(tmp_path, monkeypatch):
    for name in ("nvme0n1", "dm-0"):
        write(f"block/{name}/stat", "9 0 100 5 7 0 200 6 0 1234 11")
    write("block/nvme0n1/device", "")
    monkeypatch.setattr(kernel, "BLOCK_DEVICES", tmp_path / "block")
    assert kernel.disks(kernel.disk_names()) == {"nvme0n1": (51200, 102400, 1234)}


def test_the_quick_reading_of_a_process_agrees_with_psutil():
    with script(
        "open('/proc/self/comm', 'w').write('a) (b'); os.waitpid(child(lambda: burn(0.03)), 0); pause()"
    ) as job:
        commands.wait_until(lambda: psutil.Process(job[0]).status() == psutil.STATUS_SLEEPING)
        quick, portable = kernel.usage(job[0]), kernel.portable_usage(job[0])
    # The kernel adds up resident pages lazily in one file, and exactly in the other.
    assert quick.resident_bytes == pytest.approx(portable.resident_bytes, rel=0.5)
    alike = {"birth": 0, "resident_bytes": 0}
    assert list(quick._replace(**alike)) == pytest.approx(list(portable._replace(**alike)), abs=0.011)
    assert (quick.name, kernel.usage(job[0]), kernel.portable_usage(job[0])) == ("a) (b", None, None)


@pytest.mark.parametrize("interval", [0.1, 60])
def test_a_program_that_is_no_training_is_sampled_at_any_interval_and_ends_at_once(interval):
    write("stepscope.toml", f"system_interval = {interval}")
    # The pipeline lasts until its first samples are written, however busy the machine is.
    waiting = "until grep -qs job_threads run/live/monitor*; do sleep 0.1; done; sleep 0.5"
    done = commands.stepscope("run", "--out", "run", "--", "sh", "-c", f"({waiting}) | cat")
    run = stepscope.open("run")
    samples = run.system()
    assert (done.returncode, run.findings, commands.warnings_in(done.stderr)) == (0, [], [])
    assert "Only system metrics were recorded." in done.stderr and "of memory" in done.stderr
    assert samples["time"].max() - samples["time"].min() < 55
    assert samples["cpu_percent"].notna().any()
    if interval == 60:
        assert len(samples) <= 3
    else:
        assert samples["job_cpu_cores"].notna().sum() >= 2 and samples["job_threads"].max() >= 3
