"""A training job, as the way to its readers."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from stepscope.compat.smdebug.exceptions import SMDebugRuntimeError
from stepscope.compat.smdebug.profiler.algorithm_metrics_reader import S3AlgorithmMetricsReader
from stepscope.compat.smdebug.profiler.metrics_reader_base import MetricsReaderBase
from stepscope.compat.smdebug.profiler.system_metrics_reader import S3SystemMetricsReader
from stepscope.compat.smdebug.profiler.trial import POLL_SECONDS
from stepscope.format import home
from stepscope.jobs import storage

_ENDED = ("Completed", "Failed", "Stopped")
_ENOUGH_SAMPLES = 3  # The first has no rates, and a line needs two points.


class TrainingJob:
    def __init__(self, training_job_name: str, region: str | None = None) -> None:
        from stepscope.compat.sagemaker.session import Session

        self.name = training_job_name
        self.sm_client = Session().sagemaker_client
        self.system_metrics_reader: S3SystemMetricsReader | None = None
        self.framework_metrics_reader: S3AlgorithmMetricsReader | None = None
        self.get_config_and_profiler_s3_output_path()

    def get_sm_client(self) -> Any:
        return self.sm_client

    def describe_training_job(self) -> dict[str, Any]:
        return dict(self.sm_client.describe_training_job(TrainingJobName=self.name))

    def get_config_and_profiler_s3_output_path(self) -> tuple[dict[str, Any] | None, str]:
        """A job without a profiler has no such output, so it is given its run's folder."""
        self.ds = self.describe_training_job()
        self.profiler_config: dict[str, Any] | None = self.ds.get("ProfilerConfig")
        base = (self.profiler_config or {}).get("S3OutputPath")
        own = str(home.runs_of_jobs() / self.name)
        self.profiler_s3_output_path = storage.join(base, self.name, "profiler-output") if base else own
        return self.profiler_config, self.profiler_s3_output_path

    def get_systems_metrics_reader(self) -> S3SystemMetricsReader | None:
        return self.system_metrics_reader

    def get_framework_metrics_reader(self) -> S3AlgorithmMetricsReader | None:
        return self.framework_metrics_reader

    def wait_for_sys_profiling_data_to_be_available(self) -> None:
        reader = self.system_metrics_reader = self.system_metrics_reader or S3SystemMetricsReader(
            self.profiler_s3_output_path
        )
        self._wait("system", reader, lambda: len(reader.sample_times()) >= _ENOUGH_SAMPLES, "was never sampled")

    def wait_for_framework_profiling_data_to_be_available(self) -> None:
        reader = self.framework_metrics_reader or S3AlgorithmMetricsReader(self.profiler_s3_output_path)
        self.framework_metrics_reader = reader
        self._wait("framework", reader, lambda: len(reader.records["steps"]) > 0, "made no step that stepscope saw")

    def _wait(self, what: str, reader: MetricsReaderBase, enough: Callable[[], bool], lack: str) -> None:
        told = False
        while True:
            job = self.describe_training_job()  # Before reading: a job's last rows are written before its end.
            reader.refresh_event_file_list()
            status = job["TrainingJobStatus"]
            if enough() or (status in _ENDED and reader.get_timestamp_of_latest_available_file()):
                print(f"The {what} metrics of {self.name} are available.")
                return
            if status in _ENDED:
                why = f" ({job['FailureReason'].strip()})" if job.get("FailureReason") else ""
                raise SMDebugRuntimeError(
                    f"the job {self.name} is {status}{why} and {lack}, so it has no {what} metrics. "
                    f"`stepscope logs {self.name}` shows what it did."
                )
            if not told:
                print(f"Waiting for the {what} metrics of {self.name}.", flush=True)
                told = True
            time.sleep(POLL_SECONDS)
