"""Which tensors a job saves, and where."""

from __future__ import annotations

from typing import Any

DEBUGGER_FLAG = "USE_SMDEBUG"


def _given(**entries: Any) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


class CollectionConfig:
    """A collection to save. `parameters` are texts, such as `{"save_interval": "10", "include_regex": "relu"}`."""

    def __init__(self, name: str, parameters: dict[str, str] | None = None) -> None:
        self.name = name
        self.parameters = parameters

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CollectionConfig):
            raise TypeError("CollectionConfig is only comparable with other CollectionConfig objects.")
        return (self.name, self.parameters) == (other.name, other.parameters)

    def __hash__(self) -> int:
        return hash((self.name, frozenset((self.parameters or {}).items())))

    def _to_request_dict(self) -> dict[str, Any]:
        return {"CollectionName": self.name, **_given(CollectionParameters=self.parameters)}


class DebuggerHookConfig:
    """The hook that a job attaches to the script. `hook_parameters` hold for each collection that has no own."""

    def __init__(
        self,
        s3_output_path: str | None = None,
        container_local_output_path: str | None = None,
        hook_parameters: dict[str, str] | None = None,
        collection_configs: list[CollectionConfig] | None = None,
    ) -> None:
        self.s3_output_path = s3_output_path
        self.container_local_output_path = container_local_output_path
        self.hook_parameters = hook_parameters
        self.collection_configs = collection_configs

    def _to_request_dict(self) -> dict[str, Any]:
        collections = self.collection_configs
        return {"S3OutputPath": self.s3_output_path} | _given(
            LocalPath=self.container_local_output_path,
            HookParameters=self.hook_parameters,
            CollectionConfigurations=None if collections is None else [each._to_request_dict() for each in collections],
        )


class TensorBoardOutputConfig:
    def __init__(self, s3_output_path: str, container_local_output_path: str | None = None) -> None:
        self.s3_output_path = s3_output_path
        self.container_local_output_path = container_local_output_path

    def _to_request_dict(self) -> dict[str, Any]:
        return {"S3OutputPath": self.s3_output_path, **_given(LocalPath=self.container_local_output_path)}
