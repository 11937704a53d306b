"""A real training whose profiling is changed while it runs."""

import itertools
import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
from support.commands import wait_until, write
from support.estimators import GATED_TRAINING, estimator, wait_for_stage

from stepscope.compat import sagemaker
from stepscope.compat.sagemaker.debugger import (
    DebuggerHookConfig,
    DetailedProfilingConfig,
    FrameworkProfile,
    ProfilerConfig,
    ProfilerRule,
    Rule,
    get_rule_container_image_uri,
    rule_configs,
)
from stepscope.compat.sagemaker.exceptions import client_error
from stepscope.compat.sagemaker.mxnet import MXNet
from stepscope.compat.sagemaker.stored_job import StoredJob
from stepscope.compat.sagemaker.utils import unique_name_from_base
from stepscope.compat.smdebug.trials import create_trial
from stepscope.store.reader import Store

# The training begins once the file `start` exists.
HELD_TRAINING = GATED_TRAINING.replace(
    "model = ", "while not os.path.exists(gate.replace('finish', 'start')):\n    time.sleep(0.05)\nmodel = ", 1
)


class Training:
    def __init__(self, **options):
        session, name = sagemaker.Session(), unique_name_from_base("updated")
        write("data/rows", "1")
        gate = {"gate": str(Path("finish").absolute())}
        self.estimator = estimator(HELD_TRAINING, MXNet, hyperparameters=gate, sagemaker_session=session, **options)
        inputs = {channel: session.upload_data(path="data", key_prefix=channel) for channel in ("train", "test")}
        self.estimator.fit(inputs=inputs, job_name=name, wait=False)
        self.job = self.estimator.latest_training_job
        self.first = self.job.describe()
        wait_for_stage(self.job)
        stages = session.sagemaker_client.describe_training_job(TrainingJobName=name)["SecondaryStatusTransitions"]
        assert stages[-1]["StatusMessage"] == "Training image download completed. Training in progress."
        self.store = Store(StoredJob(name).run.path)

    def train(self, steps):
        Path("start").touch()
        wanted = len(self.store.frame("steps")) + steps
        wait_until(lambda: len(self.store.frame("steps")) >= wanted)

    def finish(self):
        Path("finish").touch()
        self.job.wait(logs=False)

    def windows(self):
        """The kind and first step of those that the request asked for."""
        events = self.store.frame("events").query("kind == 'window'")
        windows = [(kind, json.loads(data)) for kind, data in zip(events.subject, events.data, strict=True)]
        return [(kind, data["first_step"]) for kind, data in windows if data["reason"] == "settings" and data["steps"]]

    def sample_times(self):
        return np.sort(self.store.frame("system")["time"].to_numpy())


def assert_is_the_automatic_report(description):
    rule = description["ProfilerRuleConfigurations"][0]
    assert re.fullmatch(r"ProfilerReport-\d+", rule["RuleConfigurationName"])
    assert rule["RuleEvaluatorImage"] == get_rule_container_image_uri(sagemaker.Session().boto_region_name)
    assert rule["RuleParameters"] == {"rule_to_invoke": "ProfilerReport"}


