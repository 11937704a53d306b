"""What a job is to save, profile and check. These classes only build the request."""

from stepscope.compat import smdebug_rulesconfig as rule_configs
from stepscope.compat.sagemaker.debugger.debugger import (
    DEBUGGER_FLAG,
    CollectionConfig,
    DebuggerHookConfig,
    ProfilerRule,
    Rule,
    RuleBase,
    TensorBoardOutputConfig,
    framework_name,
    get_default_profiler_processing_job,
    get_default_profiler_rule,
    get_rule_container_image_uri,
)
from stepscope.compat.sagemaker.debugger.framework_profile import FrameworkProfile
from stepscope.compat.sagemaker.debugger.metrics_config import (
    DataloaderProfilingConfig,
    DetailedProfilingConfig,
    HorovodProfilingConfig,
    PythonProfilingConfig,
    SMDataParallelProfilingConfig,
)
from stepscope.compat.sagemaker.debugger.profiler import Profiler
from stepscope.compat.sagemaker.debugger.profiler_config import ProfilerConfig
from stepscope.compat.sagemaker.debugger.utils import PythonProfiler, cProfileTimer

__all__ = [
    "DEBUGGER_FLAG", "CollectionConfig", "DataloaderProfilingConfig", "DebuggerHookConfig", "DetailedProfilingConfig",
    "FrameworkProfile", "HorovodProfilingConfig", "Profiler", "ProfilerConfig", "ProfilerRule", "PythonProfiler",
    "PythonProfilingConfig", "Rule", "RuleBase", "SMDataParallelProfilingConfig", "TensorBoardOutputConfig",
    "cProfileTimer", "framework_name", "get_default_profiler_processing_job", "get_default_profiler_rule",
    "get_rule_container_image_uri", "rule_configs",
]  # fmt: skip
