"""The rules that a job is checked by, built in or the user's own."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from stepscope.compat.sagemaker.debugger import profiler_constants as constants
from stepscope.compat.sagemaker.debugger.hook_config import CollectionConfig
from stepscope.compat.smdebug_rulesconfig.actions import Action, ActionList, is_valid_action_object
from stepscope.compat.smdebug_rulesconfig.profiler_rules import ProfilerReport, ProfilerRuleBase

BUILT_IN_IMAGE = "DEFAULT_RULE_EVALUATOR_IMAGE"  # Until `fit` knows the region.


@dataclass
class RuleBase:
    name: str
    image_uri: str
    instance_type: str | None
    container_local_output_path: str | None
    s3_output_path: str | None
    volume_size_in_gb: int | None
    rule_parameters: dict[str, Any]

    def _request(self) -> dict[str, Any]:
        optional = {
            "InstanceType": self.instance_type,
            "VolumeSizeInGB": self.volume_size_in_gb,
            "LocalPath": self.container_local_output_path,
            "S3OutputPath": self.s3_output_path,
            "RuleParameters": self.rule_parameters,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"RuleConfigurationName": self.name, "RuleEvaluatorImage": self.image_uri, **given}


class Rule(RuleBase):
    """A rule on the saved tensors. Make one with `Rule.sagemaker` or `Rule.custom`."""

    def __init__(
        self,
        name: str,
        image_uri: str,
        instance_type: str | None,
        container_local_output_path: str | None,
        s3_output_path: str | None,
        volume_size_in_gb: int | None,
        rule_parameters: dict[str, Any],
        collections_to_save: list[CollectionConfig],
        actions: Action | ActionList | None = None,
    ) -> None:
        paths = container_local_output_path, s3_output_path
        super().__init__(name, image_uri, instance_type, *paths, volume_size_in_gb, rule_parameters)
        self.collection_configs = collections_to_save
        self.actions = actions

    @classmethod
    def sagemaker(
        cls,
        base_config: Mapping[str, Any],
        name: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        other_trials_s3_input_paths: Iterable[str] | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
        collections_to_save: list[CollectionConfig] | None = None,
        actions: Action | ActionList | None = None,
    ) -> Rule:
        """A built-in rule, such as `rule_configs.overfit()`. `collections_to_save` replaces those that it brings."""
        if (rule_parameters or {}).get("rule_to_invoke") is not None:
            raise RuntimeError("A built-in rule takes no 'rule_to_invoke'. Leave it out, or use Rule.custom.")
        _check_actions(actions)
        if not isinstance(base_config, Mapping):
            raise TypeError(
                f"Rule.sagemaker takes what a function such as rule_configs.overfit() returns, not {base_config!r}. "
                "A class such as rule_configs.ProfilerReport() goes to ProfilerRule.sagemaker."
            )
        built_in = base_config["DebugRuleConfiguration"]
        brought = [
            CollectionConfig(each.get("CollectionName"), each.get("CollectionParameters", {}))
            for each in base_config.get("CollectionConfigurations", ())
        ]
        parameters = {**_trials(other_trials_s3_input_paths), **built_in.get("RuleParameters", {})}
        parameters.update(rule_parameters or {})
        name = name or built_in.get("RuleConfigurationName")
        paths = container_local_output_path, s3_output_path
        return cls(name, BUILT_IN_IMAGE, None, *paths, None, parameters, collections_to_save or brought, actions)

    @classmethod
    def custom(
        cls,
        name: str,
        image_uri: str,
        instance_type: str,
        volume_size_in_gb: int,
        source: str | None = None,
        rule_to_invoke: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        other_trials_s3_input_paths: Iterable[str] | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
        collections_to_save: list[CollectionConfig] | None = None,
        actions: Action | ActionList | None = None,
    ) -> Rule:
        """The class `rule_to_invoke`, a `smdebug.rules.Rule`, of the Python file `source`."""
        _check_actions(actions)
        parameters = _trials(other_trials_s3_input_paths) | _of_source(source, rule_to_invoke, rule_parameters)
        paths = container_local_output_path, s3_output_path
        saved = collections_to_save or []
        return cls(name, image_uri, instance_type, *paths, volume_size_in_gb, parameters, saved, actions)

    def prepare_actions(self, training_job_name: str) -> None:
        if self.actions is None:
            self.rule_parameters.pop("action_json", None)
        else:
            self.actions.update_training_job_prefix_if_not_specified(training_job_name)
            self.rule_parameters["action_json"] = self.actions.serialize()

    def to_debugger_rule_config_dict(self) -> dict[str, Any]:
        return self._request()


class ProfilerRule(RuleBase):
    """A rule on the machine and the step times. Make one with `ProfilerRule.sagemaker` or `ProfilerRule.custom`."""

    @classmethod
    def sagemaker(
        cls,
        base_config: ProfilerRuleBase,
        name: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
    ) -> ProfilerRule:
        """A built-in rule, such as `rule_configs.CPUBottleneck(threshold=80)`."""
        if isinstance(base_config, Mapping):
            raise TypeError("A debugger rule, such as rule_configs.overfit(), goes to Rule.sagemaker.")
        name, paths = name or base_config.rule_name, (container_local_output_path, s3_output_path)
        return cls(name, BUILT_IN_IMAGE, instance_type, *paths, volume_size_in_gb, base_config.rule_parameters)

    @classmethod
    def custom(
        cls,
        name: str,
        image_uri: str,
        instance_type: str,
        volume_size_in_gb: int,
        source: str | None = None,
        rule_to_invoke: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
    ) -> ProfilerRule:
        parameters = _of_source(source, rule_to_invoke, rule_parameters)
        paths = container_local_output_path, s3_output_path
        return cls(name, image_uri, instance_type, *paths, volume_size_in_gb, parameters)

    def to_profiler_rule_config_dict(self) -> dict[str, Any]:
        for key in self.rule_parameters or ():
            self.rule_parameters[key] = str(self.rule_parameters[key])
        return self._request()


class DetailedProfilerProcessingJobConfig(ProfilerRuleBase):
    """Goes with `Profiler`."""

    def __init__(self) -> None:
        super().__init__()
        self.rule_parameters = {"rule_to_invoke": "DetailedProfilerProcessing"}


def get_default_profiler_rule() -> ProfilerRule:
    """The report that a job gets when it names no profiler rule."""
    return ProfilerRule.sagemaker(ProfilerReport(), f"ProfilerReport-{int(time.time())}")


def get_default_profiler_processing_job(
    instance_type: str | None = None, volume_size_in_gb: int | None = None
) -> ProfilerRule:
    config, now = DetailedProfilerProcessingJobConfig(), datetime.fromtimestamp(time.time(), timezone.utc)
    name = f"{config.rule_name}-{now:%Y-%m-%d-%H-%M-%S}-{now.microsecond // 1000:03}"
    return ProfilerRule.sagemaker(
        config,
        name,
        instance_type=instance_type or constants.DETAIL_PROF_PROCESSING_DEFAULT_INSTANCE_TYPE,
        volume_size_in_gb=volume_size_in_gb or constants.DETAIL_PROF_PROCESSING_DEFAULT_VOLUME_SIZE,
    )


def _check_actions(actions: object) -> None:
    if actions is not None and not is_valid_action_object(actions):
        raise RuntimeError("`actions` must be of type `Action` or `ActionList`!")


def _trials(paths: Iterable[str] | None) -> dict[str, Any]:
    return {f"other_trial_{index}": path for index, path in enumerate(paths or ())}


def _of_source(source: str | None, rule_to_invoke: str | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if bool(source) != bool(rule_to_invoke):
        raise ValueError("If you provide a source, you must also provide a rule to invoke (and vice versa).")
    return {**({"source_s3_uri": source, "rule_to_invoke": rule_to_invoke} if source else {}), **(given or {})}
