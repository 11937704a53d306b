"""The steps' durations, the slowest of them, and how the workers compare."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from stepscope.format.rows import PHASES
from stepscope.views import wording
from stepscope.views.charts import pace, style, training
from stepscope.views.clock import Clock
from stepscope.views.overview import Overview
from stepscope.views.sections.section import Section, chart, percentiles, section, tabs
from stepscope.views.table import Cells, Table, milliseconds, table, worded
from stepscope.views.timing import COUNTS, Timing, Track
from stepscope.views.usage import known

_SLOWEST_ROWS = 8
_WORKER_ROWS = 16
_EVEN = 1.1


class _Slow(NamedTuple):
    ms: float
    median_ms: float
    track: Track
    row: int


def steps(run: Overview) -> Section:
    timing = run.curves.timing
    typical = timing.typical("duration_ms")
    count, lost, slowest = _slow_steps(timing)
    line = "No step took over twice the median."
    if count:
        steps = f"the workers' {len(typical):,} steps" if len(timing.by_worker) > 1 else f"{len(typical):,} steps"
        line = f"{count:,} of {steps} took over twice the median, which cost "
        line += f"{wording.percent(lost / typical.sum())} of their time."
    return section(
        [line if len(typical) > 2 else None, f"stepscope cost {run.cost}."],
        [
            chart("Phases by step", training.phases(run.curves), wide=True),
            chart("Duration by step", pace.durations(run.curves)),
            chart("Durations of typical steps", pace.histogram(typical, "steps", style.BLUE)),
            _durations(timing),
            _slowest(run, slowest),
        ],
    )


def _slow_steps(timing: Timing) -> tuple[int, float, list[_Slow]]:
    """How many there are, the milliseconds that they lost, and the worst."""
    count, lost, found = 0, 0.0, []
    for track in timing.training:
        ms = track["duration_ms"]
        median = float(np.median(ms[track.typical]))
        rows = np.flatnonzero(track.typical & (ms > 2 * median) & (median > 0))
        count, lost = count + len(rows), lost + float((ms[rows] - median).sum())
        found += [_Slow(ms[row], median, track, row) for row in rows[np.argsort(-ms[rows])[:_SLOWEST_ROWS]].tolist()]
    # A slow step holds up every rank. It is told once, by the rank that waited least.
    culprits: dict[tuple[int, int], _Slow] = {}
    for slow in sorted(found, key=lambda slow: slow.track["communication_ms"][slow.row]):
        culprits.setdefault((slow.track.attempt, slow.track["train_step"][slow.row]), slow)
    return count, lost, sorted(culprits.values(), key=lambda slow: -slow.ms)[:_SLOWEST_ROWS]


def _durations(timing: Timing) -> Table | None:
    batches = np.concatenate([track["duration_ms"][~track.train] for track in timing.tracks])
    rows = {"training steps": timing.typical("duration_ms"), "evaluation batches": batches}
    rows = {name: values for name, values in rows.items() if len(values)}
    return table(
        "Durations",
        {
            "Of": rows,
            "Count": [f"{len(values):,}" for values in rows.values()],
            "Mean": milliseconds(values.mean() for values in rows.values()),
            **{title: milliseconds(column) for title, column in percentiles(list(rows.values())).items()},
        },
        words=["Of"],
        note="Typical steps are all but each worker's first and those that a profiling window slowed.",
    )


def _slowest(run: Overview, slowest: list[_Slow]) -> Table | None:
    if not slowest:
        return None
    timing, collections, lines = run.curves.timing, run.recording.spans("gc"), run.curves.sampled_lines
    grown = []
    for slow in slowest:
        extra = {phase: slow.track[f"{phase}_ms"][slow.row] - timing.step[phase] for phase in PHASES}
        grown.append(max(extra, key=extra.__getitem__))
    return table(
        "Slowest steps",
        {
            "Step": [f"{slow.track['train_step'][slow.row]:,}" for slow in slowest],
            "Took": milliseconds(slow.ms for slow in slowest),
            "Times the median": [wording.figure(slow.ms / slow.median_ms) for slow in slowest],
            "Lost in": grown,
            "Worker": [slow.track.worker for slow in slowest] if len(timing.by_worker) > 1 else [],
            "What ran": [_what_ran(slow, timing.clock, collections, lines) for slow in slowest],
        },
        names=["Worker", "What ran"],
        words=["Step", "Lost in"],
    )


def _what_ran(slow: _Slow, clock: Clock, collections: pd.DataFrame, lines: pd.DataFrame) -> str | None:
    def during(rows: pd.DataFrame) -> pd.DataFrame:
        found = np.flatnonzero(rows["step"].to_numpy() == slow.track["train_step"][slow.row])
        # An evaluation before the step bears its number too.
        found = found[clock.seconds(rows["time"].to_numpy()[found]) >= slow.track.end[slow.row] - slow.ms / 1e3]
        keys = zip(rows["worker"].array[found], rows["attempt"].array[found], strict=True)
        return rows.take(found[[key == (slow.track.worker, slow.track.attempt) for key in keys]])

    collections, lines = during(collections), during(lines)
    if len(collections) and collections["duration_ms"].sum() > (slow.ms - slow.median_ms) / 2:
        return "garbage collection"
    if not len(lines):
        return None
    line = lines.iloc[lines["ms"].argmax()]
    return f"{line['function']} ({line['where']})"


def workers(run: Overview) -> Section:
    timing = run.curves.timing
    if len(timing.by_worker) < 2:
        return Section(hint="One process trained, so there are no ranks to compare.")
    means = {name: timing.means(tracks) for name, tracks in timing.by_worker.items()}
    work = {name: _own_work(mean) for name, mean in means.items()}
    names = sorted(work, key=lambda name: -work[name])
    shown = names if len(names) <= _WORKER_ROWS else [*names[: _WORKER_ROWS - 4], *names[-4:]]
    tracks = [timing.by_worker[name] for name in shown]
    note = "Means of a typical step. The worker with most work of its own comes first."
    if len(shown) < len(names):
        note += f" {len(names) - len(shown):,} that lie between the slowest and the fastest are left out."
    peaks = [known(np.concatenate([track["memory_bytes"] for track in own])) for own in tracks]
    by_phase: Cells = {
        "Worker": shown,
        "Own work": milliseconds(work[name] for name in shown),
        **{p.title(): milliseconds(means[name][p] for name in shown) for p in PHASES[:-1] if timing.step[p] > 0},
        **{f"{n.title()}/s": worded((timing.rate(n, own) for own in tracks), wording.rate) for n in COUNTS},
        "Peak memory": worded((peak.max() if len(peak) else math.nan for peak in peaks), wording.size),
    }
    spread = percentiles([timing.typical("duration_ms", own) for own in tracks])
    by_duration: Cells = {
        "Worker": shown,
        "Steps": [f"{sum(int(track.train.sum()) for track in own):,}" for own in tracks],
        "Mean": milliseconds(means[name]["duration"] for name in shown),
        **{title: milliseconds(column) for title, column in spread.items()},
    }
    return section(
        [straggler(timing) or f"No worker has {_EVEN - 1:.0%} more work in a step than is usual among the others."],
        [
            chart("A typical step of each worker", pace.workers(timing), wide=True),
            tabs(
                table("Phases", by_phase, names=["Worker"], note=note),
                table("Durations", by_duration, names=["Worker"]),
            ),
        ],
    )


def straggler(timing: Timing) -> str | None:
    means = {name: timing.means(tracks) for name, tracks in timing.by_worker.items()}
    slowest, *others = sorted(means, key=lambda name: -_own_work(means[name]))
    if not others:
        return None
    usual = {key: float(np.median([means[name][key] for name in others])) for key in means[slowest]}
    if _own_work(means[slowest]) <= _EVEN * _own_work(usual):
        return None
    extra = {phase: means[slowest][phase] - usual[phase] for phase in PHASES if phase != "communication"}
    own, theirs = (wording.duration(_own_work(step) / 1e3) for step in (means[slowest], usual))
    return (
        f"{slowest} works {own} in a step, against {theirs} for the other{'s' * (len(others) > 1)}. "
        f'Most of the difference is in "{max(extra, key=extra.__getitem__)}".'
    )


def _own_work(step: dict[str, float]) -> float:
    return step["duration"] - step["communication"]
