"""`stepscope run --detach`, `logs` and `stop`."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.commands import STEPSCOPE, stepscope, wait_until, write
from support.estimators import processes_of
from support.jobs import TINY_TRAINING, records

from stepscope.format.layout import RunFolder
from stepscope.jobs import control

# One child leaves the session, and one drops the environment.
FAMILY = """
import subprocess, sys, time
nap = [sys.executable, "-c", "import time; time.sleep(600)"]
children = [subprocess.Popen(nap, start_new_session=True), subprocess.Popen(nap, env={})]
print("ready", *(child.pid for child in children))
time.sleep(600)
"""
SAVING = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(0)))
print("ready", flush=True)
time.sleep(600)
"""


def detached(source, *options):
    done = stepscope("run", "--detach", *options, write("train.py", source))
    assert done.returncode == 0, done.stderr
    return RunFolder(done.stdout.strip())


def ready(run):
    return wait_until(lambda: (log := run.output.read_text()).startswith("ready") and log.endswith("\n") and log)


def listed():
    (entry,) = json.loads(stepscope("ls", "--json").stdout)
    return entry


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_job_outlives_the_killed_session_that_started_it_and_is_an_ordinary_run():
    waiting = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"
    write("train.py", TINY_TRAINING + waiting + "for _ in range(30):\n    step()\nprint('fertig ✓')")
    shell = ["sh", "-c", '"$@" && exec sleep 600', "sh", *STEPSCOPE, "run", "--detach", "train.py"]
    with subprocess.Popen(shell, stdout=subprocess.PIPE, text=True, start_new_session=True) as caller:
        run = RunFolder(caller.stdout.readline().strip())
        assert [child for child in psutil.Process(caller.pid).children(recursive=True) if child.children()] == []
        os.killpg(caller.pid, signal.SIGKILL)
    assert listed()["status"] == "running"
    Path("go").touch()
    log = stepscope("logs", "-f").stdout
    assert "fertig ✓\n" in log and "finished · 30 steps" in log
    assert (listed()["status"], listed()["steps"], run.report.exists()) == ("finished", 30, True)
    assert "is not running (finished)" in stepscope("stop", run.path).stderr
    wait_until(lambda: not processes_of(run.path))


@pytest.mark.parametrize("victims", [["keeper"], ["guard"], ["keeper", "guard"]], ids="+".join)
def test_a_job_whose_supervisor_is_killed_has_failed_and_leaves_no_process(victims):
    run = detached(FAMILY)
    own_session, no_variables = map(int, ready(run).split()[1:3])
    keeper = psutil.Process(records(run.path, "launcher")[0].pid)
    pids = {"keeper": keeper.pid, "guard": keeper.ppid()}
    family = [process.pid for process in keeper.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            os.kill(pids[victim], number)
    if len(victims) == 1:  # With nobody asking.
        wait_until(lambda: is_gone(own_session) and is_gone(no_variables))
    wait_until(lambda: control.state_of(run).outcome == "failed")
    if len(victims) == 2:  # Nothing tells that this one is the job's.
        os.kill(no_variables, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, [*family, *pids.values()])))
    assert (listed()["status"], listed()["detail"]) == ("failed", "lost its supervisor")


def test_stop_lets_the_script_save_and_the_run_can_be_resumed():
    run = detached(SAVING)
    ready(run)
    assert "stopped by request" in stepscope("stop").stderr
    assert "saved" in run.output.read_text() and run.report.exists()
    assert detached("print('again')", "--resume").path == run.path
    log = stepscope("logs", "-f", run.path).stdout
    assert log.index("saved") < log.index("again") and listed()["status"] == "finished"


def test_a_second_stop_shortens_the_grace_of_a_script_that_will_not_end():
    run = detached(SAVING.replace("sys.exit(0)", "0"))
    ready(run)
    control.stop(run, "request", 600)
    wait_until(lambda: "saved" in run.output.read_text())
    assert stepscope("stop", "--grace", "0").returncode == 0
    assert (listed()["status"], records(run.path, "launcher")[0].signal) == ("stopped", "SIGKILL")


def test_a_run_in_the_foreground_can_be_stopped_and_has_no_log():
    command = [*STEPSCOPE, "run", write("train.py", SAVING)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        assert run.stdout.readline() == "ready\n"
        assert "stopped by request" in stepscope("stop").stderr
        assert (run.stdout.read(), run.wait()) == ("saved\n", 80)
    assert "--detach" in stepscope("logs").stderr


def test_a_job_that_cannot_start_is_refused_in_the_callers_terminal():
    done = stepscope("run", "--detach", "--out", write("file", ""), write("train.py", ""))
    assert (done.returncode, done.stderr) == (2, "stepscope: file is a file. Choose a folder for the run.\n")
