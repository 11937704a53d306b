"""Which tensors a run has at which steps. Rows stay in Arrow until their tensor is asked for."""

from __future__ import annotations

import bisect
import collections
import os
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stepscope.compat.smdebug.core.config_constants import INCOMPLETE_STEP_WAIT_WINDOW_KEY
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.trials.sources import Kept, Restart, Source

_MODES = {mode.name.lower(): mode for mode in ModeKeys}
_MOMENT = ["step", "worker", "mode", "mode_step", "due"]

Parts = dict[str, Kept]  # "" is the value, and the others are "shape" and the reductions.
History = dict[int, dict[str, Parts]]  # By global step and worker.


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
        self.moments: dict[int, tuple[ModeKeys, int]] = {}
        self.globals: dict[ModeKeys, dict[int, int]] = {}
        self.names: dict[str, None] = {}
        self.last_complete = -1
        # Steps at which only scalars were logged are left out, since programs expect all tensors at each.
        self.listed: dict[ModeKeys, list[int]] = {mode: [] for mode in ModeKeys}
        self._writers: dict[int, set[str]] = collections.defaultdict(set)
        self._chunks: list[_Chunk] = []
        self._histories: dict[str, tuple[int, History]] = {}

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
        moments = rows.select(_MOMENT).group_by(_MOMENT, use_threads=False).aggregate([]).sort_by("step")
        for step, worker, name, mode_step, due in zip(*(_values(moments[column]) for column in _MOMENT)):
            mode, mode_step = self.moments.setdefault(step, (_MODES[name], mode_step))
            if mode is not ModeKeys.GLOBAL:
                self.globals.setdefault(mode, {}).setdefault(mode_step, step)
            if step > self.last_complete:
                self._writers[step].add(worker)
                if len(self._writers[step]) >= self.source.num_workers:
                    self.last_complete = step
                    del self._writers[step]
            if due:
                _insert(self.listed[ModeKeys.GLOBAL], step)
                _insert(self.listed[mode], mode_step)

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
        taken, history = self._histories.get(name, (0, {}))
        if taken < len(self._chunks):
            for chunk in self._chunks[taken:]:
                if name in chunk.places:
                    rows = chunk.rows.take(chunk.places[name])
                    columns = [_values(rows[column]) for column in ("step", "worker", "part", *Kept._fields)]
                    for step, worker, part, *fields in zip(*columns):
                        if (kept := self.source.checked(Kept(*fields))) is not None:
                            history.setdefault(step, {}).setdefault(worker, {})[part] = kept
            self._histories[name] = len(self._chunks), history
        return history


def _insert(steps: list[int], step: int) -> None:
    if not steps or step > steps[-1]:
        steps.append(step)
    elif steps[place := bisect.bisect_left(steps, step)] != step:
        steps.insert(place, step)


def _values(column: pa.ChunkedArray) -> list[Any]:
    """By way of NumPy where that gives the same, because it is many times faster."""
    if column.null_count == len(column):
        return [None] * len(column)
    plain: list[Any] = (
        column.to_pylist() if column.null_count or pa.types.is_list(column.type) else column.to_numpy().tolist()
    )
    return plain
