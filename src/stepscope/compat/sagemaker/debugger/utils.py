"""The choices, checks and messages of framework profiling."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime
from enum import Enum
from typing import Any


class PythonProfiler(Enum):
    CPROFILE = "cprofile"
    PYINSTRUMENT = "pyinstrument"


class cProfileTimer(Enum):
    TOTAL_TIME = "total_time"
    CPU_TIME = "cpu_time"
    OFF_CPU_TIME = "off_cpu_time"
    DEFAULT = "default"  # The other three in turn, a step each.


class ErrorMessages(Enum):
    """Programs match these texts, so they are the original's."""

    INVALID_LOCAL_PATH = "local_path must be a string!"
    INVALID_FILE_MAX_SIZE = "file_max_size must be an integer greater than 0!"
    INVALID_FILE_CLOSE_INTERVAL = "file_close_interval must be a float/integer greater than 0!"
    INVALID_FILE_OPEN_FAIL_THRESHOLD = "file_open_fail threshold must be an integer greater than 0!"
    INVALID_PROFILE_DEFAULT_STEPS = "profile_default_steps must be a boolean!"
    INVALID_START_STEP = "start_step must be integer greater or equal to 0!"
    INVALID_NUM_STEPS = "num_steps must be integer greater than 0!"
    INVALID_START_UNIX_TIME = "start_unix_time must be valid integer unix time!"
    INVALID_DURATION = "duration must be float greater than 0!"
    FOUND_BOTH_STEP_AND_TIME_FIELDS = "Both step and time fields cannot be specified in the metrics config!"
    INVALID_METRICS_REGEX = "metrics_regex is invalid!"
    INVALID_PYTHON_PROFILER = "python_profiler must be of type PythonProfiler!"
    INVALID_CPROFILE_TIMER = "cprofile_timer must be of type cProfileTimer"

    def unless(self, holds: bool) -> None:
        """Not `assert`, which `python -O` would drop."""
        if not holds:
            raise AssertionError(self.value)


def convert_json_config_to_string(config: Mapping[str, Any]) -> str:
    """Not quite JSON: the last item has a comma too, and nothing is escaped."""
    texts = {key: f'"{value}"' if isinstance(value, str) else value for key, value in config.items()}
    return "{" + "".join(f'"{key}": {text}, ' for key, text in texts.items()) + "}"


def is_valid_unix_time(unix_time: Any) -> bool:
    try:
        datetime.fromtimestamp(unix_time)
    except (OSError, OverflowError, ValueError):
        return False
    return True


def is_valid_regex(regex: Any) -> bool:
    try:
        re.compile(regex)
    except (re.error, TypeError):
        return False
    return True
