"""Fills `dataloader` windows, on the side of the process that trains."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import time
from collections.abc import Callable
from typing import Any, BinaryIO

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from stepscope.format.rows import SpanRow, StackRow
from stepscope.probe.callsite import hide_frames
from stepscope.probe.profiling.stack_samples import Position, StackSamples
from stepscope.probe.profiling.window import Collector, Window
from stepscope.probe.replacements import Function, Replacements
from stepscope.probe.torch.profiling.fetching import meeting_file, span, time_fetches


class LoaderCollector(Collector):
    def __init__(self, position: Callable[[], Position], launches: collections.deque[float]) -> None:
        """`launches` are the latest times at which a loader was asked for an iterator."""
        self._launches = launches
        self._replacements = Replacements()
        self._spans: list[SpanRow] = []
        self._file: BinaryIO | None = None
        self._unread = b""
        self._samples = StackSamples(lambda: place if (place := position())[1] == "data" else None)

    def open(self, window: Window) -> None:
        self._file = meeting_file(window.recorder.folder, os.getpid()).open("w+b", buffering=0)
        time_fetches(self._replacements, lambda: True, self._spans.extend)
        self._replacements.wrap(_MultiProcessingDataLoaderIter, "_get_data", self._timed_wait)

    def _timed_wait(self, original: Function) -> Function:
        def timed_wait(iterator: Any) -> Any:
            start = time.time()
            try:
                return original(iterator)
            except BaseException as error:
                hide_frames(error)
                raise
            finally:
                self._spans.append(span("queue_wait", iterator._dataset, start))

        return timed_wait

    def tick(self, window: Window) -> None:
        spans, stacks = self._spans[:], self._samples.take(window.number)
        del self._spans[: len(spans)]
        *lines, self._unread = (self._unread + (self._file.read() if self._file else b"")).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):  # The disk was full when it was written.
                rows = json.loads(line)
                spans += [self._from_launch(SpanRow(*row)) for row in rows["spans"]]
                stacks += [StackRow(window.number, window.step_at(row[2]), *row[2:]) for row in rows["stacks"]]
        window.add("spans", [row._replace(window=window.number, step=window.step_at(row.time)) for row in spans])
        window.add("stacks", list(stacks))

    def _from_launch(self, row: SpanRow) -> SpanRow:
        """A worker knows only when it was ready."""
        earlier = [moment for moment in self._launches if moment <= row.time] if row.kind == "worker_start" else []
        return row._replace(time=earlier[-1], duration_ms=(row.time - earlier[-1]) * 1e3) if earlier else row

    def close(self, window: Window) -> None:
        try:
            self.tick(window)
        finally:
            self.abandon()
            if self._file is not None:
                with contextlib.suppress(OSError):
                    os.unlink(self._file.name)

    def abandon(self) -> None:
        self._replacements.undo()
        self._samples.stop()
        if self._file is not None:
            self._file.close()
