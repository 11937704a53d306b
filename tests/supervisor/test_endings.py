"""However a script ends, the caller sees that ending, and the report tells it."""

import os
import signal
from pathlib import Path

import pytest
from support.commands import before_summary, python, stepscope, wait_until, write
from support.jobs import TINY_TRAINING, Job

from stepscope import open as open_run


def report():
    return Path("run/report.html").read_text()


def test_a_crash_in_training_keeps_its_steps_and_its_exception():
    source = "for _ in range(5): step()\nraise ValueError('the shards ran out')"
    done = stepscope("run", "--out", "run", write("train.py", TINY_TRAINING + source))
    assert done.returncode == 1
    assert (open_run("run").status, len(open_run("run").steps())) == ("failed", 5)
    assert "Crash   ValueError: the shards ran out" in done.stderr
    assert "crashed with ValueError" in report() and "the shards ran out" in report()


def test_an_interrupted_training_keeps_its_steps_and_ends_by_sigint():
    source = "for _ in range(5): step()\nraise KeyboardInterrupt"
    done = stepscope("run", "--out", "run", write("train.py", TINY_TRAINING + source))
    assert done.returncode == -signal.SIGINT
    assert (open_run("run").status, len(open_run("run").steps())) == ("interrupted", 5)
    assert "interrupted by SIGINT" in report()


def test_a_crash_before_training_has_pythons_own_traceback():
    write("train.py", "import no_such_framework")
    done = stepscope("run", "--out", "run", "train.py")
    assert (done.returncode, before_summary(done.stderr)) == (1, python("train.py").stderr)
    assert "--python" in done.stderr
    assert "crashed with ModuleNotFoundError" in report() and "no_such_framework" in report()


@pytest.mark.parametrize(
    ("number", "status", "told"),
    [
        (signal.SIGINT, "interrupted", "interrupted by SIGINT"),
        (signal.SIGTERM, "interrupted", "interrupted by SIGTERM"),
        (signal.SIGSEGV, "dead", "killed by SIGSEGV"),
    ],
    ids=["SIGINT", "SIGTERM", "SIGSEGV"],
)
def test_a_script_that_a_signal_ends_gets_a_report_and_we_end_by_that_signal(number, status, told):
    write(
        "train.py",
        """
        import resource, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        open("ready", "w").close()
        while True:
            time.sleep(0.05)
        """,
    )
    with Job("train.py") as job:
        wait_until(lambda: os.path.exists("ready"))
        (job.child("train.py") if status == "dead" else job.launcher).send_signal(number)
        assert job.wait() == -number
    assert open_run("run").status == status
    assert told in job.stderr and told in report()


def test_a_script_that_never_trains_gets_system_metrics_and_is_told_so():
    done = stepscope("run", "--out", "run", write("train.py", "print('only data preparation')"))
    assert (done.returncode, before_summary(done.stderr)) == (0, "")
    assert "No training was seen" in done.stderr and "No training was seen" in report()
    run = open_run("run")
    assert (run.status, len(run.steps()), run.findings) == ("finished", 0, [])
    assert run.system()["memory_used_bytes"].gt(0).any()


def test_a_script_that_deletes_the_runs_folder_still_gets_its_report():
    write(
        "train.py",
        """
        import os, shutil, sys
        import stepscope
        os.rename("run", "old")  # In one move, since the monitor may be writing there.
        shutil.rmtree("old", ignore_errors=True)
        stepscope.log(accuracy=0.5)
        sys.exit(3)
        """,
    )
    done = stepscope("run", "--out", "run", "train.py")
    assert done.returncode == 3
    assert "exited with code 3" in report()
    assert list(open_run("run").scalars()["value"]) == [0.5]
