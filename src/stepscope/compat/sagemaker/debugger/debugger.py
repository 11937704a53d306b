"""The original has the hook's configuration, the rules and their images in this one module."""

from stepscope.compat import smdebug_rulesconfig as rule_configs
from stepscope.compat.sagemaker.debugger.hook_config import (
    DEBUGGER_FLAG,
    CollectionConfig,
    DebuggerHookConfig,
    TensorBoardOutputConfig,
)
from stepscope.compat.sagemaker.debugger.images import framework_name, get_rule_container_image_uri
from stepscope.compat.sagemaker.debugger.rules import (
    DetailedProfilerProcessingJobConfig,
    ProfilerRule,
    Rule,
    RuleBase,
    get_default_profiler_processing_job,
    get_default_profiler_rule,
)

__all__ = [
    "DEBUGGER_FLAG", "CollectionConfig", "DebuggerHookConfig", "DetailedProfilerProcessingJobConfig", "ProfilerRule",
    "Rule", "RuleBase", "TensorBoardOutputConfig", "framework_name", "get_default_profiler_processing_job",
    "get_default_profiler_rule", "get_rule_container_image_uri", "rule_configs",
]  # fmt: skip
