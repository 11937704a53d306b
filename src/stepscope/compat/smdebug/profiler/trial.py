"""What `create_trial(path, profiler=True)` gives."""

from __future__ import annotations

import os
import time

from stepscope.compat.smdebug.core.logger import get_logger
from stepscope.compat.smdebug.exceptions import NoMoreProfilerData, SMDebugRuntimeError
from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import LocalAlgorithmMetricsReader, TraceEvent
from stepscope.compat.smdebug.profiler.location import NoRunError
from stepscope.compat.smdebug.profiler.system_metrics_reader import LocalSystemMetricsReader, ProfilerSystemEvent

POLL_SECONDS = 0.25

_CONTAINER_OUTPUT = "/opt/ml/processing/outputs/"


class ProfilerTrial:
    """Making one waits for the first system sample. Times are microseconds since 1970."""

    def __init__(self, name: str, trial_dir: str, output_dir: str | None = None, timeout: float = 5.0) -> None:
        self.name, self.path, self.output_dir = name, trial_dir, output_dir
        self.logger = get_logger()
        self.system_metrics_reader = _opened(trial_dir, time.monotonic() + timeout)
        self.framework_metrics_reader = LocalAlgorithmMetricsReader(trial_dir)
        while True:
            finished = self.job_finished()  # Asked first: a job's last rows are written before its end.
            if self.get_latest_timestamp():
                break
            if finished:
                raise SMDebugRuntimeError(f"{trial_dir} has ended with no system metrics. Record with `stepscope run`.")
            time.sleep(POLL_SECONDS)
        self.first_timestamp = self.system_metrics_reader.get_timestamp_of_first_available_file()
        if output_dir and output_dir != _CONTAINER_OUTPUT:  # Outside a container, that one is not ours to make.
            os.makedirs(output_dir, exist_ok=True)

    def job_finished(self) -> bool:
        return self.system_metrics_reader.records.has_ended

    def get_latest_timestamp(self) -> int:
        """How far both kinds of events have come. Before the first step, how far the system's have."""
        self.system_metrics_reader.refresh_event_file_list()
        self.framework_metrics_reader.refresh_event_file_list()
        system = self.system_metrics_reader.get_timestamp_of_latest_available_file()
        return min(system, self.framework_metrics_reader.get_timestamp_of_latest_available_file() or system)

    def wait_for_data(self, end_time: float, start_time: float) -> None:
        """Until `end_time` is recorded or the job ends. It raises if nothing was recorded after `start_time`."""
        while True:
            finished, latest = self.job_finished(), self.get_latest_timestamp()
            if finished and start_time >= latest:
                raise NoMoreProfilerData(end_time)
            if finished or end_time <= latest:
                return
            time.sleep(POLL_SECONDS)

    def get_system_metrics(self, start_time: float, end_time: float) -> list[ProfilerSystemEvent]:
        return self.system_metrics_reader.get_events(start_time, end_time)

    def get_framework_metrics(self, start_time: float, end_time: float) -> list[TraceEvent]:
        return self.framework_metrics_reader.get_events(start_time, end_time)


def _opened(path: str, deadline: float) -> LocalSystemMetricsReader:
    while True:
        try:
            return LocalSystemMetricsReader(path)
        except NoRunError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(POLL_SECONDS)
