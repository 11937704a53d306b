"""The data loader: its settings, and the times of its workers."""

from __future__ import annotations

from typing import Any

from stepscope.store.tables import Event
from stepscope.views import wording
from stepscope.views.profile.recording import Recording
from stepscope.views.table import Table, milliseconds, table, worded

_ROWS = 20
_STAGES = {"worker_start": "worker start-up", "fetch": "fetch", "collate": "collation", "queue_wait": "queue wait"}
_SETTINGS = {
    "Samples": "samples",
    "Batch size": "batch_size",
    "Workers": "num_workers",
    "Cores": "cores",
    "Prefetch": "prefetch_factor",
    "Persistent": "persistent_workers",
    "Pinned memory": "pin_memory",
}


def _loaders(recording: Recording) -> list[Event]:
    """Each once, however many ranks and epochs made it."""
    distinct = {(e.subject, e.where, *map(e.data.get, _SETTINGS.values())): e for e in recording.events("loader")}
    return list(distinct.values())[:_ROWS]


def summary(recording: Recording) -> str | None:
    """Workers against cores, for the loader that has most."""
    loaders = _loaders(recording)
    if not loaders:
        return None
    data = max(loaders, key=lambda event: event.data.get("num_workers") or 0).data
    workers, cores = data.get("num_workers"), data.get("cores")
    ranks = max((event.data.get("local_ranks") or 1 for event in recording.events("threads")), default=1)
    text = (
        f"Batches are made by {wording.count(workers, 'worker')}"
        if workers
        else "The training thread makes its batches"
    )
    if workers and ranks > 1:
        text += f" for each of {ranks} ranks, {workers * ranks} in all"
    return f"{text}, with {wording.count(cores, 'core')} available." if cores else f"{text}."


def settings(recording: Recording) -> Table | None:
    loaders = _loaders(recording)
    values = {title: [_setting(event.data.get(key)) for event in loaders] for title, key in _SETTINGS.items()}
    datasets, places = [event.subject for event in loaders], [event.where for event in loaders]
    return table("Settings", {"Dataset": datasets, **values, "Where": places}, names=["Dataset", "Where"])


def _setting(value: Any) -> str | None:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else None


def times(recording: Recording) -> Table | None:
    stages = [
        (stage, str(dataset), rows)
        for kind, stage in _STAGES.items()
        for dataset, rows in recording.spans(kind).groupby("name")
    ][:_ROWS]
    durations = [rows["duration_ms"] for _, _, rows in stages]
    datasets = [dataset for _, dataset, _ in stages]
    on_cpu = [rows["cpu_ms"].sum(min_count=1) / (rows["duration_ms"].sum() or 1) for _, _, rows in stages]
    return table(
        "Times",
        {
            "Stage": [stage for stage, _, _ in stages],
            "Dataset": datasets if len(set(datasets)) > 1 else [],
            "Median": milliseconds(values.median() for values in durations),
            "p95": milliseconds(values.quantile(0.95) for values in durations),
            "Longest": milliseconds(values.max() for values in durations),
            "Count": [f"{len(values):,}" for values in durations],
            "On the CPU": worded(on_cpu, wording.percent),
        },
        names=["Dataset"],
        words=["Stage"],
        note="A fetch makes one batch, and ends with its collation. Off the CPU it waits, as for a disk or a core.",
    )


def by_lane(recording: Recording) -> Table | None:
    rows = recording.spans("fetch")
    lanes = rows.groupby(["worker", "lane"])["duration_ms"].agg(["median", "max", "size"])
    if len(lanes) < 2:
        return None
    top, several = lanes.sort_values("median", ascending=False).head(_ROWS), rows["worker"].nunique() > 1
    return table(
        "By loader worker",
        {
            "Worker": [f"{worker}, {lane}" if several else lane for worker, lane in top.index],
            "Median fetch": milliseconds(top["median"]),
            "Longest": milliseconds(top["max"]),
            "Batches": worded(top["size"], "{:,.0f}".format),
        },
        words=["Worker"],
        note="The slowest comes first.",
    )
