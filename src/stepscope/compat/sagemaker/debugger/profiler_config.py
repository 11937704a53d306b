"""How often a job samples the machine, what it profiles, and where that goes."""

from __future__ import annotations

from typing import Any

from stepscope.compat.sagemaker.debugger.framework_profile import FrameworkProfile
from stepscope.compat.sagemaker.debugger.profiler import Profiler


class ProfilerConfig:
    def __init__(
        self,
        s3_output_path: str | None = None,
        system_monitor_interval_millis: int | None = None,
        framework_profile_params: FrameworkProfile | None = None,
        profile_params: Profiler | None = None,
        disable_profiler: bool = False,
    ) -> None:
        for name, given, kind in (
            ("framework_profile_params", framework_profile_params, FrameworkProfile),
            ("profile_params", profile_params, Profiler),
        ):
            if not (given is None or isinstance(given, kind)):
                raise AssertionError(f"{name} must be of type {kind.__name__} if specified.")
        if framework_profile_params is not None and profile_params is not None:
            raise ValueError("Give framework_profile_params or profile_params, but not both.")
        self.s3_output_path = s3_output_path
        self.system_monitor_interval_millis = system_monitor_interval_millis
        self.framework_profile_params = framework_profile_params
        self.profile_params = profile_params
        self.disable_profiler = disable_profiler

    def _to_request_dict(self) -> dict[str, Any]:
        request: dict[str, Any] = {}
        if self.s3_output_path is not None and not self.disable_profiler:
            request["S3OutputPath"] = self.s3_output_path
        request["DisableProfiler"] = self.disable_profiler
        if self.system_monitor_interval_millis is not None:
            request["ProfilingIntervalInMilliseconds"] = self.system_monitor_interval_millis
        if (profile := self.profile_params or self.framework_profile_params) is not None:
            request["ProfilingParameters"] = profile.profiling_parameters
        return request

    @classmethod
    def _to_profiler_disabled_request_dict(cls) -> dict[str, Any]:
        return {"DisableProfiler": True}
