"""The built-in rules, by the name that `rule_to_invoke` gives."""

from __future__ import annotations

from stepscope.compat.sagemaker.evaluation.condition import Condition
from stepscope.compat.sagemaker.evaluation.debugger import data, layers, losses, stall, tensors, trees
from stepscope.compat.sagemaker.evaluation.profiler.report import PARTS, ProfilerReport

DEBUGGER_RULES: dict[str, type[Condition]] = {
    name: value
    for module in (data, layers, losses, stall, tensors, trees)
    for name, value in vars(module).items()
    if isinstance(value, type)
    and issubclass(value, Condition)
    and value.__module__ == module.__name__
    and not name.startswith("_")
}
PROFILER_RULES: dict[str, type[Condition]] = {"ProfilerReport": ProfilerReport, **{rule.name: rule for rule in PARTS}}
