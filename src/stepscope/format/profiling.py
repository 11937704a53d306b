"""When and what to profile: the entries of the setting `profile`, and of a request to a live run."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepscope.format.errors import StepscopeError, unknown_name

KINDS = ("operators", "python", "dataloader", "collectives", "memory")
ALL = KINDS[:4]
PROFILERS = ("cprofile", "pyinstrument", "stacks")
TIMERS = ("total", "cpu", "off_cpu")
PARTS = ("start", "end")  # Of the script: before its first step, and after its last.

DEFAULT_START = 10
DEFAULT_STEPS = 5
MOST_STEPS = 10_000
MOST_SECONDS = 600

_KEYS = ("kind", "start", "after", "steps", "seconds", "profiler", "timer")
_RANGE = re.compile(r"(?:(\d+)|(\d+(?:\.\d+)?)s|(start|end))?(?::(?:(\d+)|(\d+(?:\.\d+)?)s))?")


@dataclass(frozen=True)
class WindowPlan:
    """It opens at step `start`, but not before `after`. It closes after `steps` and `seconds` have both passed."""

    kind: str
    start: int = 0
    after: float = 0.0  # Seconds since the launch.
    steps: int = 1
    seconds: float = 0.0
    part: str | None = None
    profiler: str = "cprofile"
    timer: str = "total"


def parse_plans(entries: object) -> list[WindowPlan]:
    if not isinstance(entries, list) or not all(isinstance(entry, (str, dict)) for entry in entries):
        raise StepscopeError(f"setting 'profile' is {entries!r}, but must be a list, such as [\"operators@10:5\"].")
    tables = [_table_of(entry) if isinstance(entry, str) else entry for entry in entries]
    return list(dict.fromkeys(plan for table in tables for plan in _parse_table(table)))


def _table_of(text: str) -> dict[str, Any]:
    kinds, _, when = text.strip().lower().partition("@")
    match = _RANGE.fullmatch(when)
    if match is None:
        raise StepscopeError(
            f"cannot profile {text!r}. Write KIND@START:COUNT in steps or seconds, as in operators@10:5 or "
            "python@30s:2s."
        )
    start, after, part, steps, seconds = match.groups()
    given = {"start": part or (start and int(start)), "steps": steps and int(steps)}
    given |= {"after": after and float(after), "seconds": seconds and float(seconds)}
    return {"kind": kinds.split(","), **{key: value for key, value in given.items() if value is not None}}


def _parse_table(table: Mapping[str, Any]) -> list[WindowPlan]:
    for key in table:
        if key not in _KEYS:
            raise unknown_name("key of 'profile':", key, _KEYS)
    given = table.get("kind", "all")
    named = [_one_of("kind of profile", kind, (*KINDS, "all")) for kind in (given if type(given) is list else [given])]
    kinds = [kind for name in named for kind in (ALL if name == "all" else (name,))]
    profiler = _one_of("profiler", table.get("profiler", PROFILERS[0]), PROFILERS)
    timer = _one_of("timer", table.get("timer", TIMERS[0]), TIMERS)
    if timer != TIMERS[0] and profiler != PROFILERS[0]:
        raise StepscopeError(f"only cprofile has the timer {timer!r}. Leave out the timer, or the profiler.")
    part = table["start"] if table.get("start") in PARTS else None
    if part is not None:
        if kinds != ["python"] or table.keys() & {"after", "steps", "seconds"}:
            raise StepscopeError(f"only Python is profiled at the {part}, and with no count. Write: python@{part}")
        return [WindowPlan("python", part=part, profiler=profiler, timer=timer)]
    after, seconds = _number(table, "after", 0, math.inf, 0.0), _number(table, "seconds", 0.01, MOST_SECONDS, 0.0)
    start = _number(table, "start", 0, math.inf, 0 if "after" in table else DEFAULT_START)
    steps = _number(table, "steps", 1, MOST_STEPS, 1 if seconds else DEFAULT_STEPS)
    return [WindowPlan(kind, start, after, steps, seconds, None, profiler, timer) for kind in kinds]


def _one_of(what: str, given: object, known: tuple[str, ...]) -> str:
    name = str(given).strip().lower().replace("-", "_")
    if name not in known:
        raise unknown_name(what, str(given), known)
    return name


def _number(table: Mapping[str, Any], key: str, least: float, most: float, default: float) -> Any:
    value, whole = table.get(key, default), type(default) is int
    if key in table and not (type(value) in ((int,) if whole else (int, float)) and least <= value <= most):
        limits = f"from {least:,}" + (f" to {most:,}" if most < math.inf else "")
        raise StepscopeError(f"{key!r} of a profile is {value!r}, but must be a {'whole ' * whole}number {limits}.")
    return value
