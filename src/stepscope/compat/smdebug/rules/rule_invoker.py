"""The loop that takes a rule through a trial."""

from __future__ import annotations

import itertools

from stepscope.compat.smdebug.exceptions import (
    NoMoreProfilerData,
    RuleEvaluationConditionMet,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from stepscope.compat.smdebug.rules.rule import Rule

PASSED_OVER = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


def invoke_rule(
    rule_obj: Rule, start_step: int | None = 0, end_step: int | None = None, raise_eval_cond: bool = False
) -> None:
    """Try each step before `end_step`. Where the run ends first, this raises `NoMoreData`, which programs catch."""
    for step in itertools.count(start_step or 0) if end_step is None else range(start_step or 0, end_step):
        try:
            rule_obj.invoke(step)
        except PASSED_OVER:
            continue
        except NoMoreProfilerData:
            return
        except RuleEvaluationConditionMet as met:
            if raise_eval_cond:
                raise
            if met.end_of_rule:
                return
