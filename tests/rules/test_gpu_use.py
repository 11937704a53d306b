import pytest
from support.planted import simulated_job, unbalanced_gpus
from support.rows import tables

from stepscope.rules import NoData
from stepscope.rules.gpu_use import GpuUse

NAN = float("nan")


def imbalances(*pieces, **limits):
    use = GpuUse()
    for piece in pieces:
        use.observe(piece)
    return use.imbalances(**limits)


def test_one_process_that_loads_its_two_gpus_unevenly_is_told():
    (found,) = imbalances(tables(unbalanced_gpus(pause=("eval", 50, 4.0))))
    assert str(found) == "GPU 1 is 30% busy during training, and GPU 0 is 92% busy"
    assert found.gap == pytest.approx(1 - 30 / 92, abs=0.02)
    assert imbalances(tables(unbalanced_gpus()), threshold=0.7) == []


def test_each_rank_answers_for_its_own_gpu():
    ranks = [simulated_job(gpus=(90, 5, 20), device=f"cuda:{n}", threads={"local_ranks": 2}) for n in (0, 2)]
    (found,) = imbalances(*(tables(rows, f"rank{n}") for n, rows in enumerate(ranks)))
    assert (found.idlest.number, found.idlest.worker, found.busiest.worker) == (2, "rank1", "rank0")


@pytest.mark.parametrize("gpus", [(92, 80), (20, 6)], ids=["both busy", "both idle"])
def test_gpus_that_are_about_as_busy_are_even(gpus):
    assert imbalances(tables(unbalanced_gpus(gpus=gpus))) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"gpus": (92, 0), "gpu_memory": (0.8, 0.0)},
        {"gpu_job_memory_bytes": [6e10, 5e8]},
        {"gpu_job_memory_bytes": [NAN, NAN]},
        {"gpu_percent": [NAN, NAN]},
        {"device": "cpu"},
    ],
    ids=["unused", "merely opened", "perhaps another program's", "MIG", "a job on the CPU"],
)
def test_a_gpu_that_is_not_known_to_work_for_the_job_is_not_compared(changes):
    with pytest.raises(NoData, match="two GPUs"):
        imbalances(tables(unbalanced_gpus(**changes)))
