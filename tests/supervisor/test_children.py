"""A child process is a worker only if it trains, and then none of its rows is lost."""

import pytest
from support.commands import before_summary, stepscope, warnings_in, write
from support.jobs import TINY_TRAINING, records

from stepscope import open as open_run


def test_forked_loader_workers_add_no_rows_and_no_workers():
    source = """
import time, warnings
import stepscope

warnings.simplefilter("ignore")  # Of more loader workers than cores.
loader = torch.utils.data.DataLoader(range(10), num_workers=2, multiprocessing_context="fork")
for epoch in range(8):
    for _ in loader:
        step()
        stepscope.log({f"value{number}": number for number in range(50)})  # So that a fork finds rows queued.
print(stepscope.open("run").status)
"""
    done = stepscope("run", "--out", "run", write("train.py", TINY_TRAINING + source))
    assert (done.returncode, done.stdout, warnings_in(done.stderr)) == (0, "running\n", [])
    run = open_run("run")
    assert [record.name for record in records("run", "worker")] == ["main"]
    assert list(run.steps()["step"]) == list(range(80))
    assert len(run.scalars("value*")) == 80 * 50


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_write_their_last_steps_before_they_end(method):
    source = f"""
import os

def train(rank):
    os.environ["RANK"] = str(rank)
    for _ in range(5 + rank):
        step()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method={method!r})
"""
    done = stepscope("run", "--out", "run", write("train.py", TINY_TRAINING + source))
    assert (done.returncode, before_summary(done.stderr)) == (0, "")
    assert open_run("run").steps().groupby("worker")["step"].apply(list).to_dict() == {
        "rank0": list(range(5)),
        "rank1": list(range(6)),
    }
    assert all(record.ended for record in records("run", "worker"))


def test_a_child_of_any_start_method_writes_what_it_logged_and_nothing_of_its_parents():
    write(
        "train.py",
        """
        import multiprocessing
        import stepscope

        def child(method):
            stepscope.log({method: 1})

        if __name__ == "__main__":
            stepscope.log(before=1)
            for method in ("fork", "spawn", "forkserver"):
                process = multiprocessing.get_context(method).Process(target=child, args=[method])
                process.start()
                process.join()
            stepscope.log(after=1)
        """,
    )
    done = stepscope("run", "--out", "run", "train.py")
    assert (done.returncode, before_summary(done.stderr)) == (0, "")
    rows = open_run("run").scalars()
    assert sorted(rows["name"]) == ["after", "before", "fork", "forkserver", "spawn"]
    assert rows["worker"].nunique() == 4
