"""Translates a request's `ProfilingParameters` into entries of the setting `profile`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from stepscope.format.errors import StepscopeError, unknown_name
from stepscope.format.profiling import MOST_SECONDS, MOST_STEPS, PARTS, TIMERS

Entry = dict[str, Any]

_KINDS = {
    "DetailedProfilingConfig": "operators",
    "DataloaderProfilingConfig": "dataloader",
    "PythonProfilingConfig": "python",
    "HorovodProfilingConfig": "collectives",
    "SMDataParallelProfilingConfig": "collectives",
}
_PROFILERS = ("cprofile", "pyinstrument")
_TIMERS = {"total_time": "total", "cpu_time": "cpu", "off_cpu_time": "off_cpu", "default": "in turn"}
_STEP_KEYS = ("StartStep", "NumSteps")
_TIME_KEYS = ("StartTimeInSecSinceEpoch", "Duration", "DurationInSeconds")
_KEYS = (*_STEP_KEYS, *_TIME_KEYS, "MetricsRegex", "ProfilerName", "cProfileTimer")
_LEAST_SECONDS = 0.01
_NEVER = 1e12  # Seconds. JSON has no infinity.
_MOST_TURNS = 300  # Each is a window of its own.

# The SDK escapes nothing, so a text ends only at the quote that the next key or the last brace follows.
_ITEM = re.compile(
    r"""\s*(["'])(?P<key>\w+)\1\s*:\s*(?:(["'])(?P<text>.*?)\3|(?P<word>[\w.+-]+))"""
    r"""\s*(?:,?\s*\Z|,(?=\s*["']\w+["']\s*:))""",
    re.DOTALL,
)


def windows_of(profiling_parameters: Mapping[str, str], launched: float) -> list[Entry]:
    """`launched` is the run's start, in seconds since the epoch. A range past the limits of a window is cut to them."""
    if not isinstance(profiling_parameters, Mapping):
        raise StepscopeError(f"ProfilingParameters is {profiling_parameters!r}, but must map names to texts.")
    entries: list[Entry] = []
    for name, text in profiling_parameters.items():
        if name in _KINDS:
            config = _Config(name, text)
            spans = config.spans(launched)
            found = _of_python(config, spans) if _KINDS[name] == "python" else spans
            entries += [entry for each in found if (entry := {"kind": _KINDS[name], **each}) not in entries]
        elif str(name).lower().endswith("config"):  # The other parameters are about the original's files.
            raise unknown_name("profiling parameter", name, _KINDS)
    return entries


def _of_python(config: _Config, spans: list[Entry]) -> list[Entry]:
    profiler = config.choice("ProfilerName", _PROFILERS)
    timer = _TIMERS[config.choice("cProfileTimer", tuple(_TIMERS))] if profiler == "cprofile" else TIMERS[0]
    if timer not in TIMERS:
        spans, timer = [turn for span in spans for turn in _turns(span)], TIMERS[0]
    return [{"profiler": profiler, "timer": timer, **span} for span in (*spans, *({"start": part} for part in PARTS))]


def _turns(span: Entry) -> list[Entry]:
    """The timers take a step each, or a third of the time. A window waits for the one of its kind that is open."""
    if "seconds" in span:
        return [{**span, "seconds": max(span["seconds"] / 3, _LEAST_SECONDS), "timer": timer} for timer in TIMERS]
    turns = range(min(span["steps"], _MOST_TURNS))
    return [{**span, "start": span["start"] + turn, "steps": 1, "timer": TIMERS[turn % 3]} for turn in turns]


class _Config:
    """One of the five, read from the text that the SDK makes of it, or from JSON."""

    def __init__(self, name: str, text: object) -> None:
        self._name = name
        self._values: dict[str, str] = {}
        malformed = StepscopeError(
            f"""{name} is {text!r}, but must be a text like '{{"StartStep": 5, "NumSteps": 1}}'."""
        )
        if not isinstance(text, str) or (inner := re.fullmatch(r"\s*\{(.*)\}\s*", text, re.DOTALL)) is None:
            raise malformed
        rest = inner[1].strip()
        while rest:
            if (item := _ITEM.match(rest)) is None:
                raise malformed
            key = next((key for key in _KEYS if key.lower() == item["key"].lower()), None)
            if key is None:
                raise unknown_name(f"key of {name}:", item["key"], _KEYS)
            if item["word"] not in ("null", "None"):
                self._values[key] = item["word"] or item["text"]
            rest = rest[item.end() :]

    def choice(self, key: str, known: tuple[str, ...]) -> str:
        given = self._values.get(key, known[0])
        if given.lower() not in known:
            raise unknown_name(f"{key} of {self._name}:", given, known)
        return given.lower()

    def spans(self, launched: float) -> list[Entry]:
        """Its range. There is none if that was over before the launch."""
        if not self._values.keys() & _TIME_KEYS:
            start, steps = self._whole("StartStep", 0), self._whole("NumSteps", 1)
            return [{"start": start, "steps": min(steps, MOST_STEPS)}]
        if self._values.keys() & _STEP_KEYS:
            raise StepscopeError(f"{self._name} has both steps and times. Give only one kind of range.")
        begins = self._seconds("StartTimeInSecSinceEpoch", -math.inf)
        after = 0.0 if begins is None else min(begins - launched, _NEVER)
        duration = self._seconds("Duration", 0) or self._seconds("DurationInSeconds", 0)
        span: Entry = {"start": 0, "after": after} if after > 0 else {"start": 0}
        if duration is None:
            return [{**span, "steps": 1}]
        left = duration + min(after, 0)
        return [{**span, "seconds": min(max(left, _LEAST_SECONDS), float(MOST_SECONDS))}] if left > 0 else []

    def _whole(self, key: str, least: int) -> int:
        given = self._values.get(key, str(least))
        if not re.fullmatch(r"[0-9]{1,100}", given) or int(given) < least:
            raise StepscopeError(f"{key} of {self._name} is {given!r}, but must be a whole number from {least}.")
        return int(given)

    def _seconds(self, key: str, above: float) -> float | None:
        if key not in self._values:
            return None
        try:
            seconds = float(self._values[key])
        except ValueError:
            seconds = math.nan
        if not seconds > above:
            wanted = "a number of seconds" + " above 0" * (above == 0)
            raise StepscopeError(f"{key} of {self._name} is {self._values[key]!r}, but must be {wanted}.")
        return seconds
