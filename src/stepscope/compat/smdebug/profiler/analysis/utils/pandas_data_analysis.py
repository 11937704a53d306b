"""Statistics of the frames that `PandasFrame` gives."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.metrics_reader_base import listed
from stepscope.compat.smdebug.profiler.system_metrics import GPU_MEMORY, IO_WAIT
from stepscope.compat.smdebug.profiler.tracks.events import BACKWARD, FORWARD, STEP

_FIGURES = ("mean", "min", "max", "p50", "p95", "p99")
_RANGES = ((90, 100), (10, 90), (0, 10))
_SHORTEST_GAP_US = 1000  # One step follows another at once, but for the clock's jitter.

_Choice = TypeVar("_Choice", bound=Enum)


class StatsBy(Enum):
    TRAINING_PHASE = "training_phase"
    FRAMEWORK_METRICS = "framework_metric"
    PROCESS = "process"


class Resource(Enum):
    CPU = "cpu"
    GPU = "gpu"
    IO = "i/o"
    NETWORK = "network"
    MEMORY = "memory"


class JobStats(dict[str, Any]):
    def __repr__(self) -> str:
        return pd.Series(dict(self), dtype=object).to_string()


class PandasFrameAnalysis:
    def __init__(self, system_df: pd.DataFrame, framework_df: pd.DataFrame) -> None:
        self.sys_metrics_df, self.framework_metrics_df = system_df, framework_df
        # Programs go on to use this column in their own frame.
        framework_df["duration_us"] = framework_df["end_time_us"] - framework_df["start_time_us"]

    def _steps(self) -> pd.DataFrame:
        return self.framework_metrics_df[self.framework_metrics_df["process"].str.startswith(STEP)]

    def get_job_statistics(self) -> JobStats:
        """Durations are microseconds. The loop lasts from the first step to the last."""
        steps, samples = self._steps(), self.sys_metrics_df
        if steps.empty:
            raise SMDebugValueError(f"the framework frame has no steps. Wait for one, and select '{STEP}TRAIN'.")
        first = steps.iloc[int(steps["start_time_us"].argmin())]
        last = steps.iloc[int(steps["end_time_us"].argmax())]
        loop = (first["start_time_us"], first["start_time"]), (last["end_time_us"], last["end_time"])
        times = samples["timestamp_us"]
        places = [] if samples.empty else [int(times.argmin()), int(times.argmax())]
        moments = [*loop, *samples.iloc[places][["timestamp_us", "timestamp"]].itertuples(index=False, name=None)]
        (start, start_text), (end, end_text) = min(moments), max(moments)
        before, within, after = np.diff([start, loop[0][0], loop[1][0], end]).tolist()
        whole = before + within + after
        parts = {"initialization": before, "training_loop": within, "finalization": after}
        return JobStats(
            start_time=start_text,
            end_time=end_text,
            job_duration=whole,
            training_loop_start=loop[0][1],
            training_loop_end=loop[1][1],
            training_loop_duration=within,
            initialization=before,
            finalization=after,
            **{f"{name}_%": 100 * part / max(whole, 1) for name, part in parts.items()},
        )

    def get_step_statistics(self, by: StatsBy | str = StatsBy.TRAINING_PHASE) -> pd.DataFrame:
        """How long each lasts in one step of one worker, from its first event's start to its last one's end."""
        chosen = _choice(StatsBy, by)
        rows = self._steps() if chosen is StatsBy.TRAINING_PHASE else self.framework_metrics_df
        key = "framework_metric" if chosen is StatsBy.FRAMEWORK_METRICS else "process"
        # These have one event a step. Grouping would join a training step and the batch of evaluation with its number.
        single = rows["process"].str.startswith(STEP) | rows["process"].isin([FORWARD, BACKWARD])
        groups = rows[~single].groupby([key, "nodeID", "pid", "step"])
        extents = (groups["end_time_us"].max() - groups["start_time_us"].min()).rename("duration_us").reset_index()
        durations = pd.concat([rows.loc[single, [key, "duration_us"]], extents[[key, "duration_us"]]])
        return _figures(durations, [key], "duration_us", "duration_{}_us").rename(columns={key: chosen.value})

    def get_utilization_stats(
        self,
        resource: Resource | list[Resource] | None = None,
        by: StatsBy | str | None = None,
        phase: str | list[str] | None = None,
    ) -> pd.DataFrame:
        """A row for each resource that was measured, and for each phase if `by` says so."""
        wanted = _resources(resource, (Resource.CPU, Resource.GPU, Resource.MEMORY, Resource.IO, Resource.NETWORK))
        rows, keys = self._use(wanted), ["type", "nodeID"]
        if by is not None and _choice(StatsBy, by) is StatsBy.TRAINING_PHASE:
            intervals = self.get_training_phase_intervals(phase)
            if intervals is None:
                raise SMDebugValueError(f"the framework frame has no phase {phase or STEP + 'TRAIN'!r}. Select it.")
            places = np.searchsorted(intervals["start_time_us"], rows["timestamp_us"], "right") - 1
            rows = rows.assign(Training_phase=intervals["phase"].array.take(places.clip(0)))
            keys.insert(1, "Training_phase")
        stats = _figures(rows, keys, "value", "utilization_{}").rename(columns={"type": "Resource"})
        return stats.sort_values("Resource", key=lambda kind: kind.map(wanted.index), kind="stable", ignore_index=True)

    def get_device_usage_stats(
        self,
        device: Resource | list[Resource] | None = None,
        utilization_ranges: Sequence[tuple[float, float]] | None = None,
    ) -> pd.DataFrame:
        """How many samples fall in each range. One that fits several counts for the first."""
        try:
            ranges = [(low, high) for low, high in (_RANGES if utilization_ranges is None else utilization_ranges)]
            rows = self._use(_resources(device, (Resource.CPU, Resource.GPU)))
            places = np.select([rows["value"].between(*each) for each in ranges], list(range(len(ranges))), -1)
        except SMDebugValueError:
            raise
        except (TypeError, ValueError):
            raise SMDebugValueError(f"the ranges are {utilization_ranges!r}, but must be like {[*_RANGES]}.") from None
        counts = (
            rows.assign(place=places)[places >= 0].groupby(["type", "nodeID", "place"]).size().unstack(fill_value=0)
        )
        counts = counts[sorted(counts.columns, key=lambda place: ranges[int(place)])]
        names = pd.Index(["type", "nodeID", *(ranges[int(place)] for place in counts.columns)], tupleize_cols=False)
        return counts.reset_index().set_axis(names, axis="columns")

    def _use(self, kinds: list[str]) -> pd.DataFrame:
        """A core's I/O wait and a GPU's memory share the type of its use, but would falsify it."""
        rows = self.sys_metrics_df
        kept = rows["type"].isin(kinds) & ~rows["dimension"].isin([IO_WAIT, GPU_MEMORY])
        return rows.loc[kept, ["type", "nodeID", "timestamp_us", "value"]]

    def get_training_phase_intervals(self, phase: str | list[str] | None = None) -> pd.DataFrame | None:
        """With what lies before, between and after. One phase is given step by step, and several by stretches."""
        rows = self.framework_metrics_df
        rows = self._steps() if phase is None else rows[rows["process"].isin(listed(phase))]
        if rows.empty:
            return None
        rows = rows[["start_time_us", "end_time_us", "process"]].sort_values("start_time_us", kind="stable")
        codes, names = pd.factorize(rows["process"])
        firsts = np.flatnonzero(np.diff(codes, prepend=-1)) if len(names) > 1 else np.arange(len(rows))
        starts, codes = rows["start_time_us"].to_numpy()[firsts], codes[firsts]
        ends = np.maximum.reduceat(rows["end_time_us"].to_numpy(), firsts)

        reached = np.maximum.accumulate(ends)
        gaps = np.flatnonzero(starts[1:] - reached[:-1] >= _SHORTEST_GAP_US)
        between = np.array([[f"Between {min(a, b)} and {max(a, b)}" for a in names] for b in names], object)
        times = [starts[0] - 1, reached[-1] + 1, *self.sys_metrics_df["timestamp_us"].agg(["min", "max"]).dropna()]
        parts = [
            ([min(times)], [starts[0] - 1], [f"Before {names[codes[0]]}"]),
            (starts, ends, names.take(codes)),
            (reached[gaps] + 1, starts[gaps + 1] - 1, between[codes[gaps], codes[gaps + 1]]),
            ([reached[-1] + 1], [max(times)], [f"After {names[codes[-1]]}"]),
        ]
        frames = [pd.DataFrame(dict(zip(("start_time_us", "end_time_us", "phase"), part))) for part in parts]
        frames = [frame for frame in frames if len(frame)]
        return pd.concat(frames).sort_values("start_time_us", kind="stable", ignore_index=True)


def _choice(kind: type[_Choice], given: object) -> _Choice:
    try:
        return kind(given)
    except ValueError:
        raise SMDebugValueError(f"{given!r} must be one of {', '.join(map(str, kind))}.") from None


def _resources(given: object, default: Sequence[Resource]) -> list[str]:
    chosen = default if given is None else given if isinstance(given, (list, tuple)) else [given]
    return [_choice(Resource, each).value for each in chosen]


def _figures(rows: pd.DataFrame, keys: list[str], column: str, naming: str) -> pd.DataFrame:
    found = [
        (*group, values.mean(), *np.percentile(values, [0, 100, 50, 95, 99]))
        for group, values in rows.groupby(keys)[column]
    ]
    return pd.DataFrame(found, columns=[*keys, *map(naming.format, _FIGURES)])
