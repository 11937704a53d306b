"""`--resume` adds an attempt to a run."""

from pathlib import Path

from support import planted, rows
from support.commands import stepscope, wait_until, warnings_in, write
from support.jobs import TINY_TRAINING, Job, records

from stepscope import open as open_run
from stepscope.store.reader import Store


def files_of(run):
    return {path: path.read_bytes() for folder in ("tables", "tensors") for path in Path(run).glob(f"{folder}/*/*")}


def test_a_resume_is_a_marked_attempt_and_overwrites_nothing():
    write(
        "train.py", TINY_TRAINING + "import sys\nfor _ in range(int(sys.argv[1])): step()\nsys.exit(int(sys.argv[2]))"
    )
    assert stepscope("run", "--out", "run", "--resume", "--save", "weights", "train.py", 5, 9).returncode == 9
    before = files_of("run")
    done = stepscope("run", "--out", "run", "--resume", "--save", "weights", "--every", 2, "train.py", 3, 0)

    run = open_run("run")
    assert (done.returncode, run.status) == (0, "finished") and "8 steps" in done.stderr
    assert run.steps()[["attempt", "step"]].values.tolist() == [
        *([0, n] for n in range(5)),
        *([1, n] for n in range(3)),
    ]
    assert before.items() < files_of("run").items()
    assert run.tensors()[["attempt", "step"]].values.tolist() == [[0, 0], [1, 0], [1, 2]]
    assert (run.tensor("weight", 0) != run.tensor("weight", 0, attempt=0)).all()
    assert Store("run").manifest.command[-2:] == ["3", "0"]
    assert "resumed" in Path("run/report.html").read_text()


def test_without_a_folder_it_is_the_scripts_newest_run():
    for name in ("train.py", "other.py"):
        stepscope("run", write(name, "import stepscope; stepscope.log(one=1)"))
    stepscope("run", "--resume", "train.py")
    runs = {path.name[16:]: open_run(path).scalars()["attempt"].tolist() for path in Path("stepscope-runs").glob("2*")}
    assert runs == {"train": [0, 1], "other": [0]}


def test_a_run_that_is_still_going_is_refused():
    with Job(write("train.py", "import time; time.sleep(300)")):
        wait_until(lambda: records("run", "launcher"))
        done = stepscope("run", "--out", "run", "--resume", "train.py")
    assert done.returncode == 2 and "still running" in warnings_in(done.stderr)[0]
    assert len(records("run", "launcher")) == 1


def test_rules_warm_up_again():
    stuck = planted.loss_not_decreasing(150)
    assert rows.judge(rows.tables(stuck), rows.tables(stuck, attempt=1)).rules["loss_not_decreasing"] == "no_data"
    assert rows.judge(rows.tables(stuck), rows.tables(stuck)).rules["loss_not_decreasing"] == "fired"
