"""Fills `python` windows."""

from __future__ import annotations

from collections.abc import Callable

from stepscope.probe.profiling.recording import Recording
from stepscope.probe.profiling.stack_samples import Position
from stepscope.probe.profiling.window import Collector, Window


class PythonCollector(Collector):
    def __init__(self, position: Callable[[], Position]) -> None:
        self._position = position
        self._recording: Recording | None = None

    def open(self, window: Window) -> None:
        self.slows_steps = window.plan.profiler != "stacks"
        self._recording = Recording(window.plan.profiler, window.plan.timer, self._position)
        self._recording.restart()
        self.tick(window)

    def tick(self, window: Window) -> None:
        if self._recording is not None:
            self._recording.hand_over_samples(window)

    def hold(self, held: bool) -> None:
        if self._recording is not None:
            self._recording.hold(held)

    def close(self, window: Window) -> None:
        if self._recording is not None:
            self._recording.hand_over(window)

    def abandon(self) -> None:
        if self._recording is not None:
            self._recording.stop()
