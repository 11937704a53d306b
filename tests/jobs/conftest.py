"""Tests that start real jobs. `make test-jobs` runs them."""

import pytest

import stepscope
from stepscope.format import home
from stepscope.format.layout import RunFolder
from stepscope.jobs import control

stepscope.compat.install()


@pytest.fixture(scope="session", autouse=True)
def _no_job_outlives_the_tests():
    yield
    for run in map(RunFolder, home.runs_of_jobs().glob("*/")):
        if (state := control.state_of(run)) is not None and state.outcome is None:
            control.stop(run, "the end of the tests", 0)
            for _ in control.read_log(run, follow=True):
                pass
