"""The configuration of the profiler that succeeded Debugger's."""

from __future__ import annotations

from stepscope.compat.sagemaker.debugger import profiler_constants as constants


class Profiler:
    """Accepted and echoed. It opens no window: use `FrameworkProfile` for that."""

    def __init__(
        self,
        cpu_profiling_duration: str = str(constants.CPU_PROFILING_DURATION),
        file_rotation_interval: str = str(constants.FILE_ROTATION_INTERVAL_DEFAULT),
    ) -> None:
        self.instanceType = constants.DETAIL_PROF_PROCESSING_DEFAULT_INSTANCE_TYPE
        self.volumeSizeInGB = constants.DETAIL_PROF_PROCESSING_DEFAULT_VOLUME_SIZE
        self.profiling_parameters = {
            "CPUProfilingDuration": str(cpu_profiling_duration),
            "SMPFileRotationSecs": str(file_rotation_interval),
        }
