"""The script gets each signal exactly once, whoever it was sent to."""

import os
import signal
from pathlib import Path

import pytest
from support.commands import STEPSCOPE, execute, wait_until, write
from support.jobs import Job, TerminalJob, lines_of

import stepscope

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]

COUNTER = """
    import os, signal, sys

    if "leave-the-group" in sys.argv:
        os.setpgrp()
    numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    with open("received", "w", buffering=1) as received:
        print("ready", file=received)
        while (number := signal.sigwait(numbers)) != signal.SIGUSR2:
            print(number.name, file=received)
"""


def to_the_launcher(job, number):
    job.launcher.send_signal(number)


def to_the_group(job, number):
    os.killpg(job.launcher.pid, number)


def to_every_process(job, number):
    for process in (job.child("cat"), job.child("train.py"), job.monitor, job.launcher):
        process.send_signal(number)


def received(job, send, numbers):
    """What the script got. Each signal is dealt with before the next is sent, so that none can merge."""
    wait_until(lambda: lines_of("received") and list(Path("run/workers").glob("monitor*")))
    for number in numbers:
        witness, before = job.child("cat"), lines_of("received")
        send(job, number)
        wait_until(lambda: not witness.is_running() and lines_of("received") != before, 30)  # noqa: B023
    job.launcher.send_signal(signal.SIGUSR2)
    assert job.wait() == 0
    return lines_of("received")[1:]


@pytest.mark.parametrize("send", [to_the_launcher, to_the_group, to_every_process])
def test_each_signal_arrives_once(send):
    with Job(write("train.py", COUNTER)) as job:
        assert received(job, send, SIGNALS * 2) == [number.name for number in SIGNALS * 2]
    assert "the monitor died" not in job.stderr
    assert stepscope.open("run").status == "finished"


def test_a_script_that_starts_its_own_group_still_gets_the_groups_signals():
    # Started from a shell, the script would lead the group already, and the call would change nothing.
    with Job(write("train.py", COUNTER), "leave-the-group") as job:
        assert received(job, to_the_group, SIGNALS) == [number.name for number in SIGNALS]


def test_ctrl_c_on_a_terminal_arrives_once():
    with TerminalJob(write("train.py", COUNTER)) as job:
        assert received(job, lambda job, number: job.type("\x03"), [signal.SIGINT] * 2) == ["SIGINT"] * 2


def test_a_signal_that_nohup_ignores_stays_ignored():
    write("train.py", "import signal; print(signal.getsignal(signal.SIGHUP).name)")
    assert execute("nohup", *STEPSCOPE, "run", "train.py").stdout == "SIG_IGN\n"
