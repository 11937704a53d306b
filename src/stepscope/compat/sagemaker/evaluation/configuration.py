"""One entry of a request's rule configurations, taken apart."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepscope.compat.sagemaker.evaluation.catalog import DEBUGGER_RULES, PROFILER_RULES
from stepscope.compat.sagemaker.evaluation.circumstances import Circumstances, listed
from stepscope.compat.sagemaker.evaluation.condition import Condition
from stepscope.format.errors import StepscopeError, unknown_name

KINDS = ("DebugRuleConfigurations", "ProfilerRuleConfigurations")

_OTHER_TRIAL = re.compile(r"other_trial_(\d+)")


@dataclass(frozen=True)
class Configuration:
    name: str
    is_profiler: bool
    rule: str  # A built-in rule, or a class in `source`.
    source: str | None
    parameters: dict[str, str]
    other_trials: list[str]
    action_json: str
    output_path: str | None

    @classmethod
    def of(cls, entry: Mapping[str, Any], *, is_profiler: bool) -> Configuration:
        given = {key: str(value) for key, value in (entry.get("RuleParameters") or {}).items()}
        numbered = sorted((int(match[1]), key) for key in given if (match := _OTHER_TRIAL.fullmatch(key)))
        others = [given.pop(key) for _, key in numbered] + listed(given.pop("other_trials", ""))
        rule, source = given.pop("rule_to_invoke", ""), given.pop("source_s3_uri", None)
        actions = "" if is_profiler else given.pop("action_json", "")
        name = entry.get("RuleConfigurationName") or ""
        return cls(name, is_profiler, rule, source, given, others, actions, entry.get("S3OutputPath"))

    def built_in(self, job: Circumstances) -> Condition:
        known = PROFILER_RULES if self.is_profiler else DEBUGGER_RULES
        if not self.rule:
            raise StepscopeError("it is only a container image, which cannot run here. Give source and rule_to_invoke.")
        if self.rule not in known:
            error = unknown_name("profiler rule" if self.is_profiler else "debugger rule", self.rule, known)
            raise StepscopeError(f"{error} A rule of your own needs its source, since no image runs here.")
        others = {"other_trials": ",".join(self.other_trials)} if self.other_trials else {}
        return known[self.rule].for_job({**self.parameters, **others}, job)


def configurations(request: Mapping[str, Any]) -> list[Configuration]:
    return [
        Configuration.of(entry, is_profiler=kind != KINDS[0]) for kind in KINDS for entry in request.get(kind) or ()
    ]
