"""The profiling windows of a run, and how each one ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stepscope.store.tables import Event
from stepscope.views import wording
from stepscope.views.table import Table, table

WindowKey = tuple[str, int, int]  # The worker, the attempt and the window's number.

_OUTCOMES = {"done": "recorded", "limit": "cut short", "yielded": "yielded", "failed": "failed"}
_MOST_ROWS = 60


@dataclass(frozen=True)
class Window:
    key: WindowKey
    kind: str
    reason: str
    request: str | None
    first_step: int
    steps: int
    start: float
    end: float
    outcome: str
    note: str | None
    files: list[str]

    @classmethod
    def of(cls, event: Event) -> Window:
        data = event.data
        return cls(
            (event.worker, event.attempt, data["window"]),
            event.subject,
            data.get("reason") or "",
            data.get("request"),
            data.get("first_step", event.step),
            data.get("steps", 0),
            data.get("start", event.time),
            data.get("end", event.time),
            data.get("outcome", "done"),
            data.get("note"),
            data.get("files") or [],
        )

    @property
    def worker(self) -> str:
        return self.key[0]

    @property
    def extent(self) -> str:
        if self.steps > 1:
            return f"steps {self.first_step:,} to {self.first_step + self.steps - 1:,}"
        if self.steps:
            return f"step {self.first_step:,}"
        return f"at step {self.first_step:,}" if self.first_step else "before the first step"

    @property
    def ending(self) -> str:
        return _OUTCOMES.get(self.outcome, self.outcome) + (f": {self.note}" if self.note else "")


def alike(windows: Sequence[Window]) -> list[list[Window]]:
    """The ranks of a job mostly open the same window, which is then told once."""
    groups: dict[tuple[object, ...], list[Window]] = {}
    for window in sorted(windows, key=lambda window: window.start):
        same = (window.key[1], window.kind, window.extent, window.reason, window.request, window.ending)
        groups.setdefault(same, []).append(window)
    return list(groups.values())


def workers_of(group: Sequence[Window]) -> str:
    return wording.some(wording.in_order({window.worker for window in group}))


def in_brief(windows: Sequence[Window]) -> str | None:
    """Each kind that was recorded, and those that went wrong first, since the line may be cut."""
    kinds: dict[str, dict[str, None]] = {}
    for window in sorted(windows, key=lambda window: (window.outcome == "done", window.start)):
        kinds.setdefault(window.outcome, {})[window.kind] = None
    return "; ".join(f"{', '.join(k)} {_OUTCOMES.get(outcome, outcome)}" for outcome, k in kinds.items()) or None


def listing(windows: Sequence[Window]) -> Table | None:
    groups = alike(windows)
    kept = {id(group) for group in sorted(groups, key=lambda group: group[0].outcome == "done")[:_MOST_ROWS]}
    shown = [group for group in groups if id(group) in kept]
    return table(
        "Windows",
        {
            "Kind": [group[0].kind for group in shown],
            "When": [group[0].extent for group in shown],
            "Open for": [wording.duration(max(w.end - w.start for w in group)) for group in shown],
            "Outcome": [group[0].ending for group in shown],
            "Opened by": [group[0].reason for group in shown],
            "Workers": [workers_of(group) if group[0].worker != "main" else None for group in shown],
            "Files": [wording.some([file for window in group for file in window.files], 2) for group in shown],
        },
        names=["Files"],
        words=["Kind", "When", "Outcome", "Opened by", "Workers"],
        note=f"{len(groups) - len(shown):,} more are in the table `events`." if len(shown) < len(groups) else "",
    )
