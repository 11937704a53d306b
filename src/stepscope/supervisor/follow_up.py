"""Opens one short window when a rule fires, so that its finding can name the function or operator to blame."""

from __future__ import annotations

import contextlib
import time

from stepscope.format import control
from stepscope.format.layout import RunFolder
from stepscope.rules.engine import Engine
from stepscope.rules.finding import Finding
from stepscope.store.tables import Tables

STEPS = 3
SECONDS = 2.0
PATIENCE_SECONDS = 8.0  # So long a finding waits for its window, before it is announced without.

_PLANS: dict[str, dict[str, object]] = {
    "operators": {"steps": STEPS},
    "memory": {"steps": STEPS},
    "python": {"steps": STEPS, "seconds": SECONDS, "profiler": "stacks"},  # cProfile would slow the steps.
}


class FollowUp:
    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._asked: set[str] = set()
        self._awaited: dict[str, float] = {}  # By rule, until when.

    def observe(self, new: Tables) -> None:
        for event in new.events("window") if self._awaited else ():
            self._awaited.pop(event.data.get("reason", ""), None)

    def open_for(self, findings: list[Finding], engine: Engine) -> None:
        for finding in findings:
            kind, rule = getattr(engine.rule(finding.rule), "profile", ""), finding.rule
            if not kind or rule in self._asked or finding.evidence.get("attempt", self._attempt) < self._attempt:
                continue
            self._asked.add(rule)
            plan = {"kind": kind, "start": 0, **_PLANS.get(kind, {"steps": STEPS, "seconds": SECONDS})}
            worker = finding.evidence.get("worker", "monitor")
            request = {"profile": [plan], "reason": rule, "workers": None if "monitor" in worker else [worker]}
            with contextlib.suppress(OSError):
                control.send(self._folder, self._attempt, "profile", request)
                self._awaited[rule] = time.monotonic() + PATIENCE_SECONDS

    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def ready(self, findings: list[Finding]) -> list[Finding]:
        self._awaited = {rule: until for rule, until in self._awaited.items() if until > time.monotonic()}
        return [finding for finding in findings if finding.severity == "error" or finding.rule not in self._awaited]
