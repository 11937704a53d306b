"""One fault gives one finding: repeats are merged, and symptoms are folded under their cause."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from stepscope.rules.finding import Finding
from stepscope.rules.rule import Rule

# What nearly any fault can lead to.
SYMPTOMS = (
    "class_imbalance", "dead_relu", "loss_not_decreasing", "overfit", "overtraining", "saturated_activation",
    "vanishing_gradient",
)  # fmt: skip
SLACK_STEPS = 10  # A cause may take this much longer to show than its symptom.


def identity(finding: Finding) -> tuple[str, str, str | None]:
    """What stays the same when one fault shows on many ranks, or as its numbers grow."""
    return finding.rule, finding.severity, finding.where


def _when(finding: Finding) -> tuple[int, int]:
    return finding.evidence.get("attempt", 0), finding.step


def _order(finding: Finding) -> tuple[object, ...]:
    worker = finding.evidence.get("worker", "")
    return finding._rank, _when(finding), finding.rule, len(worker), worker, finding.subject


def arrange(findings: Iterable[Finding], rules: Mapping[str, Rule]) -> list[Finding]:
    """The causes, worst first, each holding its symptoms and as severe as the worst of them."""
    distinct: dict[object, Finding] = {}
    for finding in sorted(findings, key=_order):
        distinct.setdefault(identity(finding), finding)
    ordered = list(distinct.values())

    def explains(cause: Finding, symptom: Finding) -> bool:
        return (
            symptom.rule in rules[cause.rule].explains
            and cause.severity != "info"
            and _when(cause) <= (_when(symptom)[0], symptom.step + SLACK_STEPS)
            and not rules[symptom.rule].is_root_cause(symptom)
        )

    def root(finding: Finding, seen: tuple[Finding, ...] = ()) -> Finding:
        cause = next((c for c in ordered if c not in seen and explains(c, finding)), None)
        return finding if cause is None else root(cause, (*seen, finding))

    roots = [root(finding) for finding in ordered]
    causes = []
    for cause in ordered:
        family = [finding for finding, own in zip(ordered, roots, strict=True) if own is cause]
        if family:
            symptoms = tuple(finding for finding in family if finding is not cause)
            causes.append(replace(cause, severity=family[0].severity, symptoms=symptoms))
    return sorted(causes, key=_order)
