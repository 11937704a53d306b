"""Takes a census when it is asked to, when memory has grown, and when it has run out."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from stepscope.probe import callsite
from stepscope.probe.torch.doors import door
from stepscope.probe.torch.holdings import exhaustion, graphs
from stepscope.probe.torch.holdings.census import Census, dataset_objects, host_bytes
from stepscope.probe.torch.holdings.suspects import Suspects

if TYPE_CHECKING:
    from stepscope.probe.torch.context import Context

GROWTH_BYTES = 16e6
GROWTH_SHARE = 0.25  # Of the growth so far, so that a run takes few censuses however long it leaks.
TIME_SHARE = 0.002
FREE_SECONDS = 0.3
UNPROMPTED_SECONDS = 0.2
ASKED_SECONDS = 2.0
LEAST_OBJECTS = 100_000

_MOST_MARKS = 256
_MOST_LOADERS = 16
_FEATURE = "the census of memory"


class _Level:
    """The memory of one device: at the first reading, and at the latest census."""

    def __init__(self, size: float) -> None:
        self.first = self.counted = self.now = size

    def has_risen(self, share: float = GROWTH_SHARE) -> bool:
        return self.now - self.counted >= max(GROWTH_BYTES, share * (self.counted - self.first))


class Watch:
    """It rides on the readings that fill `memory_bytes`, so a step without one pays nothing."""

    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self._context = context
        self._levels: dict[str, _Level] = {}
        self._marks = [(graphs.next_number(), 0, 0)]  # The number of the next autograd node, the steps, all passes.
        self._suspects = Suspects()
        self._loaders: set[str | None] = set()
        self._began = time.monotonic()
        self._spent = 0.0

    @door(_FEATURE)
    def after_reading(self, size: float | None) -> None:
        self._read(size)
        affordable = self._spent < FREE_SECONDS + TIME_SHARE * (time.monotonic() - self._began)
        if affordable and any(level.has_risen() for level in self._levels.values()):
            self._take("growth", callsite.frames(), UNPROMPTED_SECONDS)
        if self._suspects.open:
            self._judge()

    def _read(self, size: float | None) -> None:
        sizes = {"host": size}
        if self._context.courier.accelerator is not None:
            sizes = {"device": size, "host": (host_bytes() or [None])[0]}
        for name, now in sizes.items():
            if now is not None:
                self._levels.setdefault(name, _Level(now)).now = now
        if len(self._marks) > _MOST_MARKS:
            del self._marks[1 : _MOST_MARKS // 2 : 2]
        self._marks.append((graphs.next_number(), *self._progress()))

    def _progress(self) -> tuple[int, int]:
        return self._context.publisher.steps, self._context.publisher.passes

    def _span(self, oldest: float, newest: float) -> dict[str, int]:
        numbers, *counts = zip(*self._marks, (graphs.next_number(), *self._progress()))
        steps, passes = (np.interp([oldest, newest], numbers, count).tolist() for count in counts)
        return {
            "since": int(steps[0]),
            "steps": math.ceil(steps[1] - steps[0]),
            "passes": math.ceil(passes[1] - passes[0]),
        }

    @door(_FEATURE)
    def take(self, window: int, frames: Iterable[FrameType]) -> bool:
        self._take("window", frames, ASKED_SECONDS, window=window)
        return True

    def _take(self, reason: str, frames: Iterable[FrameType], seconds: float, **more: Any) -> None:
        context, started = self._context, time.thread_time()
        census = Census(context.models, frames, self._span, seconds)
        for level in self._levels.values():
            level.counted = max(level.counted, level.now)
        models = context.models.alive()
        learners = [model for model in models if model.has_trained] or models
        in_eval_mode = bool(learners) and not any(model.ran_training for model in learners)
        for holder in census.holders:
            self._suspects.consider(holder, census.heaviest.get(holder["name"]), *self._progress(), in_eval_mode)
        self._spent += time.thread_time() - started
        data = {"devices": census.devices, "holders": census.holders, "complete": census.complete, **more}
        context.note("memory", reason, None, data)
        self._judge()

    def _judge(self, ending: str | None = None) -> None:
        for holder, verdict in self._suspects.verdicts(*self._progress(), ending):
            self._context.note("kept_graphs", holder["name"], holder.get("where"), {**holder, "verdict": verdict})

    @door(_FEATURE)
    def workers_started(self, dataset: Any, site: str | None, workers: int) -> None:
        if site in self._loaders or len(self._loaders) >= _MOST_LOADERS:
            return
        self._loaders.add(site)
        name, count, size = dataset_objects(dataset, UNPROMPTED_SECONDS)
        if count >= LEAST_OBJECTS:
            self._context.note("dataset_objects", name, site, {"objects": count, "bytes": size, "num_workers": workers})

    @door(_FEATURE)
    def at_end(self, error: BaseException | None) -> None:
        context = self._context
        found = exhaustion.exhaustion(error) if context.recorder.record.pid == os.getpid() else None
        if found is not None:
            cause, memory = found
            context.recorder.start()  # The model may not have fitted at all.
            where, facts = exhaustion.describe(cause)
            context.note("out_of_memory", memory, where, facts)
            self._take("out_of_memory", exhaustion.frames_of(cause), ASKED_SECONDS)
        elif self._levels:
            self._read(context.courier.memory_bytes())
            if any(level.has_risen(share=0) for level in self._levels.values()):
                self._take("end", exhaustion.frames_of(error) if error else callsite.frames(), UNPROMPTED_SECONDS)
        self._judge("finished" if error is None else "failed")
