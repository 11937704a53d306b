"""The arguments of the estimator that would have made a stored job."""

from __future__ import annotations

from typing import Any

from stepscope.compat.sagemaker.container import decoded
from stepscope.compat.sagemaker.debugger import (
    CollectionConfig,
    DebuggerHookConfig,
    ProfilerConfig,
    TensorBoardOutputConfig,
)
from stepscope.compat.sagemaker.distribution import distribution_of
from stepscope.compat.sagemaker.stored_job import StoredJob


def arguments_of(job: StoredJob) -> dict[str, Any]:
    request = job.request()
    values, local, resources = decoded(request["HyperParameters"]), request["Local"], request["ResourceConfig"]
    algorithm, profiler = request["AlgorithmSpecification"], request["ProfilerConfig"]
    hook, board = request.get("DebugHookConfig"), request.get("TensorBoardOutputConfig")
    has_versions = local["FrameworkVersion"] and local["PyVersion"]
    return {
        "role": request["RoleArn"],
        "entry_point": values["sagemaker_program"],
        "source_dir": values["sagemaker_submit_directory"],
        "hyperparameters": {key: value for key, value in values.items() if not key.startswith("sagemaker_")},
        "distribution": distribution_of(values) or None,
        "environment": request.get("Environment"),
        "image_uri": None if has_versions else algorithm["TrainingImage"],
        "framework_version": local["FrameworkVersion"],
        "py_version": local["PyVersion"],
        "python": local["Python"],
        "instance_count": resources["InstanceCount"],
        "instance_type": resources["InstanceType"],
        "volume_size": resources["VolumeSizeInGB"],
        "max_run": request["StoppingCondition"]["MaxRuntimeInSeconds"],
        "input_mode": algorithm["TrainingInputMode"],
        "metric_definitions": algorithm.get("MetricDefinitions"),
        "output_path": request["OutputDataConfig"]["S3OutputPath"],
        "checkpoint_s3_uri": request.get("CheckpointConfig", {}).get("S3Uri"),
        "checkpoint_local_path": request.get("CheckpointConfig", {}).get("LocalPath"),
        "debugger_hook_config": False if hook is None else _hook(hook),
        "tensorboard_output_config": board and TensorBoardOutputConfig(board["S3OutputPath"], board.get("LocalPath")),
        "profiler_config": ProfilerConfig(
            profiler.get("S3OutputPath"),
            profiler.get("ProfilingIntervalInMilliseconds"),
            disable_profiler=bool(profiler.get("DisableProfiler")),
        ),
    }


def _hook(config: dict[str, Any]) -> DebuggerHookConfig:
    collections = [
        CollectionConfig(each["CollectionName"], each.get("CollectionParameters"))
        for each in config.get("CollectionConfigurations", [])
    ]
    return DebuggerHookConfig(
        config["S3OutputPath"], config.get("LocalPath"), config.get("HookParameters"), collections
    )
