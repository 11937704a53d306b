"""The phase that the loop is in, whether the general path keeps the time or the routine does."""

from __future__ import annotations

from time import perf_counter

from stepscope.format.rows import PHASES
from stepscope.probe.profiling.stack_samples import Position
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.routine import Routine


class Clock:
    def __init__(self, context: Context, routine: Routine) -> None:
        self.thread: int | None = None  # The one that trains.
        self._timeline = context.timeline
        self._publisher = context.publisher
        self._routine = routine

    @property
    def phase(self) -> int:
        return self._timeline.phase if self._routine.thread is None else self._routine.phase

    def position(self) -> Position:
        return self._publisher.steps, PHASES[self.phase]

    def switch(self, phase: int) -> None:
        if self._routine.thread is not None:
            self._routine.switch(perf_counter(), phase)
        else:
            self._timeline.pause()
            self._timeline.resume(phase)
