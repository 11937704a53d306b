"""Waiting for a job, with or without its log."""

from __future__ import annotations

import datetime
import logging
import sys
import time
from typing import Any

from stepscope.compat.sagemaker.client import Client
from stepscope.compat.sagemaker.description import RULE_KINDS
from stepscope.compat.sagemaker.exceptions import UnexpectedStatusException
from stepscope.compat.sagemaker.stored_job import StoredJob
from stepscope.jobs import control

LOG_TYPES = ("All", "None", "Training", "Rules")

_ENDED = ("Completed", "Failed", "Stopped")


def wait_for(client: Client, name: str) -> dict[str, Any]:
    while (description := client.describe_training_job(TrainingJobName=name))["TrainingJobStatus"] not in _ENDED:
        time.sleep(control.POLL_SECONDS)
    return description


def checked(description: dict[str, Any]) -> dict[str, Any]:
    name, status = description["TrainingJobName"], description["TrainingJobStatus"]
    if status == "Failed":
        message = f"Error for Training job {name}: Failed. Reason: {description['FailureReason']}"
        raise UnexpectedStatusException(message, ["Completed", "Stopped"], status)
    if status == "Stopped":
        logging.getLogger("sagemaker").warning("The job %s was stopped, so its results may be incomplete.", name)
    return description


def print_logs(client: Client, name: str, wait: bool, log_type: str, deadline: float) -> None:
    news = _News(client, name, with_rules=log_type in ("All", "Rules"))
    line_is_open = False
    for piece in control.read_log(StoredJob(name).run, follow=wait):
        if piece and log_type in ("All", "Training"):
            if "Training" not in news.stages and not line_is_open:
                news.tell(until="Training")  # Later stages come after the script's lines.
            sys.stdout.write(piece)
            line_is_open = not piece.endswith("\n")
        elif not piece:
            if not line_is_open:
                news.tell()
            sys.stdout.flush()
            if time.monotonic() > deadline:
                raise TimeoutError(f"the job {name} has not ended within the timeout. It goes on.")
    print(end="\n" * line_is_open)
    description = news.tell()
    if wait:
        checked(description)
        print(f"Training seconds: {description['TrainingTimeInSeconds']}")
        print(f"Billable seconds: {description['BillableTimeInSeconds']}")


class _News:
    """Prints each stage once, and each rule's status when it changes."""

    def __init__(self, client: Client, name: str, with_rules: bool) -> None:
        self._client, self._name, self._with_rules = client, name, with_rules
        self.stages: set[str] = set()
        self._rules: dict[str, str] = {}

    def tell(self, until: str | None = None) -> dict[str, Any]:
        description = self._client.describe_training_job(TrainingJobName=self._name)
        for stage in description["SecondaryStatusTransitions"]:
            if stage["Status"] not in self.stages:
                self.stages.add(stage["Status"])
                start = stage["StartTime"].astimezone(datetime.timezone.utc)
                print(f"{start:%Y-%m-%d %H:%M:%S} {stage['Status']} - {stage['StatusMessage']}")
            if stage["Status"] == until:
                return description
        for status in rule_statuses(description) if self._with_rules else ():
            rule, value = status["RuleConfigurationName"], status["RuleEvaluationStatus"]
            if self._rules.get(rule) != value:
                self._rules[rule] = value
                print(f"{rule}: {value}")
        return description


def rule_statuses(description: dict[str, Any]) -> list[dict[str, Any]]:
    return [status for kind in RULE_KINDS for status in description.get(f"{kind}RuleEvaluationStatuses", [])]
