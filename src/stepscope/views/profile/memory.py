"""What held the memory at the latest census, and what has grown since the first."""

from __future__ import annotations

from typing import NamedTuple

from stepscope.rules.memory import holdings
from stepscope.store.tables import Event
from stepscope.views import wording
from stepscope.views.profile.recording import Recording
from stepscope.views.table import Table, table


class _Pair(NamedTuple):
    first: Event
    last: Event

    @property
    def devices(self) -> list[str]:
        """Accelerators first."""
        return sorted(self.last.data["devices"], key=lambda device: device == "cpu")

    def used(self, census: Event, device: str) -> float:
        return sum(size for _, size in holdings.shares(census, device))


def _shown(recording: Recording) -> _Pair | None:
    """The first and the latest census of the worker that holds most, since ranks are mostly alike."""
    censuses: dict[tuple[str, int], list[Event]] = {}
    for event in recording.events("memory"):
        own = censuses.setdefault((event.worker, event.attempt), [])
        # By the end, the script's functions have returned and their variables are gone.
        if recording.covers((event.worker, event.attempt, event.data.get("window", -1))) and not (
            own and event.subject == "end"
        ):
            own.append(event)
    latest = {worker: _Pair(own[0], own[-1]) for (worker, _), own in sorted(censuses.items()) if own}
    return max(latest.values(), key=lambda pair: pair.used(pair.last, pair.devices[0]), default=None)


def _change(size: float) -> str | None:
    return None if abs(size) < 1e3 else ("+" if size > 0 else "-") + wording.size(abs(size))


def summary(recording: Recording) -> str | None:
    if (pair := _shown(recording)) is None:
        return None
    parts = []
    for device in pair.devices:
        used, facts = pair.used(pair.last, device), pair.last.data["devices"][device]
        notes = [f"{wording.size(facts[key])} {key}" for key in ("peak", "reserved", "total") if key in facts]
        if pair.first is not pair.last:
            change = _change(used - pair.used(pair.first, device)) or "no change"
            notes.insert(0, f"{change} since step {pair.first.step:,}")
        aside = f" ({', '.join(notes)})" if notes else ""
        parts.append(f"{wording.size(used)} on {'the host' if device == 'cpu' else device}{aside}")
    who = "the process" if pair.last.worker == "main" else pair.last.worker
    cut = "" if pair.last.data["complete"] else " The census ran out of time, so some holders are missing."
    return f"At step {pair.last.step:,}, {who} held {' and '.join(parts)}.{cut}"


def by_kind(recording: Recording) -> Table | None:
    if (pair := _shown(recording)) is None:
        return None
    rows = [
        (kind, size, size - dict(holdings.shares(pair.first, device)).get(kind, 0), device)
        for device in pair.devices
        for kind, size in holdings.shares(pair.last, device)
    ]
    return table(
        "Memory by kind",
        {
            "Kind": [kind for kind, *_ in rows],
            "Size": [wording.size(size) for _, size, _, _ in rows],
            "Change": [_change(change) for _, _, change, _ in rows],
            "Device": [device if len(pair.devices) > 1 else None for *_, device in rows],
        },
        words=["Kind", "Device"],
        bars=[size / pair.used(pair.last, device) for _, size, _, device in rows],
    )


def by_holder(recording: Recording) -> Table | None:
    if (pair := _shown(recording)) is None:
        return None
    holders = pair.last.data["holders"]
    return table(
        "Your variables",
        {
            "Variable": [holder["name"] for holder in holders],
            "Size": [wording.size(holdings.size_on(holder)) for holder in holders],
            "Change": [_change(holdings.gain(holder, pair.first)) for holder in holders],
            "Added to at": [holder.get("where") for holder in holders],
            "Items": [f"{holder['items']:,}" if "items" in holder else None for holder in holders],
            "Graphs": [f"{holder['graphs']:,}" if holder.get("passes", 0) > 2 else None for holder in holders],
            "Device": [max(h["bytes"], key=h["bytes"].get) if len(pair.devices) > 1 else None for h in holders],
        },
        names=["Variable", "Added to at"],
        words=["Device"],
        note="Without the model and its optimizer. A long container's size is estimated from a sample.",
    )
