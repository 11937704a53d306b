"""The step, forward and backward tracks of one worker, which it has at every step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from stepscope.compat.smdebug.profiler.records import Ints, micros
from stepscope.compat.smdebug.profiler.tracks.events import BACKWARD, FORWARD, STEP, events

COLUMNS = [
    "worker", "attempt", "mode", "step", "train_step", "time", "model",
    "duration_ms", "data_ms", "forward_ms", "backward_ms", "optimizer_ms", "communication_ms",
]  # fmt: skip

_SLACK_US = 20  # Steps and spans get their times from different readings of the clock.


def step_events(steps: pd.DataFrame, spans: pd.DataFrame) -> Iterator[pa.Table]:
    """A row has only each phase's total. A training step ends with its update, so its phases are laid from there."""
    track = steps["mode"].cat.rename_categories(lambda mode: STEP + mode.upper())
    yield events(steps, track, track)

    data, forward, backward, optimizer, communication = (
        micros(steps[f"{phase}_ms"].fillna(0).clip(lower=0) / 1e3)
        for phase in ("data", "forward", "backward", "optimizer", "communication")
    )
    first, last = steps["start"].to_numpy(), steps["end"].to_numpy()
    backward_start = last - optimizer - communication - backward
    forward_start = np.where(steps["mode"] == "train", backward_start - forward, first + data)
    model = steps["model"].cat.set_categories([*{*steps["model"].cat.categories, "model"}]).fillna("model")
    phases = ((FORWARD, "forward", forward_start, forward), (BACKWARD, "backward", backward_start, backward))
    for name, phase, estimate, duration in phases:
        seen = spans["start"][(spans["kind"] == "phase") & (spans["name"] == phase)].to_numpy()
        start = np.maximum(np.minimum(_first_within(seen, first, last, estimate), last - duration), first)
        yield events(steps, name, model, start=start, end=start + duration).filter(pa.array(duration > 0))


def _first_within(moments: Ints, first: Ints, last: Ints, otherwise: Ints) -> Ints:
    following = np.append(moments, 2**62)[np.searchsorted(moments, first - _SLACK_US)]
    return np.where(following < last - _SLACK_US, following, otherwise)
