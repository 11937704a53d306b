"""The profiling of one process: its windows, and what fills each kind."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepscope.probe.faults import contained
from stepscope.probe.profiling.sentry import Sentry
from stepscope.probe.profiling.window import Collector
from stepscope.probe.profiling.windows import Windows
from stepscope.probe.torch.clock import Clock
from stepscope.probe.torch.communication import Communication
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.profiling.memory import MemoryCollector
from stepscope.probe.torch.profiling.rivals import Rivals

if TYPE_CHECKING:
    from stepscope.probe.torch.profiling.tracer import Tracer


class Profiling:
    def __init__(self, context: Context, clock: Clock, communication: Communication, rivals: Rivals) -> None:
        self.faults = context.faults
        self.tracer: Tracer | None = None
        self._rivals = rivals
        self.loader_launches: collections.deque[float] = collections.deque(maxlen=16)
        makers: dict[str, Callable[[], Collector]] = {
            "operators": self._trace,
            "collectives": self._trace,
            "python": self._python,
            "dataloader": self._loader,
            "memory": lambda: MemoryCollector(context.memory),
        }
        self.windows = Windows(context.recorder, context.timeline, context.publisher, makers)
        self._context = context
        self._clock = clock
        self._communication = communication
        self._sentry: Sentry | None = None

    # Most runs open no window, so these are imported late.
    def _trace(self) -> Collector:
        from stepscope.probe.torch.profiling.tracer import TraceCollector, Tracer

        self.tracer = self.tracer or Tracer(self._context, self._communication, self._rivals)
        return TraceCollector(self.tracer)

    def _python(self) -> Collector:
        from stepscope.probe.profiling.python import PythonCollector

        return PythonCollector(self._clock.position)

    def _loader(self) -> Collector:
        from stepscope.probe.torch.profiling.loading import LoaderCollector

        return LoaderCollector(self._clock.position, self.loader_launches)

    @contained("profiling")
    def begin_training(self) -> None:
        context = self._context
        self._sentry = Sentry(context.recorder, context.publisher, self.windows, self._clock, self._communication.state)
        self.windows.begin_training()

    def turn(self) -> None:
        self.windows.turn()
        if self.tracer is not None:
            try:
                self.tracer.settle()
            except Exception as error:
                for window in self.tracer.windows:
                    self.windows.fail(window, error)
        self.windows.end_turn()

    def before_fork(self) -> None:
        if self.tracer is not None:
            self.tracer.before_fork()

    def finish(self) -> None:
        if self._sentry is not None:
            self._sentry.remove()
        self.windows.finish()

    def abandon(self) -> None:
        if self._sentry is not None:
            self._sentry.remove()
        self.windows.abandon()
