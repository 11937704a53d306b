"""Times Python's garbage collections."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import time
from collections.abc import Callable
from typing import Any

from stepscope.format.rows import SpanRow

SHORTEST_SECONDS = 0.005


class Garbage:
    """The callback runs no Python code: a Ctrl-C that landed in it would be lost, and Dynamo would compile it."""

    def __init__(self, step: Callable[[], int]) -> None:
        """`step` must be a C function too."""
        self._marks: collections.deque[tuple[str, float, int]] = collections.deque(maxlen=16384)
        self._start: tuple[str, float, int] | None = None

        def marker(moment: str) -> property:
            marks = zip(itertools.repeat(moment), iter(time.perf_counter, None), iter(step, None))
            return property(functools.partial(next, map(self._marks.append, marks)))

        # The collector calls `callback("start", info)`, and so reads the property `start`.
        moments = type("Moments", (), {"start": marker("start"), "stop": marker("stop")})()
        self._callback: Any = functools.partial(getattr, moments)
        gc.callbacks.append(self._callback)

    def take(self) -> list[SpanRow]:
        rows, offset = [], time.time() - time.perf_counter()
        for _ in range(len(self._marks)):
            mark, start = self._marks.popleft(), self._start
            self._start = mark if mark[0] == "start" else None
            if mark[0] == "stop" and start is not None and (seconds := mark[1] - start[1]) >= SHORTEST_SECONDS:
                rows.append(SpanRow(None, start[2], "gc", "gc", "main", start[1] + offset, seconds * 1e3))
        return rows

    def remove(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
