"""`sagemaker.debugger.rule_configs`: what a request says of the built-in rules, and of their actions."""

from stepscope.compat.smdebug_rulesconfig.actions import SMS, ActionList, Email, StopTraining, is_valid_action_object
from stepscope.compat.smdebug_rulesconfig.debugger_rules import (
    all_zero,
    check_input_images,
    class_imbalance,
    confusion,
    create_xgboost_report,
    dead_relu,
    exploding_tensor,
    feature_importance_overweight,
    get_collection,
    loss_not_decreasing,
    nlp_sequence_ratio,
    overfit,
    overtraining,
    poor_weight_initialization,
    saturated_activation,
    similar_across_runs,
    stalled_training_rule,
    tensor_variance,
    tree_depth,
    unchanged_tensor,
    vanishing_gradient,
    weight_update_ratio,
)
from stepscope.compat.smdebug_rulesconfig.profiler_rules import (
    BatchSize,
    CPUBottleneck,
    GPUMemoryIncrease,
    IOBottleneck,
    LoadBalancing,
    LowGPUUtilization,
    MaxInitializationTime,
    OverallSystemUsage,
    ProfilerReport,
    StepOutlier,
)

__all__ = [
    "SMS", "ActionList", "BatchSize", "CPUBottleneck", "Email", "GPUMemoryIncrease", "IOBottleneck", "LoadBalancing",
    "LowGPUUtilization", "MaxInitializationTime", "OverallSystemUsage", "ProfilerReport", "StepOutlier",
    "StopTraining", "all_zero", "check_input_images", "class_imbalance", "confusion", "create_xgboost_report",
    "dead_relu", "exploding_tensor", "feature_importance_overweight", "get_collection", "is_valid_action_object",
    "loss_not_decreasing", "nlp_sequence_ratio", "overfit", "overtraining", "poor_weight_initialization",
    "saturated_activation", "similar_across_runs", "stalled_training_rule", "tensor_variance", "tree_depth",
    "unchanged_tensor", "vanishing_gradient", "weight_update_ratio",
]  # fmt: skip
