"""Events of the Trace Event format, which Perfetto and chrome://tracing read. It knows nothing of runs."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stepscope.views import wording

Event = dict[str, Any]

_LONGEST_TEXT = 300
_SLACK_US = 2  # Two spans' ends are rounded, and taken by different readings of the clock.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Slice(NamedTuple):
    """Times are whole microseconds: a viewer rounds fractions itself, and may push a callee out of its caller."""

    start: int
    end: int
    name: str
    category: str
    args: dict[str, Any]


class Trace:
    """Hands out the numbers of processes and threads, of which Perfetto wants no two alike."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._pids: dict[str, int] = {}
        self._tids: dict[tuple[str, str], int] = {}

    def _at(self, process: str, thread: str | None = None) -> dict[str, int]:
        if process not in self._pids:
            self._pids[process] = next(self._numbers)
        if thread is not None and (process, thread) not in self._tids:
            self._tids[process, thread] = next(self._numbers)
        return {
            "pid": self._pids[process],
            "tid": self._pids[process] if thread is None else self._tids[process, thread],
        }

    def names(self) -> Iterator[Event]:
        """Of all processes and threads that were used so far. Viewers show them in the order of first use."""
        for process, thread in [*((process, None) for process in self._pids), *self._tids]:
            at, kind = self._at(process, thread), "process" if thread is None else "thread"
            yield {"ph": "M", "name": f"{kind}_name", **at, "args": {"name": _text(thread or process)}}
            yield {"ph": "M", "name": f"{kind}_sort_index", **at, "args": {"sort_index": at["tid"]}}

    def nested(self, process: str, thread: str, slices: Iterable[Slice]) -> Iterator[Event]:
        """The slices of one thread must nest. One that straddles another goes to a further thread, at its true time."""
        ordered = sorted(slices, key=lambda s: (s.start, -s.end))
        ends, places = [s.end for s in ordered], []
        stacks: list[list[int]] = []  # For each thread, the slices that are open.
        for index, (start, end, *_) in enumerate(ordered):
            for place in itertools.count():
                stacks += [[]] if place == len(stacks) else []
                stack = stacks[place]
                while stack and ends[stack[-1]] <= (start + _SLACK_US if ends[stack[-1]] + _SLACK_US < end else start):
                    before = stack.pop()  # It has ended, or would in a moment.
                    ends[before] = min(ends[before], start)
                if not stack or end <= ends[stack[-1]] + _SLACK_US:
                    break
            ends[index] = min(end, ends[stack[-1]]) if stack else end
            stack.append(index)
            places.append(place)
        for (start, _, name, category, args), end, place in zip(ordered, ends, places, strict=True):
            at = self._at(process, f"{thread} ({place + 1})" if place else thread)
            yield {"ph": "X", **_about(name, category, args), **at, "ts": start, "dur": end - start}

    def overlapping(self, process: str, slices: Iterable[Slice]) -> Iterator[Event]:
        for start, end, name, category, args in slices:
            pair = {**self._at(process), "id2": {"local": hex(next(self._numbers))}}
            yield {"ph": "b", **_about(name, category, args), **pair, "ts": start}
            yield {"ph": "e", **_about(name, category, {}), **pair, "ts": end}

    def instant(self, process: str, thread: str, moment: Slice) -> Event:
        about = _about(moment.name, moment.category, moment.args)
        return {"ph": "i", "s": "t", **about, **self._at(process, thread), "ts": moment.start}

    def counter(self, process: str, name: str, unit: str, points: Iterable[tuple[int, float]]) -> Iterator[Event]:
        """Viewers label the track with its name and then its unit."""
        for moment, value in points:
            yield {"ph": "C", "name": _text(name), **self._at(process), "ts": moment, "args": {unit: value}}


def _text(text: str) -> str:
    return wording.printable(text[:_LONGEST_TEXT])


def _about(name: str, category: str, args: dict[str, Any]) -> Event:
    """What is unknown is left out."""
    kept = {
        key: _text(value) if isinstance(value, str) else float(f"{value:.6g}") if isinstance(value, float) else value
        for key, value in args.items()
        if value is not None and not (isinstance(value, float) and not math.isfinite(value))
    }
    return {"name": _text(name) or "(unnamed)", "cat": category, **({"args": kept} if kept else {})}


def document(events: Iterable[Event], about: dict[str, str]) -> Iterator[str]:
    """The file, piece by piece."""
    yield f'{{"displayTimeUnit":"ms","otherData":{_encode(about)},"traceEvents":['
    for number, event in enumerate(events):
        yield (",\n" if number else "\n") + _encode(event)
    yield "\n]}\n"
