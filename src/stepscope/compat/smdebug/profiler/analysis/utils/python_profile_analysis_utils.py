"""What the Python profile analyses return."""

from __future__ import annotations

import json
import pstats
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.python_profile_utils import PythonProfileModes, StepPhase
from stepscope.format.errors import StepscopeError, reason

_SESSION_MARK = "const sessionData = "


class Metrics(Enum):
    TOTAL_TIME = "tottime"
    CUMULATIVE_TIME = "cumtime"
    PRIMITIVE_CALLS = "pcalls"
    TOTAL_CALLS = "ncalls"


@dataclass
class StepPythonProfileStats:
    """One window's profile."""

    profiler_name: str
    framework: str
    node_id: str
    start_mode: PythonProfileModes
    start_step: int
    start_phase: StepPhase
    start_time_since_epoch_in_micros: float
    end_mode: PythonProfileModes
    end_step: float
    end_phase: StepPhase
    end_time_since_epoch_in_micros: float
    stats_path: str


@dataclass
class cProfileFunctionStats:
    function_name: str
    prim_calls: int
    total_calls: int
    total_time: float
    cumulative_time: float
    callers: list[str]


class cProfileStats:
    def __init__(self, ps: pstats.Stats) -> None:
        self.ps = ps
        self.function_stats_list = [
            cProfileFunctionStats(_name(function), primitive, calls, own, whole, list(map(_name, callers)))
            for function, (primitive, calls, own, whole, callers) in vars(ps)["stats"].items()
        ]

    def print_top_n_functions(self, by: Metrics, n: int = 10) -> None:
        if not isinstance(by, Metrics) or not isinstance(n, int):
            raise SMDebugValueError(f"cannot print the top {n!r} by {by!r}. Write, say: (Metrics.TOTAL_TIME, n=10)")
        pstats.Stats().add(self.ps).sort_stats(by.value).print_stats(n)  # A new one prints to the present stdout.

    def get_function_stats(self) -> pd.DataFrame:
        return pd.Series(self.function_stats_list, dtype=object).to_frame()


def _name(function: tuple[str, int, str]) -> str:
    return str(vars(pstats)["func_std_string"](function))


class PyinstrumentStepStats:
    def __init__(self, html_file_path: str) -> None:
        self.html_file_path = html_file_path

    @cached_property
    def json_stats(self) -> dict[str, Any]:
        """What pyinstrument's JSON renderer gives. A run keeps only the page, which holds the same samples."""
        try:
            page = Path(self.html_file_path).read_text(encoding="utf-8")
            stored, _ = json.JSONDecoder().raw_decode(page, page.rindex(_SESSION_MARK) + len(_SESSION_MARK))
            return dict(stored if "root_frame" in stored else _rendered(stored))  # Before 5.0, it is stored as such.
        except (OSError, ValueError, KeyError, RecursionError) as error:
            raise StepscopeError(f"cannot read {self.html_file_path} ({reason(error)}). Try a browser.") from None


def _rendered(stored: dict[str, Any]) -> Any:
    from pyinstrument.renderers import JSONRenderer
    from pyinstrument.session import Session

    samples = []
    pending: list[tuple[list[str], Any]] = [([], stored["frame_tree"])] if stored["frame_tree"] else []
    while pending:
        callers, frame = pending.pop()
        classes = [attribute for attribute in frame["attributes"] if attribute.startswith("c")]
        stack = [*callers, "\1".join([frame["identifier"], *classes[:1]])]
        pending += [(stack, child) for child in reversed(frame["children"])]
        if not frame["children"]:
            samples.append((stack, frame["time"]))
    # The page's tree begins where the profiler's own frames end, so nothing is left to trim.
    session = Session.from_json({**stored["session"], "frame_records": samples, "start_call_stack": []})
    return json.loads(JSONRenderer().render(session))
