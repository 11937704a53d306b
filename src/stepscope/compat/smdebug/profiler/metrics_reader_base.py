"""What the two readers share."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.records import Records
from stepscope.compat.smdebug.profiler.utils import TimeUnits, convert_utc_timestamp_to_microseconds

ALL_TIME = (0, 2**62)


def listed(given: str | Iterable[str] | None) -> list[str]:
    return [] if given is None else [given] if isinstance(given, str) else list(given)


def matching(patterns: str | Iterable[str] | None, names: Iterable[str]) -> list[str]:
    """The names in which one of the regexes is found."""
    try:
        compiled = [re.compile(pattern) for pattern in listed(patterns)]
    except (re.error, TypeError) as error:
        raise SMDebugValueError(f"cannot select by {patterns!r} ({error}). Give a list of regexes.") from None
    return [name for name in names if any(pattern.search(name) for pattern in compiled)]


def interval(start: float, end: float | None, unit: TimeUnits = TimeUnits.MICROSECONDS) -> tuple[int, int]:
    first, last = (convert_utc_timestamp_to_microseconds(time, unit) for time in (start, end or 0))
    return min(max(first, 0), ALL_TIME[1]), ALL_TIME[1] if end is None else min(max(last, -1), ALL_TIME[1])


class MetricsReaderBase:
    """It knows what the run held when it was made, or at the last `refresh_event_file_list`."""

    _columns: ClassVar[Mapping[str, Sequence[str]]] = {}

    def __init__(self, trace_root_folder: str | os.PathLike[str], use_in_memory_cache: bool = False) -> None:
        self.trace_root_folder = trace_root_folder
        self.records = Records(trace_root_folder, self._columns)
        self._first = self._latest = 0
        self.refresh_event_file_list()

    def refresh_event_file_list(self) -> None:
        if self.records.refresh():
            self._take_new_rows()

    def _take_new_rows(self) -> None:
        raise NotImplementedError

    def get_timestamp_of_first_available_file(self) -> int:
        """In microseconds since 1970, and 0 while there are no events."""
        return self._first

    def get_timestamp_of_latest_available_file(self) -> int:
        return self._latest

    def get_current_time_range_for_event_query(self) -> tuple[int, int]:
        return self._first, self._latest

    def get_events(
        self,
        start_time: float,
        end_time: float,
        unit: TimeUnits = TimeUnits.MICROSECONDS,
        event_type: str | None = None,
        file_suffix_filter: Sequence[str] | None = None,
    ) -> list[Any]:
        """In the order of time. Both ends are included."""
        raise NotImplementedError

    def get_events_by_step(
        self,
        start_step: int,
        end_step: int,
        event_type: str | None = None,
        file_suffix_filter: Sequence[str] | None = None,
    ) -> list[Any]:
        """From the start of one training step until that of another."""
        between = self._time_of_steps(start_step, end_step)
        return self.get_events(*between, TimeUnits.MICROSECONDS, event_type, file_suffix_filter) if between else []

    def _time_of_steps(self, start_step: int, end_step: int) -> tuple[int, int] | None:
        start, end = self.records.step_starts(start_step, end_step)
        if start is None or end is None:
            missing = start_step if start is None else end_step
            warnings.warn(f"the run has no step {missing}, so no events are given. Both must exist.", stacklevel=3)
            return None
        return start, end - 1
