"""After `kill -9` at any moment, a run opens, shows as dead, and is whole up to its last second."""

import contextlib
import os
import random
import time

import psutil
import pytest
from support.commands import wait_until, write
from support.jobs import TINY_TRAINING, Job, has_ended, lines_of

import stepscope

SCRIPT = f"""{TINY_TRAINING}
import itertools, time

with open("noted", "w", buffering=1) as noted:
    for number in itertools.count():
        loss = step()
        print(number, loss, time.monotonic(), file=noted)
        time.sleep(0.005)
"""

# The launcher takes the script with it. Without the monitor alone, training goes on, so the script follows later.
VICTIMS = ["script", "launcher", "launcher+monitor", "script+launcher+monitor", "monitor+later+script"]
SEED = os.environ.get("KILL_TEST_SEED", "0")  # Another value gives 20 other moments.


@pytest.mark.parametrize("trial", range(20))
def test_a_killed_run_is_dead_and_has_every_step_up_to_its_last_second(trial):
    chance = random.Random(f"{SEED}/{trial}")
    while_starting = trial < len(VICTIMS)
    with Job(write("train.py", SCRIPT)) as job:
        processes = {"launcher": job.launcher, "script": job.child("train.py"), "monitor": job.monitor}
        if not while_starting:
            wait_until(lambda: lines_of("noted"))
        time.sleep(chance.uniform(0, 1) + (0 if while_starting else chance.uniform(1, 1.5)))
        everything = job.descendants()
        victims = VICTIMS[trial % len(VICTIMS)].split("+")
        for victim in victims:
            if victim == "later":
                time.sleep(chance.uniform(0, 0.5))
            else:
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes[victim].kill()
        assert job.wait() == -9
        wait_until(lambda: all(map(has_ended, everything)))

    run = stepscope.open("run")
    assert run.status == "dead"
    noted = [(float(loss), float(moment)) for _, loss, moment in map(str.split, lines_of("noted"))]
    due = [loss for loss, moment in noted if moment <= noted[-1][1] - 1]
    steps = run.steps()
    assert list(steps["step"]) == list(range(len(steps)))
    assert len(due) <= len(steps) <= len(noted) + 1
    assert list(steps["loss"][: len(due)]) == due
    if not {"launcher", "monitor"} <= set(victims):
        told = "killed without notice" if "launcher" in victims else "killed by SIGKILL"
        assert told in (run.path / "report.html").read_text()
