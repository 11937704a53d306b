"""Samples one thread's stack densely, from a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from stepscope.format.rows import StackRow
from stepscope.probe.profiling.stacks import Stack, stack_of
from stepscope.probe.unprofiled import hide_this_thread

SAMPLE_SECONDS = 0.004

Position = tuple[int, str]  # The step and the phase.


class Sample(NamedTuple):
    step: int
    phase: str
    stack: Stack


class StackSamples:
    """`position` says where the sampled thread is, or gives None while it is of no interest."""

    def __init__(self, position: Callable[[], Position | None]) -> None:
        self._position = position
        self._sampled = threading.get_ident()
        self._seen: dict[Sample, list[float]] = {}  # When it was first seen, and for how long.
        self._stopped = False
        hidden = threading.Event()
        threading.Thread(target=self._work, args=(hidden,), name="stepscope-sampler", daemon=True).start()
        hidden.wait(1.0)

    def _work(self, hidden: threading.Event) -> None:
        hide_this_thread()
        hidden.set()
        last = time.perf_counter()
        while not self._stopped:
            time.sleep(SAMPLE_SECONDS)
            position, now = self._position(), time.perf_counter()
            stack = position and stack_of(self._sampled)
            if position and stack:
                sample = Sample(position[0], "stepscope" if stack.in_probe else position[1], stack)
                self._seen.setdefault(sample, [time.time(), 0.0])[1] += (now - last) * 1e3
            last = now

    def take(self, window: int | None, lane: str = "main") -> list[StackRow]:
        """The samples since the last call, with equal ones of a step added up."""
        seen, self._seen = self._seen, {}
        return [
            StackRow(window, step, first, lane, phase, ms, stack.function, stack.where, list(stack.frames))
            for (step, phase, stack), (first, ms) in seen.copy().items()
        ]

    def stop(self) -> None:
        self._stopped = True
