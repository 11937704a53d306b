"""The configuration of the profiler that succeeded Debugger's."""

from __future__ import annotations

from stepscope.compat.sagemaker.debugger import profiler_constants as constants


class Profiler:
    """Accepted and echoed. It opens no window: use `FrameworkProfile` for that."""

    def __init__(
        self,
        cpu_profiling_duration: str = constants.CPU_PROFILING_DURATION,
        file_rotation_interval: str = constants.FILE_ROTATION_INTERVAL_DEFAULT,
    ) -> None:
        self.profiling_parameters = {
            "CPUProfilingDuration": str(cpu_profiling_duration),
            "SMPFileRotationSecs": str(file_rotation_interval),
        }
