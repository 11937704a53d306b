"""The zoo's checks of a job can fail, and a job leaves no process behind."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from support.commands import python, write
from support.needs import ROOT

from zoo import measures
from zoo.case import Case, Job


def wrong(found):
    return [measure.name for measure in found if not measure.holds]


def judged_delay(*, untold_ms=0, **shown_ms):
    """Every other step sleeps for 80 ms in its forward pass, of which stepscope shows so much in each phase."""
    delayed = pd.Series([False, True] * 5)
    steps = pd.DataFrame({f"{phase}_ms": 1.0 + delayed * shown_ms.get(phase, 0) for phase in measures.PHASES})
    ends = (steps.sum(axis=1) + untold_ms).cumsum() / 1000
    site = delayed.map({True: "forward", False: None})
    clock = pd.DataFrame({"time": ends, "site": site, "phase": site, "slept_ms": delayed * 80.0})
    return wrong(measures.of_delays([clock], steps.assign(worker="main", mode="train", step=steps.index)))


def test_a_delay_must_show_in_its_phase_and_in_no_other():
    assert judged_delay(forward=80) == []
    for shown in ({"backward": 80}, {"forward": 60}, {"forward": 80, "communication": 20}):
        assert judged_delay(**shown) == ["delay in forward, seen by main"]


def test_the_phases_must_sum_to_the_wall_time():
    assert judged_delay(forward=80, untold_ms=0.5) == []
    assert judged_delay(forward=80, untold_ms=2) == ["phases of main"]


@pytest.mark.parametrize(("predicted", "holds"), [(1.4, False), (1.6, True), (2.4, True), (2.6, False)])
def test_a_predicted_gain_must_be_near_the_real_one(predicted, holds):
    assert measures.of_gain(predicted, 2.0, workers=4).holds is holds


def hangs():
    return "the guilty line"


@pytest.mark.parametrize(
    ("worker", "line", "stopped", "expected"),
    [
        ("rank1", 1, 107, []),
        ("rank0", 1, 107, ["blamed"]),
        ("rank1", 0, 107, ["blamed"]),
        ("rank1", 1, 111, ["reported"]),
        ("rank1", 1, None, ["reported"]),
    ],
)
def test_a_hang_must_be_reported_in_time_with_its_rank_and_line(worker, line, stopped, expected):
    case = Case("hang", hangs, job=Job(stall_timeout=5, blame=(("rank1", "guilty"),)))
    finding = SimpleNamespace(evidence={"worker": worker}, where=f"test_zoo.py:{hangs.__code__.co_firstlineno + line}")
    assert wrong(measures.of_hang(case, finding, [pd.DataFrame({"time": [99, 100]})], stopped)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to an ancestor")
@pytest.mark.parametrize(("ending", "limit", "exit_code"), [("exit 3", 100, "3"), ("sleep 100", 2, "None")])
def test_a_job_leaves_not_even_an_orphan_in_another_session(ending, limit, exit_code):
    write("job.sh", f"(setsid sleep 100 >/dev/null 2>&1 & echo $! >orphan); {ending}")
    source = f"from zoo.processes import run_alone; print(run_alone(['sh', 'job.sh'], {limit}))"
    assert python("-c", source, env={"PYTHONPATH": str(ROOT)}).stdout.strip() == exit_code
    assert not psutil.pid_exists(int(Path("orphan").read_text()))
