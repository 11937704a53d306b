"""The window of the kind `memory`: a census as it opens, and one as it closes."""

from __future__ import annotations

from stepscope.probe import callsite
from stepscope.probe.profiling.window import Collector, Window
from stepscope.probe.torch.holdings.watch import Watch


class MemoryCollector(Collector):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def open(self, window: Window) -> None:
        if not self._watch.take(window.number, callsite.frames()):
            window.give_up("failed", "the census of memory is switched off")

    def close(self, window: Window) -> None:
        if callsite.user_lines():  # Once the script has ended, its functions' variables would seem to have shrunk.
            self._watch.take(window.number, callsite.frames())
