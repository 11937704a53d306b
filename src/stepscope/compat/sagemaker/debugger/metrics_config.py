"""The five kinds of framework profiling, each over a range of steps or of time."""

from __future__ import annotations

from typing import Any

from stepscope.compat.sagemaker.debugger import profiler_constants as constants
from stepscope.compat.sagemaker.debugger.utils import (
    ErrorMessages,
    PythonProfiler,
    convert_json_config_to_string,
    cProfileTimer,
    is_valid_regex,
    is_valid_unix_time,
)

__all__ = [
    "DataloaderProfilingConfig", "DetailedProfilingConfig", "ErrorMessages", "HorovodProfilingConfig",
    "MetricsConfigBase", "PythonProfiler", "PythonProfilingConfig", "SMDataParallelProfilingConfig", "StepRange",
    "TimeRange", "cProfileTimer",
]  # fmt: skip


class StepRange:
    def __init__(self, start_step: int | None, num_steps: int | None) -> None:
        self.start_step = constants.START_STEP_DEFAULT if start_step is None else start_step
        self.num_steps = constants.PROFILING_NUM_STEPS_DEFAULT if num_steps is None else num_steps

    def to_json(self) -> dict[str, Any]:
        return {"StartStep": self.start_step, "NumSteps": self.num_steps}


class TimeRange:
    """Without a start it begins with the first step, and without a duration it lasts one step."""

    def __init__(self, start_unix_time: int | None, duration: float | None) -> None:
        self.start_unix_time = start_unix_time
        self.duration = duration

    def to_json(self) -> dict[str, Any]:
        both = {"StartTimeInSecSinceEpoch": self.start_unix_time, "Duration": self.duration}
        return {key: value for key, value in both.items() if value is not None}


class MetricsConfigBase:
    def __init__(
        self,
        name: str,
        start_step: int | None,
        num_steps: int | None,
        start_unix_time: int | None,
        duration: float | None,
    ) -> None:
        ErrorMessages.INVALID_START_STEP.unless(start_step is None or (isinstance(start_step, int) and start_step >= 0))
        ErrorMessages.INVALID_NUM_STEPS.unless(num_steps is None or (isinstance(num_steps, int) and num_steps > 0))
        ErrorMessages.INVALID_START_UNIX_TIME.unless(
            start_unix_time is None or (isinstance(start_unix_time, int) and is_valid_unix_time(start_unix_time))
        )
        ErrorMessages.INVALID_DURATION.unless(duration is None or (isinstance(duration, (int, float)) and duration > 0))
        by_steps, by_time = (start_step, num_steps) != (None, None), (start_unix_time, duration) != (None, None)
        ErrorMessages.FOUND_BOTH_STEP_AND_TIME_FIELDS.unless(not (by_steps and by_time))
        self.name = name
        self.range = StepRange(start_step, num_steps) if by_steps else TimeRange(start_unix_time, duration)

    def _to_json(self) -> dict[str, Any]:
        return self.range.to_json()

    def to_json_string(self) -> str:
        return convert_json_config_to_string(self._to_json())


class _WithDefaultSteps(MetricsConfigBase):
    _name: str
    _default_start: int
    _default_steps = constants.PROFILING_NUM_STEPS_DEFAULT

    def __init__(
        self,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
        profile_default_steps: bool = False,
    ) -> None:
        ErrorMessages.INVALID_PROFILE_DEFAULT_STEPS.unless(isinstance(profile_default_steps, bool))
        if profile_default_steps or all(each is None for each in (start_step, num_steps, start_unix_time, duration)):
            start_step, num_steps = self._default_start, self._default_steps
        super().__init__(self._name, start_step, num_steps, start_unix_time, duration)


class DetailedProfilingConfig(_WithDefaultSteps):
    """Opens a window of the kind `operators`."""

    _name = constants.DETAILED_PROFILING_CONFIG_NAME
    _default_start = constants.DETAILED_PROFILING_START_STEP_DEFAULT


class DataloaderProfilingConfig(_WithDefaultSteps):
    """Opens a window of the kind `dataloader`, which records all its events, whatever `metrics_regex` says."""

    _name = constants.DATALOADER_PROFILING_CONFIG_NAME
    _default_start = constants.DATALOADER_PROFILING_START_STEP_DEFAULT

    def __init__(
        self,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
        profile_default_steps: bool = False,
        metrics_regex: str = ".*",
    ) -> None:
        super().__init__(start_step, num_steps, start_unix_time, duration, profile_default_steps)
        ErrorMessages.INVALID_METRICS_REGEX.unless(is_valid_regex(metrics_regex))
        self.metrics_regex = metrics_regex

    def _to_json(self) -> dict[str, Any]:
        return {**super()._to_json(), "MetricsRegex": self.metrics_regex}


class PythonProfilingConfig(_WithDefaultSteps):
    """Opens a window of the kind `python`, and profiles the script before its first step and after its last."""

    _name = constants.PYTHON_PROFILING_CONFIG_NAME
    _default_start = constants.PYTHON_PROFILING_START_STEP_DEFAULT
    _default_steps = constants.PYTHON_PROFILING_NUM_STEPS_DEFAULT

    def __init__(
        self,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
        profile_default_steps: bool = False,
        python_profiler: PythonProfiler = PythonProfiler.CPROFILE,
        cprofile_timer: cProfileTimer = cProfileTimer.TOTAL_TIME,
    ) -> None:
        super().__init__(start_step, num_steps, start_unix_time, duration, profile_default_steps)
        timer = cProfileTimer.DEFAULT if profile_default_steps else cprofile_timer
        ErrorMessages.INVALID_PYTHON_PROFILER.unless(isinstance(python_profiler, PythonProfiler))
        ErrorMessages.INVALID_CPROFILE_TIMER.unless(isinstance(timer, cProfileTimer))
        self.python_profiler = python_profiler
        self.cprofile_timer = timer if python_profiler is PythonProfiler.CPROFILE else None

    def _to_json(self) -> dict[str, Any]:
        timer = {} if self.cprofile_timer is None else {"cProfileTimer": self.cprofile_timer.value}
        return {**super()._to_json(), "ProfilerName": self.python_profiler.value, **timer}


class HorovodProfilingConfig(_WithDefaultSteps):
    """Opens a window of the kind `collectives`."""

    _name = constants.HOROVOD_PROFILING_CONFIG_NAME
    _default_start = constants.HOROVOD_PROFILING_START_STEP_DEFAULT


class SMDataParallelProfilingConfig(_WithDefaultSteps):
    """Opens a window of the kind `collectives`."""

    _name = constants.SMDATAPARALLEL_PROFILING_CONFIG_NAME
    _default_start = constants.SMDATAPARALLEL_PROFILING_START_STEP_DEFAULT
