"""How a run is doing, or how it ended, derived from the records of its processes."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Literal

from stepscope.format.job_state import SUPERVISOR_KILLED, read_job
from stepscope.format.layout import RunFolder
from stepscope.format.processes import ProcessRecord
from stepscope.format.stop_request import stopping_cause

State = Literal["running", "finished", "failed", "interrupted", "stopped", "dead"]

_REQUESTS_TO_STOP = {"SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGPIPE"}


@dataclass(frozen=True)
class Status:
    state: State
    detail: str
    seconds: float
    exception: dict[str, str] | None = None


def read_status(folder: RunFolder, processes: list[ProcessRecord]) -> Status:
    """However a job ends once it was told to stop, and whatever it raises then, that is the cause."""
    status = derive_status(processes)
    launchers = [record for record in processes if record.role == "launcher"]
    if not launchers or status.state == "running":
        return status
    job = read_job(folder)
    if job is not None and job.keeper.attempt == launchers[-1].attempt and job.outcome == "failed":
        if job.reason == SUPERVISOR_KILLED:
            return Status("failed", "lost its supervisor", status.seconds)
        if job.exit_code in (None, 0):  # Not the script failed, but what comes before or after it.
            return Status("failed", f"failed as a job: {job.reason.rstrip('.')}", status.seconds)
    cause = stopping_cause(folder, launchers[-1].attempt)
    return status if cause is None else Status("stopped", f"stopped by {cause}", status.seconds)


def derive_status(processes: list[ProcessRecord]) -> Status:
    launchers = [record for record in processes if record.role == "launcher"]
    if not launchers:
        return _of_workers([record for record in processes if record.role == "worker"])
    launcher = launchers[-1]
    job = [record for record in processes if record.role != "monitor" and record.started >= launcher.started]
    if launcher.ended is None:
        if any(record.is_alive() for record in job):
            return Status("running", "still running", time.time() - launcher.started)
        last_sign = max(record.heartbeat for record in processes)
        return Status("dead", "killed without notice", last_sign - launcher.started)

    seconds = sum((record.ended or record.heartbeat) - record.started for record in launchers)
    if launcher.exit_code == 0:
        return Status("finished", "finished", seconds)
    exception = first_cause(job)
    if launcher.signal in _REQUESTS_TO_STOP:
        return Status("interrupted", f"interrupted by {launcher.signal}", seconds, exception)
    if launcher.signal is not None:
        return Status("dead", f"killed by {launcher.signal}", seconds)
    if exception is None:
        return Status("failed", f"exited with code {launcher.exit_code}", seconds)
    if exception["type"] == "KeyboardInterrupt":
        return Status("interrupted", "interrupted by SIGINT", seconds, exception)
    return Status("failed", f"crashed with {exception['type']}", seconds, exception)


def _of_workers(workers: list[ProcessRecord]) -> Status:
    """A smdebug hook's run has no launcher. Each worker's latest attempt tells how it is doing."""
    if not workers:
        return Status("dead", "died before it started", 0.0)
    latest = list({record.name: record for record in workers}.values())
    if any(record.is_alive() for record in latest):
        return Status("running", "still running", time.time() - workers[0].started)
    seconds = max(record.ended or record.heartbeat for record in workers) - workers[0].started
    exception = first_cause(latest)
    if exception is not None and exception["type"] == "KeyboardInterrupt":
        return Status("interrupted", "interrupted by SIGINT", seconds, exception)
    if exception is not None:
        return Status("failed", f"crashed with {exception['type']}", seconds, exception)
    if any(record.ended is None for record in latest):
        return Status("dead", "killed without notice", seconds)
    return Status("finished", "finished", seconds)


def first_cause(job: list[ProcessRecord]) -> dict[str, str] | None:
    """The exception of the worker that failed first. The others, and the launcher, usually just follow."""
    failed = [record for record in job if record.exception]
    first = min(failed, key=lambda record: (record.role != "worker", record.ended or 0), default=None)
    return first.exception if first else None
