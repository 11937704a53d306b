"""Which findings an action waits for: those of some rules, or of some severity or worse."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from stepscope.format.errors import unknown_name
from stepscope.rules.finding import SEVERITIES, Finding


def plain_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class Trigger:
    names: frozenset[str]

    @classmethod
    def on(cls, names: Iterable[str]) -> Trigger:
        return cls(frozenset(map(plain_name, names)))

    def check(self, rules: Iterable[str]) -> None:
        known = {*rules, *SEVERITIES}
        if unknown := self.names - known:
            raise unknown_name("rule or severity", min(unknown), known)

    def matches(self, findings: Iterable[Finding]) -> list[Finding]:
        """Worst first. A symptom counts by its rule. Its severity is never worse than that of its cause."""
        matched = []
        for cause in findings:
            if cause.rule in self.names or self.names.intersection(SEVERITIES[cause._rank :]):
                matched.append(cause)
            matched += [symptom for symptom in cause.symptoms if symptom.rule in self.names]
        return matched
