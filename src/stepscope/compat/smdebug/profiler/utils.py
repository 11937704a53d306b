"""Times since 1970, in the units and the text form that smdebug uses."""

from __future__ import annotations

import math
from datetime import datetime, timedelta
from enum import Enum

from stepscope.compat.smdebug.exceptions import SMDebugValueError

TEXT_FORMAT = "%Y-%m-%dT%H:%M:%S:%f"


class TimeUnits(Enum):
    SECONDS = 1
    MILLISECONDS = 2
    MICROSECONDS = 3
    NANOSECONDS = 4


def convert_utc_timestamp_to_nanoseconds(timestamp: float, unit: TimeUnits = TimeUnits.MICROSECONDS) -> int:
    return _converted(timestamp, unit, TimeUnits.NANOSECONDS)


def convert_utc_timestamp_to_microseconds(timestamp: float, unit: TimeUnits = TimeUnits.MICROSECONDS) -> int:
    return _converted(timestamp, unit, TimeUnits.MICROSECONDS)


def convert_utc_timestamp_to_seconds(timestamp: float, unit: TimeUnits = TimeUnits.MICROSECONDS) -> int:
    return convert_utc_timestamp_to_microseconds(timestamp, unit) // 10**6


def convert_utc_datetime_to_microseconds(timestamp_datetime: datetime) -> int:
    return convert_utc_timestamp_to_microseconds(timestamp_datetime.timestamp(), TimeUnits.SECONDS)


def convert_utc_datetime_to_nanoseconds(timestamp_datetime: datetime) -> int:
    return 1000 * convert_utc_datetime_to_microseconds(timestamp_datetime)


def us_since_epoch_to_human_readable_time(us_since_epoch: float) -> str:
    return (datetime(1970, 1, 1) + timedelta(microseconds=float(us_since_epoch))).strftime(TEXT_FORMAT)


def ns_since_epoch_to_human_readable_time(ns_since_epoch: float) -> str:
    return us_since_epoch_to_human_readable_time(ns_since_epoch // 1000)


def _converted(timestamp: float, unit: TimeUnits, wanted: TimeUnits) -> int:
    """Rounded, so that an event's own time in seconds finds that event."""
    if not isinstance(unit, TimeUnits):
        raise SMDebugValueError(f"the unit is {unit!r}, but must be one of TimeUnits, such as TimeUnits.SECONDS.")
    try:
        if math.isinf(timestamp):
            return int(math.copysign(2**62, timestamp))
        return int(round(timestamp * 1000 ** (wanted.value - unit.value)))  # noqa: RUF046 (NumPy's would stay a float)
    except (TypeError, ValueError):
        raise SMDebugValueError(f"the time is {timestamp!r}, but must be {unit.name.lower()} since 1970.") from None


def str2bool(v: str | bool) -> bool:
    """Scripts parse their switches with this."""
    text = str(v).lower()
    if text not in ("y", "yes", "t", "true", "on", "1", "n", "no", "f", "false", "off", "0"):
        raise ValueError(f"{v!r} is no truth value. Write True or False.")
    return text in ("y", "yes", "t", "true", "on", "1")
