"""Which tensors a run has at which steps. Rows stay in Arrow until their tensor is asked for."""

from __future__ import annotations

import bisect
import os
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stepscope.compat.smdebug.core.config_constants import INCOMPLETE_STEP_WAIT_WINDOW_KEY
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.trials.history import History, listed
from stepscope.compat.smdebug.trials.sources import Restart, Source

_MODES = {mode.name.lower(): mode for mode in ModeKeys}


class _Chunk(NamedTuple):
    rows: pa.Table
    steps: NDArray[np.int64]
    first: int
    last: int
    places: dict[str, NDArray[Any]]


class Index:
    def __init__(self, source: Source, range_steps: tuple[int | None, int | None]) -> None:
        self.source = source
        self._range = range_steps
        window = os.environ.get(INCOMPLETE_STEP_WAIT_WINDOW_KEY, "")
        self._window = int(window) if window.isdecimal() else 1000
        self._clear()

    def _clear(self) -> None:
        self.modes: dict[int, ModeKeys] = {}  # These two by global step.
        self.mode_steps: dict[int, int] = {}
        self.globals: dict[ModeKeys, dict[int, int]] = {}
        self.names: dict[str, None] = {}
        self.last_complete = -1
        # Steps at which only scalars were logged are left out, since programs expect all tensors at each.
        self.listed: dict[ModeKeys, list[int]] = {mode: [] for mode in ModeKeys}
        self._reached: dict[str, int] = {}
        self._chunks: list[_Chunk] = []
        self._histories: dict[str, History] = {}

    def refresh(self) -> None:
        for new in self.source.new_rows():
            if isinstance(new, Restart):
                self._forget(new)
            else:
                self._add(new)
        steps = self.listed[ModeKeys.GLOBAL]
        if steps and self.source.ended:
            self.last_complete = max(self.last_complete, steps[-1])
        elif len(steps) - bisect.bisect(steps, self.last_complete) > self._window:  # A worker has stopped writing.
            self.last_complete = steps[-1 - self._window // 2]

    def _forget(self, restart: Restart) -> None:
        chunks = self._chunks
        if any(
            chunk.last >= restart.step and pc.any(pc.equal(chunk.rows["worker"], restart.worker)).as_py()
            for chunk in chunks
        ):
            self._clear()
            for chunk in chunks:
                others = pc.not_equal(chunk.rows["worker"], restart.worker)
                self._add(chunk.rows.filter(pc.or_(others, pc.less(chunk.rows["step"], restart.step))))

    def _add(self, rows: pa.Table) -> None:
        for limit, test in zip(self._range, (pc.greater_equal, pc.less)):
            rows = rows if limit is None else rows.filter(test(rows["step"], limit))
        if not len(rows):
            return
        steps, names = rows["step"].to_numpy(), rows["name"].combine_chunks().dictionary_encode()
        codes = names.indices.to_numpy()
        places = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        by_name = dict(zip(names.dictionary.to_pylist(), places))
        self._chunks.append(_Chunk(rows, steps, int(steps.min()), int(steps.max()), by_name))
        self.names.update(dict.fromkeys(by_name))
        self._place(rows, steps)
        self._complete(rows, steps)

    def _place(self, rows: pa.Table, steps: NDArray[np.int64]) -> None:
        """A step's first row says which step of which mode it is."""
        distinct, firsts = np.unique(steps, return_index=True)
        is_new = np.array([step not in self.modes for step in distinct.tolist()])
        new = rows.select(["step", "mode", "mode_step"]).take(firsts[is_new])
        for name in new["mode"].unique().to_pylist():
            own, mode = new.filter(pc.equal(new["mode"], name)), _MODES[name]
            numbers, mode_steps = listed(own["step"]), listed(own["mode_step"])
            self.modes.update(dict.fromkeys(numbers, mode))
            self.mode_steps.update(zip(numbers, mode_steps))
            if mode is not ModeKeys.GLOBAL:
                self.globals.setdefault(mode, {}).update(zip(mode_steps, numbers))
        due = np.unique(steps[rows["due"].to_numpy()]).tolist()
        _merge(self.listed[ModeKeys.GLOBAL], due)
        for mode in self.globals:
            _merge(self.listed[mode], sorted({self.mode_steps[step] for step in due if self.modes[step] is mode}))

    def _complete(self, rows: pa.Table, steps: NDArray[np.int64]) -> None:
        """A worker that has written a step has written all of its earlier ones."""
        for worker in rows["worker"].unique().to_pylist():
            last = int(steps[pc.equal(rows["worker"], worker).to_numpy()].max())
            self._reached[worker] = max(self._reached.get(worker, -1), last)
        if len(self._reached) >= self.source.num_workers:
            self.last_complete = max(self.last_complete, sorted(self._reached.values())[-self.source.num_workers])

    def global_step(self, mode: ModeKeys, step: int) -> int | None:
        return step if mode is ModeKeys.GLOBAL else self.globals.get(mode, {}).get(step)

    def names_at(self, steps: list[int]) -> set[str]:
        names: set[str] = set()
        first, last = min(steps, default=0), max(steps, default=-1)
        for chunk in self._chunks:
            if chunk.first <= last and first <= chunk.last:
                names.update(chunk.rows["name"].filter(np.isin(chunk.steps, steps)).unique().to_pylist())
        return names

    def history(self, name: str) -> History:
        history = self._histories.get(name) or self._histories.setdefault(name, History(self.source))
        for chunk in self._chunks[history.chunks :]:
            if name in chunk.places:
                history.extend(chunk.rows.take(chunk.places[name]))
        history.chunks = len(self._chunks)
        return history


def _merge(steps: list[int], more: list[int]) -> None:
    if more:
        place = bisect.bisect_left(steps, more[0])
        steps[place:] = sorted({*steps[place:], *more}) if place < len(steps) else more
