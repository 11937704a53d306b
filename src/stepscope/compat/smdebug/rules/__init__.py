"""Rules that look at a trial's tensors, one step at a time."""

from stepscope.compat.smdebug.rules.req_tensors import RequiredTensors, RequiredTensorsForTrial
from stepscope.compat.smdebug.rules.rule import Rule
from stepscope.compat.smdebug.rules.rule_invoker import invoke_rule

__all__ = ["RequiredTensors", "RequiredTensorsForTrial", "Rule", "invoke_rule"]
