"""Runs the rules over a run, live or recorded. A rule that crashes is marked, and the others go on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.files import strict_json
from stepscope.format.settings import Settings
from stepscope.rules.causes import arrange
from stepscope.rules.finding import Finding
from stepscope.rules.registry import configured_rules
from stepscope.rules.rule import NoData, Rule
from stepscope.store.reader import Store
from stepscope.store.tables import Tables

Outcome = Literal["fired", "clear", "no_data", "failed"]


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    rules: dict[str, Outcome]
    reasons: dict[str, str]  # Why a rule had no data, or failed.

    def to_json(self) -> str:
        return strict_json({"findings": [asdict(f) for f in self.findings], "rules": self.rules}, indent=2)


class Engine:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.failures: dict[str, Exception] = {}
        self._rules = {rule.name: rule for rule in rules}

    @classmethod
    def for_recorded(cls, settings: Settings) -> Engine:
        """A run's settings can no longer be corrected, so a bad entry fails only the rule that it names."""
        bad: dict[str, Exception] = {}

        def holds(name: str, entry: Settings) -> bool:
            try:
                configured_rules(entry)
            except StepscopeError as error:
                bad[name] = error
                return False
            return True

        ignore = [name for name in settings.ignore if holds(name, Settings(ignore=[name]))]
        rules = {name: own for name, own in settings.rules.items() if holds(name, Settings(rules={name: own}))}
        engine = cls(configured_rules(Settings(ignore=ignore, rules=rules)))
        engine.failures.update(bad)
        return engine

    def observe(self, new: Tables) -> None:
        for name, rule in self._rules.items():
            if name not in self.failures:
                try:
                    rule.observe(new)
                except Exception as error:
                    self.failures[name] = error

    def diagnosis(self) -> Diagnosis:
        findings: list[Finding] = []
        outcomes: dict[str, Outcome] = {}
        reasons = {}
        for name, rule in self._rules.items():
            if name not in self.failures:
                try:
                    found = rule.findings()
                except NoData as need:
                    outcomes[name], reasons[name] = "no_data", str(need)
                except Exception as error:
                    self.failures[name] = error
                else:
                    findings += found
                    outcomes[name] = "fired" if found else "clear"
        for name, failure in self.failures.items():
            outcomes[name], reasons[name] = "failed", reason(failure)
        return Diagnosis(arrange(findings, self._rules), outcomes, reasons)


def diagnose(store: Store, settings: Settings | None = None) -> Diagnosis:
    """Apply the rules to all that a run holds, by default with the settings that it was recorded with."""
    engine = Engine.for_recorded(store.manifest.settings) if settings is None else Engine(configured_rules(settings))
    for new in store.follow().new_rows():
        engine.observe(new)
    return engine.diagnosis()