def test_framework_metrics_can_be_switched_off_while_tensors_and_system_metrics_go_on():
    bucket = f"s3://{sagemaker.Session().default_bucket()}"
    rules = [
        Rule.sagemaker(rule_configs.vanishing_gradient()),
        Rule.sagemaker(base_config=rule_configs.all_zero(), rule_parameters={"tensor_regex": ".*"}),
        ProfilerRule.sagemaker(rule_configs.ProfilerReport(), name="MyReport"),
    ]
    hook = DebuggerHookConfig(s3_output_path=f"{bucket}/tensors")
    profiler = ProfilerConfig(f"{bucket}/system", 1000, FrameworkProfile())
    training = Training(rules=rules, debugger_hook_config=hook, profiler_config=profiler)
    first, mx = training.first, training.estimator
    assert (first["ProfilerConfig"], first["DebugHookConfig"]) == (profiler._to_request_dict(), hook._to_request_dict())
    assert first["ProfilingStatus"] == "Enabled"
    (report,) = first["ProfilerRuleConfigurations"]
    assert (report["RuleConfigurationName"], report["RuleEvaluatorImage"]) == ("MyReport", mx.rules[0].image_uri)
    assert report["RuleParameters"] == {"rule_to_invoke": "ProfilerReport"}
    described = [
        (rule["RuleConfigurationName"], rule["RuleEvaluatorImage"]) for rule in first["DebugRuleConfigurations"]
    ]
    assert described == [(rule.name, rule.image_uri) for rule in mx.debugger_rules]

    mx.update_profiler(disable_framework_metrics=True)
    assert training.job.describe()["ProfilerConfig"]["ProfilingParameters"] == {}
    training.train(30)
    training.finish()
    assert training.windows() == [] and len(training.sample_times()) > 1
    assert mx.latest_job_debugger_artifacts_path() == f"{bucket}/tensors/{training.job.name}/debug-output"
    assert len(create_trial(mx.latest_job_debugger_artifacts_path()).tensor_names(collection="gradients")) == 4
    assert [status["RuleConfigurationName"] for status in training.job.rule_job_summary()] == [r.name for r in rules]


def test_new_framework_metrics_take_the_place_of_the_old():
    profiler = ProfilerConfig(framework_profile_params=FrameworkProfile(start_step=1, num_steps=5))
    training = Training(profiler_config=profiler)
    assert training.first["ProfilerConfig"]["ProfilingParameters"] == profiler._to_request_dict()["ProfilingParameters"]
    training.train(30)
    before = training.windows()
    assert sorted(before) == [(kind, 1) for kind in ("collectives", "dataloader", "operators", "python")]

    new = FrameworkProfile(detailed_profiling_config=DetailedProfilingConfig(profile_default_steps=True))
    training.estimator.update_profiler(framework_profile_params=new)
    description = training.job.describe()
    assert description["ProfilerConfig"]["ProfilingParameters"] == new.profiling_parameters
    assert_is_the_automatic_report(description)
    wait_until(lambda: len(training.windows()) > len(before))
    training.finish()
    ((kind, step),) = set(training.windows()) - set(before)
    assert kind == "operators" and step >= 30


def test_a_rule_is_added_and_the_interval_changes_and_monitoring_is_switched_off_and_on():
    profiler = ProfilerConfig(f"s3://{sagemaker.Session().default_bucket()}/system", 60000)
    training = Training(profiler_config=profiler)
    mx = training.estimator
    assert training.first["ProfilerConfig"] == profiler._to_request_dict()
    assert_is_the_automatic_report(training.first)
    training.train(10)
    assert len(training.sample_times()) < 4

    with pytest.raises(client_error(), match="must be one of 100, 200"):
        mx.update_profiler(system_monitor_interval_millis=7)
    mx.update_profiler(rules=[ProfilerRule.sagemaker(rule_configs.CPUBottleneck())], system_monitor_interval_millis=500)
    description = training.job.describe()
    assert description["ProfilerConfig"]["S3OutputPath"] == profiler.s3_output_path
    assert description["ProfilerConfig"]["ProfilingIntervalInMilliseconds"] == 500
    assert_is_the_automatic_report(description)
    wait_until(lambda: len(training.sample_times()) >= 7)  # At the old interval, that would outlast the wait.

    with pytest.raises(ValueError, match=r"^Debugger monitoring is already enabled\."):
        mx.enable_default_profiling()
    mx.disable_profiling()
    assert (training.job.describe()["ProfilingStatus"], mx.latest_job_profiler_artifacts_path()) == ("Disabled", None)
    wait_until(lambda: time.time() - training.sample_times()[-1] > 2.5)
    count = len(training.sample_times())
    mx.enable_default_profiling()
    wait_until(lambda: len(training.sample_times()) > count + 1)
    training.finish()
    assert max(b - a for a, b in itertools.pairwise(training.sample_times()[count - 1 :])) > 2.5
    statuses = training.job.rule_job_summary()
    assert [status["RuleConfigurationName"] for status in statuses][1:] == ["CPUBottleneck"]
    assert {status["RuleEvaluationStatus"] for status in statuses} == {"NoIssuesFound"}
