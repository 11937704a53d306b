"""What a rule reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    `severity` is "error" if the result is wrong or the job is dead, "warning" if it very likely costs quality
    or time, and "info" if it is worth knowing. `subject` is the layer, optimizer or loss concerned, and `where`
    the user's `file:line`, if known. `symptoms` holds the findings that this one explains.
    """

    rule: str
    severity: Severity
    step: int
    subject: str
    message: str
    fix: str
    where: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    symptoms: tuple[Finding, ...] = ()

    @property
    def _rank(self) -> int:
        return SEVERITIES.index(self.severity)


def spoken(name: str) -> str:
    """A name as it reads in a sentence. `nn.Sequential` only numbers its layers, and a bare "3" says nothing."""
    return f"layer {name}" if name.replace(".", "").isdecimal() else name
