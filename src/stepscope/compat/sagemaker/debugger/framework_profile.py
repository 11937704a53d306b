"""What to profile inside the training process."""

from __future__ import annotations

from stepscope.compat.sagemaker.debugger import profiler_constants as constants
from stepscope.compat.sagemaker.debugger.metrics_config import (
    DataloaderProfilingConfig,
    DetailedProfilingConfig,
    HorovodProfilingConfig,
    PythonProfilingConfig,
    SMDataParallelProfilingConfig,
)
from stepscope.compat.sagemaker.debugger.utils import ErrorMessages

ALL_METRIC_CONFIGS = [
    DetailedProfilingConfig,
    DataloaderProfilingConfig,
    PythonProfilingConfig,
    HorovodProfilingConfig,
    SMDataParallelProfilingConfig,
]


class FrameworkProfile:
    """The configs that are given. Without any it is all five: over the given range, or else at their default steps."""

    def __init__(
        self,
        local_path: str = constants.BASE_FOLDER_DEFAULT,
        file_max_size: int = constants.MAX_FILE_SIZE_DEFAULT,
        file_close_interval: float = constants.CLOSE_FILE_INTERVAL_DEFAULT,
        file_open_fail_threshold: int = constants.FILE_OPEN_FAIL_THRESHOLD_DEFAULT,
        detailed_profiling_config: DetailedProfilingConfig | None = None,
        dataloader_profiling_config: DataloaderProfilingConfig | None = None,
        python_profiling_config: PythonProfilingConfig | None = None,
        horovod_profiling_config: HorovodProfilingConfig | None = None,
        smdataparallel_profiling_config: SMDataParallelProfilingConfig | None = None,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
    ) -> None:
        ErrorMessages.INVALID_LOCAL_PATH.unless(isinstance(local_path, str))
        ErrorMessages.INVALID_FILE_MAX_SIZE.unless(isinstance(file_max_size, int) and file_max_size > 0)
        ErrorMessages.INVALID_FILE_CLOSE_INTERVAL.unless(
            isinstance(file_close_interval, (int, float)) and file_close_interval > 0
        )
        ErrorMessages.INVALID_FILE_OPEN_FAIL_THRESHOLD.unless(
            isinstance(file_open_fail_threshold, int) and file_open_fail_threshold > 0
        )
        given = (
            detailed_profiling_config,
            dataloader_profiling_config,
            python_profiling_config,
            horovod_profiling_config,
            smdataparallel_profiling_config,
        )
        span = start_step, num_steps, start_unix_time, duration
        configs = [config for config in given if config is not None] or [
            kind(*span, profile_default_steps=all(each is None for each in span)) for kind in ALL_METRIC_CONFIGS
        ]
        self.profiling_parameters = {
            "LocalPath": local_path,
            "RotateMaxFileSizeInBytes": str(file_max_size),
            "RotateFileCloseIntervalInSeconds": str(file_close_interval),
            "FileOpenFailThreshold": str(file_open_fail_threshold),
            **{config.name: config.to_json_string() for config in configs},
        }
