"""A fault beside the training costs one feature and one warning."""

import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import rows
from support.commands import stepscope, wait_until, warnings_in, write
from support.jobs import TINY_TRAINING, Job, records

from stepscope import open as open_run
from stepscope.format.layout import RunFolder
from stepscope.probe import companion
from stepscope.probe.faults import Faults, contained
from stepscope.supervisor import live
from stepscope.supervisor.live import Live
from stepscope.supervisor.system import System

WAITING = """
    import os, sys, time
    import stepscope
    while not os.path.exists("enough"):
        time.sleep(0.02)
    stepscope.log(finished=1)
    sys.exit(3)
"""


def contained_methods(kind):
    return [name for name, method in vars(kind).items() if hasattr(method, "feature")]


def injected(*args):
    raise RuntimeError("injected")


def inject(monkeypatch, kind, name):
    feature = getattr(kind, name).feature
    monkeypatch.setattr(kind, name, contained(feature)(injected))
    return feature


def in_the_monitor(source):
    """An environment in which the monitor, and no other process, runs `source` first."""
    write("site/sitecustomize.py", "import sys\nif 'stepscope.supervisor.monitor' in sys.orig_argv: import sabotage")
    write("site/sabotage.py", source)
    return {"PYTHONPATH": os.path.abspath("site")}


@pytest.mark.parametrize("name", contained_methods(System))
def test_a_sampler_that_fails_leaves_the_others(name, monkeypatch, capsys):
    folder = RunFolder(".")
    feature = inject(monkeypatch, System, name)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        job.stdin.write(b"?")
        job.stdout.read(1)  # Until it runs, it has no memory to measure.
        system = System(folder, job.pid, Faults(folder))
        first, _ = system.sample(), system.sample()

    assert warnings_in(capsys.readouterr().err) == [
        f"stepscope: switched off {feature} (RuntimeError: injected). Training goes on."
    ]
    columns = {"_cpu": "cpu_limit", "_memory": "memory_used_bytes", "_job": "job_memory_bytes"}
    for sampler, column in {**columns, "_disk": "disk_free_bytes"}.items():
        assert (getattr(first, column) is None) == (sampler == name)


@pytest.mark.parametrize("polls", [0, 2], ids=["at the end", "while running"])
@pytest.mark.parametrize("name", contained_methods(Live))
def test_a_fault_in_following_the_run_leaves_its_findings_and_its_report(name, polls, monkeypatch, capsys):
    folder = rows.stored_run("run", rows.steps([1.0, 0.9, float("nan"), float("nan")]))
    monkeypatch.setattr(live, "SEAL_SECONDS", -1)
    monkeypatch.setattr(live.Watchdog, "seconds_to_look", lambda self: 0)
    feature = inject(monkeypatch, Live, name)
    sampler = SimpleNamespace(use=lambda settings: None, note=lambda *event: None)
    follower = Live(folder, folder.read_manifest(), 0, os.getpid(), Faults(folder), sampler)
    for _ in range(polls):
        follower.poll()
    follower.conclude()

    told = capsys.readouterr().err
    reached = bool(polls) or name in ("_obey", "_seal")
    assert len(warnings_in(told)) == reached
    assert (f"{feature} (failed)" in told) == reached
    assert ("RuntimeError: injected" in folder.report.read_text()) == reached
    assert "non_finite" in folder.findings.read_text()
    assert len(open_run("run").steps()) == 4


def test_with_every_sampler_failing_the_script_ends_as_it_would_and_the_report_names_them():
    environment = in_the_monitor(
        """
        from stepscope.probe.faults import contained
        from stepscope.supervisor.system import System

        for name, method in list(vars(System).items()):
            if hasattr(method, "feature"):
                setattr(System, name, contained(method.feature)(lambda self: 1 / 0))
        """
    )
    done = stepscope("run", "--out", "run", write("train.py", "raise SystemExit(3)"), env=environment)
    features = [getattr(System, name).feature for name in contained_methods(System)]
    assert (done.returncode, len(warnings_in(done.stderr))) == (3, len(features))
    report = Path("run/report.html").read_text().replace("&#39;", "'")
    assert [feature for feature in features if feature not in report] == []


def test_a_monitor_that_cannot_start_leaves_the_script_alone_and_says_how_to_get_the_report():
    Path("enough").touch()
    done = stepscope("run", "--out", "run", write("train.py", WAITING), env=in_the_monitor("import os; os._exit(1)"))
    assert done.returncode == 3
    assert warnings_in(done.stderr)[-1] == "stepscope: the report is not ready. `stepscope report run` writes it."
    assert list(open_run("run").scalars()["name"]) == ["finished"]


def test_training_goes_on_when_the_monitor_is_killed_and_still_gets_its_report():
    with Job(write("train.py", WAITING)) as job:
        wait_until(lambda: records("run", "monitor"))
        job.monitor.kill()
        wait_until(lambda: warnings_in(job.stderr))
        Path("enough").touch()
        assert job.wait() == 3
    (warning,) = warnings_in(job.stderr)
    assert "the monitor died" in warning
    assert "exited with code 3" in Path("run/report.html").read_text()
    assert list(open_run("run").scalars()["name"]) == ["finished"]


def test_a_fault_after_a_fork_harms_neither_child_nor_parent():
    source = """
import multiprocessing
from stepscope.probe import session

def train():
    for _ in range(3):
        step()

train()
session.Recorder = None  # What restart_in_child calls first.
for _ in range(2):
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    print(child.exitcode)
train()
"""
    done = stepscope("run", "--out", "run", write("train.py", TINY_TRAINING + source))
    assert (done.returncode, done.stdout) == (0, "0\n0\n")
    (warning,) = warnings_in(done.stderr)
    assert "forked processes" in warning
    assert list(open_run("run").steps()["step"]) == list(range(6))


def test_a_stuck_writer_does_not_keep_the_script_from_ending():
    write(
        "train.py",
        """
        import sys, threading
        import stepscope
        from stepscope.probe.writer import Writer

        stuck = threading.Event()
        Writer._append = lambda self, rows: (stuck.set(), threading.Event().wait())
        stepscope.log(first=1)
        stuck.wait()
        for number in range(30_000):
            stepscope.log(more=number)
        sys.exit(3)
        """,
    )
    done = stepscope("run", "--out", "run", "train.py")
    assert done.returncode == 3
    assert warnings_in(done.stderr) == [
        "stepscope: the disk under run does not answer, so the end of the run is missing."
    ]
    assert "exited with code 3" in Path("run/report.html").read_text()


def test_a_stuck_monitor_does_not_keep_its_parent_from_ending(monkeypatch, capfd):
    folder = rows.stored_run("run")
    monkeypatch.setattr(companion, "FINISH_SECONDS", 0.1)
    monitor = companion.Companion(folder, folder.read_manifest(), 0, os.getpid())
    monitor._process.send_signal(signal.SIGSTOP)
    try:
        monitor.finish()
    finally:
        monitor._process.kill()
        monitor._process.wait()
    assert "the report is not ready" in capfd.readouterr().err
