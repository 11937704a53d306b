"""When the run's disk fails, the training finishes, with one warning."""

import os
import subprocess
import threading

import pytest
from support.commands import stepscope, warnings_in, write
from support.jobs import TINY_TRAINING
from support.recording import record

import stepscope as library
from stepscope.probe import writer

AROUND_TROUBLE = (
    TINY_TRAINING
    + """
import os, shutil, stepscope
from stepscope.probe.recorder import flush_all

def some_steps():
    for _ in range(300):
        step()
    flush_all()

some_steps()
{}
some_steps()
some_steps()
print("done")
"""
)


def run_through(trouble, out="run"):
    done = stepscope(
        "run", "--out", out, "--save", "weights", "--every", 50, write("train.py", AROUND_TROUBLE.format(trouble))
    )
    assert (done.returncode, done.stdout) == (0, "done\n") and "Traceback" not in done.stderr
    (warning,) = warnings_in(done.stderr)
    return warning


def test_the_folder_is_deleted_in_mid_run():
    assert "was deleted" in run_through('shutil.rmtree("run", ignore_errors=True)')
    run = library.open("run")
    assert run.status == "finished" and run.steps()["step"].tolist()[-300:] == list(range(600, 900))
    assert run.tensor("weight", 850).shape == (1, 4)


def test_no_file_can_grow_any_more():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))"
    assert "File too large" in run_through(limit)
    assert library.open("run").steps()["step"].tolist()[:299] == list(range(299))


def test_a_real_disk_fills_up():
    os.mkdir("disk")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", "disk"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        warning = run_through('os.system("cat /dev/zero > disk/ballast 2>/dev/null")', "disk/run")
        assert "No space left" in warning or "full" in warning
        assert library.open("disk/run").steps()["step"].tolist()[:299] == list(range(299))
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


def test_a_stuck_disk_bounds_the_queue_and_the_drops_are_counted(monkeypatch):
    answer, append = threading.Event(), writer.Writer._append
    monkeypatch.setattr(writer.Writer, "_append", lambda *arguments: (answer.wait(), append(*arguments)))
    monkeypatch.setattr(writer, "QUEUE_ROWS", 99)
    watched = record(lambda: ([library.log(number=number) for number in range(1000)], answer.set()))
    kept = len(watched.run.scalars())
    assert kept <= 200 and watched.worker.unobserved["some rows"].startswith(f"{1000 - kept} were dropped")
