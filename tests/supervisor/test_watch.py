"""`stepscope.watch`: the same recorder, started by hand."""

import os
from pathlib import Path

from support.commands import python, stepscope, warnings_in, write
from support.jobs import TINY_TRAINING, records

from stepscope import open as open_run


def summaries(stderr):
    return stderr.count("── stepscope · ")


def test_watch_records_its_block_reports_while_the_process_lives_and_restores_everything():
    source = """
import os, sys, threading
import psutil, stepscope
from torch.nn.modules import module

def state():
    hooks = [len(value) for name, value in vars(module).items() if name.startswith("_global") and value]
    patched = torch.Tensor.backward, torch.autograd.backward, dict(vars(torch.nn.Module))
    return hooks, patched, threading.active_count(), psutil.Process().children()

step()
before = state()
with stepscope.watch(model, out="run") as scope:
    assert stepscope.watch(model).path == stepscope.watch(out="run").path == scope.path
    for number in range(5):
        step()
        stepscope.log(accuracy=number / 10)
    run = stepscope.open(scope.path)
    print(run.status, len(run.scalars("accuracy")))
step()
stepscope.log(accuracy=1)
print(run.status, os.path.exists("run/report.html"), state() == before)
"""
    done = python(write("train.py", TINY_TRAINING + source))
    assert done.stdout == "running 5\nfinished True True\n", done.stderr
    assert (summaries(done.stderr), warnings_in(done.stderr)) == (1, [])
    run = open_run("run")
    assert list(run.steps()["step"]) == list(run.scalars("accuracy")["step"]) == list(range(5))
    assert len(run.system())


def test_watching_another_folder_ends_the_first_run_and_a_crash_ends_the_second():
    write(
        "train.py",
        """
        import stepscope
        for name in ("first", "second"):
            stepscope.watch(out=name)
            stepscope.log({name: 1})
        raise KeyError("lost")
        """,
    )
    done = python("train.py")
    assert (done.returncode, summaries(done.stderr)) == (1, 2)
    for name, status in (("first", "finished"), ("second", "failed")):
        assert (open_run(name).status, list(open_run(name).scalars()["name"])) == (status, [name])
    assert "crashed with KeyError" in Path("second/report.html").read_text()


def test_under_stepscope_run_watch_joins_that_run():
    write(
        "train.py",
        """
        import stepscope
        with stepscope.watch(out="unused") as scope:
            stepscope.log(inside=1)
        stepscope.log(outside=1)
        print(scope.path)
        """,
    )
    done = stepscope("run", "--out", "run", "train.py")
    assert (done.stdout, summaries(done.stderr)) == (f"{os.path.abspath('run')}\n", 1)
    assert sorted(os.listdir()) == ["run", "train.py"]
    assert list(open_run("run").scalars()["name"]) == ["inside", "outside"]


def test_watch_works_off_the_main_thread_and_outlives_that_thread():
    write(
        "train.py",
        """
        import threading
        import stepscope
        thread = threading.Thread(target=lambda: (stepscope.watch(out="run"), stepscope.log(inside=1)))
        thread.start()
        thread.join()
        stepscope.log(outside=1)
        """,
    )
    done = python("train.py")
    assert (done.returncode, summaries(done.stderr), warnings_in(done.stderr)) == (0, 1, [])
    assert (open_run("run").status, list(open_run("run").scalars()["name"])) == ("finished", ["inside", "outside"])


def test_a_watch_at_the_top_of_a_script_is_not_repeated_by_spawned_children():
    write(
        "train.py",
        """
        import multiprocessing
        import stepscope

        stepscope.watch(out="run")

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=print, args=[method])
                child.start()
                child.join()
            stepscope.log(finished=1)
        """,
    )
    done = python("train.py")
    assert (done.stdout, summaries(done.stderr)) == ("fork\nspawn\nforkserver\n", 1), done.stderr
    assert [record.name for record in records("run", "worker")] == ["main"]


def test_a_folder_that_cannot_be_made_costs_one_warning_and_not_the_training():
    write("train.py", "import stepscope; print(stepscope.watch(out='train.py/run').path); stepscope.log(accuracy=1)")
    done = python("train.py")
    assert (done.returncode, done.stdout, len(warnings_in(done.stderr))) == (0, "None\n", 1)
