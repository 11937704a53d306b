"""`sagemaker_client`: the service's own calls, answered from this machine."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from stepscope.compat.sagemaker.description import describe
from stepscope.compat.sagemaker.exceptions import client_error, refusal
from stepscope.compat.sagemaker.stored_job import StoredJob
from stepscope.format import home
from stepscope.format.errors import StepscopeError
from stepscope.jobs import control

_SUMMARY = ("TrainingJobName", "TrainingJobArn", "CreationTime", "TrainingEndTime", "LastModifiedTime")


class Client:
    def __init__(self, region: str) -> None:
        self.meta = SimpleNamespace(region_name=region)

    @property
    def exceptions(self) -> SimpleNamespace:
        return SimpleNamespace(ClientError=client_error())

    def describe_training_job(self, *, TrainingJobName: str) -> dict[str, Any]:
        with refusing("DescribeTrainingJob"):
            return describe(_existing(TrainingJobName))

    def list_training_jobs(
        self, *, NameContains: str = "", StatusEquals: str | None = None, SortOrder: str = "Descending", **others: Any
    ) -> dict[str, Any]:
        names = [run.name for run in home.runs_of_jobs().glob("*/") if home.is_name(run.name)]
        jobs = [describe(job) for job in map(StoredJob, names) if NameContains in job.name and job.exists()]
        jobs.sort(key=lambda job: job["CreationTime"], reverse=SortOrder == "Descending")
        chosen = [job for job in jobs if StatusEquals in (None, job["TrainingJobStatus"])][: others.get("MaxResults")]
        keys = (*_SUMMARY, "TrainingJobStatus")
        return {"TrainingJobSummaries": [{key: job[key] for key in keys if key in job} for job in chosen]}

    def stop_training_job(self, *, TrainingJobName: str) -> dict[str, Any]:
        with refusing("StopTrainingJob"):
            job = _in_progress(TrainingJobName)
            job.stop_asked.touch()
            control.stop(job.run, "request")
        return {}

    def update_training_job(
        self,
        *,
        TrainingJobName: str,
        ProfilerConfig: dict[str, Any] | None = None,
        ProfilerRuleConfigurations: list[dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        from stepscope.compat.sagemaker.profiling import update

        with refusing("UpdateTrainingJob"):
            update(job := _in_progress(TrainingJobName), ProfilerConfig or {}, ProfilerRuleConfigurations or [])
        return {"TrainingJobArn": describe(job)["TrainingJobArn"]}

    def describe_endpoint(self, *, EndpointName: str) -> dict[str, Any]:
        from stepscope.jobs import endpoints

        with refusing("DescribeEndpoint"):
            endpoint = endpoints.describe(EndpointName)
        return {
            "EndpointName": EndpointName,
            "EndpointArn": f"arn:aws:sagemaker:{self.meta.region_name}:{home.LOCAL_ACCOUNT}:endpoint/{EndpointName}",
            "EndpointStatus": {"running": "InService", "starting": "Creating"}.get(endpoint["status"], "Failed"),
            "CreationTime": datetime.datetime.fromtimestamp(endpoint["created"]).astimezone(),
            **({"FailureReason": endpoint["failure"]} if endpoint["failure"] else {}),
        }

    def list_endpoints(self, *, NameContains: str = "", **others: Any) -> dict[str, Any]:
        from stepscope.jobs import endpoints

        return {"Endpoints": [self.describe_endpoint(EndpointName=n) for n in endpoints.names() if NameContains in n]}

    def delete_endpoint(self, *, EndpointName: str) -> dict[str, Any]:
        from stepscope.jobs import endpoints

        with refusing("DeleteEndpoint"):
            endpoints.delete(EndpointName)
        return {}


@contextlib.contextmanager
def refusing(operation: str) -> Iterator[None]:
    try:
        yield
    except StepscopeError as error:
        raise refusal(operation, str(error)) from None


def _existing(name: str) -> StoredJob:
    job = StoredJob(name)
    if not job.exists():
        raise StepscopeError(f"there is no training job {name!r} in {home.home()}. `stepscope ls --jobs` lists them.")
    return job


def _in_progress(name: str) -> StoredJob:
    job = _existing(name)
    if (status := describe(job)["TrainingJobStatus"]) not in ("InProgress", "Stopping"):
        raise StepscopeError(f"the job {name} has ended already, as {status}.")
    return job
