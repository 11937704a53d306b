"""A job's channels, as the SDK takes them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any


class TrainingInput:
    def __init__(
        self,
        s3_data: str,
        distribution: str | None = None,
        compression: str | None = None,
        content_type: str | None = None,
        record_wrapping: str | None = None,
        s3_data_type: str = "S3Prefix",
        instance_groups: Sequence[str] | None = None,
        input_mode: str | None = None,
        attribute_names: Sequence[str] | None = None,
        target_attribute_name: str | None = None,
        shuffle_config: ShuffleConfig | None = None,
        hub_access_config: Mapping[str, Any] | None = None,
        model_access_config: Mapping[str, Any] | None = None,
    ) -> None:
        source = {"S3DataType": s3_data_type, "S3Uri": s3_data}
        if distribution is not None or not target_attribute_name:
            source["S3DataDistributionType"] = distribution or "FullyReplicated"
        source |= given(HubAccessConfig=hub_access_config, ModelAccessConfig=model_access_config)
        self.config: dict[str, Any] = {
            "DataSource": {
                "S3DataSource": source | given(InstanceGroupNames=instance_groups, AttributeNames=attribute_names)
            },
            **given(
                CompressionType=compression,
                ContentType=content_type,
                RecordWrapperType=record_wrapping,
                InputMode=input_mode,
                TargetAttributeName=target_attribute_name,
                ShuffleConfig=shuffle_config and {"Seed": shuffle_config.seed},
            ),
        }


class ShuffleConfig:
    def __init__(self, seed: int) -> None:
        self.seed = seed


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def channel_configs(inputs: object) -> list[dict[str, Any]]:
    """The `InputDataConfig` of what `fit` was given."""
    channels = {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"training": inputs}
    return [{**_config(name, source), "ChannelName": name} for name, source in channels.items()]


def _config(name: object, source: object) -> dict[str, Any]:
    if isinstance(source, TrainingInput):
        return source.config
    if isinstance(source, str) and source.startswith(("s3://", "file://")):
        return TrainingInput(source).config
    example = f"file://{os.path.abspath(source)}" if isinstance(source, (str, os.PathLike)) else "s3://bucket/prefix"
    raise ValueError(f"channel {name!r} is {source!r}. Give a TrainingInput, or a URI such as {example}.")
