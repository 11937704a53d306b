"""Times the making of batches, wherever that happens.

A loader worker may be older than the window, so it learns of one from a file that its parent creates. While that
file exists, the worker appends its rows to it.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data._utils import fetch

from stepscope.format.layout import RunFolder
from stepscope.format.rows import SpanRow
from stepscope.probe.callsite import hide_frames
from stepscope.probe.faults import Faults, contained
from stepscope.probe.profiling import recording
from stepscope.probe.profiling.stack_samples import StackSamples
from stepscope.probe.replacements import Function, Replacements

_LOOK_SECONDS = 0.05


def meeting_file(folder: RunFolder, parent: int) -> Path:
    return folder.live / f"{socket.gethostname()}-{parent}.loader"


def span(kind: str, dataset: object, start: float, cpu_seconds: float | None = None) -> SpanRow:
    """One that ends now."""
    cpu_ms = None if cpu_seconds is None else cpu_seconds * 1e3
    return SpanRow(None, 0, kind, type(dataset).__name__, "main", start, (time.time() - start) * 1e3, cpu_ms=cpu_ms)


def time_fetches(
    replacements: Replacements, wanted: Callable[[], object], take: Callable[[list[SpanRow]], object]
) -> None:
    def wrap(original: Function) -> Function:
        def timed_fetch(fetcher: Any, index: object) -> Any:
            spans: list[SpanRow] = []
            collate, timed = fetcher.collate_fn, wanted()

            def timed_collate(samples: object) -> Any:
                start, cpu = time.time(), time.thread_time()
                try:
                    return collate(samples)
                except BaseException as error:
                    hide_frames(error)
                    raise
                finally:
                    spans.append(span("collate", fetcher.dataset, start, time.thread_time() - cpu))

            # The process's time, since decoders have threads of their own.
            start, cpu = time.time(), time.process_time()
            fetcher.collate_fn = timed_collate if timed else collate
            try:
                return original(fetcher, index)
            except BaseException as error:
                hide_frames(error)
                raise
            finally:
                fetcher.collate_fn = collate
                if timed:  # At the end of an epoch there is no batch, and so no collation.
                    take(spans and [span("fetch", fetcher.dataset, start, time.process_time() - cpu), *spans])

        return timed_fetch

    for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        replacements.wrap(kind, "fetch", wrap)


class InLoaderWorker:
    def __init__(self, folder: RunFolder, faults: Faults, number: int, dataset: object) -> None:
        self.faults = faults
        parent = multiprocessing.parent_process()
        self._path = meeting_file(folder, (parent and parent.pid) or os.getppid())
        self._lane = f"loader {number}"
        self._samples: StackSamples | None = None
        self._fetching = False
        self._next_look = 0.0
        recording.take_since_start()
        if self._begin_fetch():
            self._end_fetch([span("worker_start", dataset, time.time())])
        time_fetches(Replacements(), self._begin_fetch, self._end_fetch)

    @contained("loader profiles")
    def _begin_fetch(self) -> bool:
        if self._samples is None and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            if os.path.exists(self._path):
                self._samples = StackSamples(lambda: (0, "data") if self._fetching else None)
        self._fetching = self._samples is not None
        return self._fetching

    @contained("loader profiles")
    def _end_fetch(self, spans: list[SpanRow]) -> None:
        self._fetching, samples = False, self._samples
        if samples is None:
            return
        rows = {"spans": [row._replace(lane=self._lane) for row in spans], "stacks": samples.take(None, self._lane)}
        try:
            file = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        except OSError:
            samples.stop()
            self._samples = None
            return
        with contextlib.suppress(OSError):
            os.write(file, json.dumps(rows).encode() + b"\n")
        os.close(file)
