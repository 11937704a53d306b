"""When the watchdog calls a silence a stall, on a fake clock."""

import math

import pytest
from support.planted import IN_BARRIER, seen
from support.rows import step, tables

from stepscope.rules.hangs import Seen, grouped
from stepscope.supervisor.stack_census import parse_dump
from stepscope.supervisor.watchdog import Activity, Watchdog

WAITING = seen("rank1", inner=IN_BARRIER)


class Job:
    def __init__(self, stacks, cores=0.0, bytes_per_second=0, longest_step=1.0, timeout=0.0):
        self.now, self.looks, self.events = 0.0, 0, []
        self._stacks, self._rates = stacks, (cores, bytes_per_second)
        self.watchdog = Watchdog(self, lambda _, *event: self.events.append((self.now, *event)), lambda: self.now)
        self.watchdog.timeout = timeout
        if longest_step is not None:
            self.make_step(longest_step)

    def make_step(self, seconds=1.0):
        self.watchdog.observe(tables([step(0, time=self.now, duration_ms=1e3 * seconds)]), 0)

    def activity(self):
        return Activity(*(rate * self.now for rate in self._rates))

    def stacks(self, busy_too):
        self.looks += 1
        return list(map(Seen.of, self._stacks(self.looks) if callable(self._stacks) else self._stacks))

    def has_framework(self):
        return True

    def stall(self):
        """When it is reported, and whether as certain."""
        for _ in range(4000):
            self.now += 1
            self.watchdog.check()
        return next(((time, data["certain"]) for time, kind, data in self.events if kind == "stall"), None)


@pytest.mark.parametrize(
    ("job", "stall"),
    [
        (Job([seen("rank0"), WAITING]), (30, True)),
        (Job([seen("rank0"), WAITING], longest_step=20.0), (100, True)),
        (Job([seen("main", phase="data")]), (30, True)),
        (Job([seen("main", holds_gil=True)]), (30, True)),
        (Job([seen("rank0"), WAITING], cores=1.0), (300, False)),
        (Job([seen("main", phase="other")]), (300, False)),
        (Job([seen("main", phase="other")], cores=1.0, timeout=8.0), (8, True)),
        (Job([seen("rank0"), WAITING], longest_step=None), (120, True)),
        (Job([seen("rank0"), WAITING], longest_step=None, timeout=8.0), (8, True)),
    ],
    ids=[
        "a rank is missing", "after long steps", "no batch comes", "a deadlock with the GIL", "a rank computes",
        "it rests between steps", "a set timeout", "before the first step", "the same with a set timeout",
    ],
)  # fmt: skip
def test_a_stall_is_reported_when_its_timeout_runs_out(job, stall):
    assert job.stall() == stall


@pytest.mark.parametrize(
    "job",
    [
        Job([seen("rank0"), WAITING], bytes_per_second=10**7),
        Job(lambda look: [seen("main", phase="forward", inner=[f"pass{look} (compiler.py:1)"])], cores=1.0),
        Job([seen("main", phase="other")], cores=1.0),
        Job([seen("main", phase="forward", inner=["interaction (pdb.py:4)"])], timeout=8.0),
        Job([seen("main", phase="other", code="answer = input('Go on?')")]),
        Job([{"workers": ["main"], "state": "stopped"}], timeout=8.0),
        Job([{"workers": ["main"], "state": "alive", "phase": "other", "frames": ["select (selectors.py:1)"]}]),
        Job([{"workers": ["rank0"], "state": "ended"}, seen("process 9")], cores=1.0),
        Job([seen("process 9")], longest_step=None, timeout=8.0),
    ],
    ids=[
        "a checkpoint", "compiling", "work after the last step", "a debugger", "a question", "Ctrl-Z",
        "an idle notebook", "the ranks are done", "a slow start",
    ],
)  # fmt: skip
def test_a_silence_with_a_reason_is_no_stall(job):
    assert job.stall() is None


def test_a_job_that_makes_steps_or_is_busy_starting_is_never_disturbed():
    stepping, starting = Job([]), Job([], cores=1.0, longest_step=None)
    for _ in range(100):
        stepping.now += 10
        stepping.make_step()
        stepping.watchdog.check()
    starting.stall()
    assert (stepping.looks, starting.looks) == (0, 0)


def test_a_step_ends_the_stall_and_lengthens_the_timeout():
    job = Job([seen("rank0"), WAITING])
    job.stall()
    assert job.watchdog.seconds_to_look() == math.inf
    job.make_step(4000.0)
    assert job.events[-1] == (4000, "stall_over", {"quiet_seconds": 4000})
    assert job.watchdog.seconds_to_look() == 10_000


def test_a_slow_start_has_its_stacks_taken_once():
    job = Job([seen("process 9")], cores=1.0, longest_step=None)
    job.watchdog.start_limit = 1200
    job.stall()
    assert [(time, len(data["stacks"])) for time, _, data in job.events] == [(1, 0), (1201, 1)]


def test_equal_stacks_are_one_group_and_the_odd_one_comes_first():
    groups = grouped(Seen.of(seen(f"rank{n}", where=f"train.py:{n == 3}")) for n in (10, 2, 3, 1))
    assert [group.workers for group in groups] == [("rank3",), ("rank1", "rank2", "rank10")]


def test_a_dump_is_read_like_an_answer():
    found = parse_dump(
        "main",
        'Stack (most recent call first):\n  File "/opt/lib/python3.9/re.py", line 7 in match\n'
        '  File "/home/a/caf\\xe9/text.py", line 3 in clean\n'
        '  File "/opt/src/stepscope/probe/torch/patches.py", line 1 in around\n'
        '  File "/opt/lib/python3.9/site-packages/torch/x.py", line 2 in run\n'
        '  File "/home/a/train.py", line 9 in <module>\n',
    )
    assert found.frames == ("<module> (train.py:9)", "run (torch/x.py:2)", "clean (café/text.py:3)", "match (re.py:7)")
    assert (found.function, found.where) == ("clean", "café/text.py:3")
