"""Times the phases of the loop on an accelerator, whose work the host only queues."""

from __future__ import annotations

from collections.abc import Callable

from stepscope.probe.faults import Faults, contained
from stepscope.probe.records import Span, Stretch


class Stopwatch:
    def __init__(self, faults: Faults, stamp: Callable[[Stretch | None], None]) -> None:
        self.faults = faults
        self.fine = False  # Whether our own work on the device is worth timing apart, as in a sampled step.
        self._stamp = stamp
        self._since: float | None = None

    @contained("phase times on the device")
    def cut(self, span: Span, phase: int, now: float) -> None:
        """End a stretch of `phase`, and begin the next."""
        stretch = None if self._since is None else Stretch(phase, now - self._since)
        self._stamp(stretch)
        self._since = now
        if stretch is not None:
            span.stretches += (stretch,)
