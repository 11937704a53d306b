"""The files of a run's `python` windows. A window is one profile, so it is given whole or not at all."""

from __future__ import annotations

import dataclasses
import math
import os
import pstats
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from stepscope.compat.smdebug.exceptions import SMDebugValueError
from stepscope.compat.smdebug.profiler.analysis.utils.python_profile_analysis_utils import (
    PyinstrumentStepStats,
    StepPythonProfileStats,
    cProfileStats,
)
from stepscope.compat.smdebug.profiler.profiler_constants import CPROFILE_NAME, PYINSTRUMENT_NAME
from stepscope.compat.smdebug.profiler.python_profile_utils import (
    PythonProfileModes,
    StepPhase,
    python_profile_mode_to_str,
)
from stepscope.compat.smdebug.profiler.records import Records
from stepscope.format.errors import StepscopeError, reason
from stepscope.views.profile.windows import Window

Profile = StepPythonProfileStats
Modes = tuple[PythonProfileModes, PythonProfileModes]

TRAIN, BEFORE, AFTER = PythonProfileModes.TRAIN, PythonProfileModes.PRE_STEP_ZERO, PythonProfileModes.POST_HOOK_CLOSE

_JOB_PHASES = {(BEFORE, TRAIN): "initialization", (TRAIN, TRAIN): "training_loop", (TRAIN, AFTER): "finalization"}


class PythonProfileAnalysis:
    """Give the run as `local_profile_dir`; or as `s3_path`, and its profiles are copied to the former."""

    name = ""

    def __init__(
        self, local_profile_dir: str | os.PathLike[str] | None = None, s3_path: str | os.PathLike[str] | None = None
    ) -> None:
        if (path := s3_path or local_profile_dir) is None:
            raise SMDebugValueError("no run is named. Give its folder, or s3_path=job.profiler_s3_output_path.")
        self._records = Records(path, {})
        self._copies = Path(local_profile_dir).expanduser() if s3_path and local_profile_dir else None
        self.python_profile_stats: list[Profile] = []
        self._refresh(True)

    def _refresh(self, wanted: bool) -> None:
        if wanted and self._records.refresh():
            self.python_profile_stats = sorted(self._profiles(), key=lambda p: p.start_time_since_epoch_in_micros)

    def _profiles(self) -> Iterator[Profile]:
        told = {(e.worker, e.attempt, e.data["window"]): e for e in self._records.events("python_profile")}
        for window in map(Window.of, self._records.events("window")):
            event = told.get(window.key)
            if event is None or self.name not in ("", event.subject) or not (file := self._file(window)):
                continue
            (pid, node), first = self._records.process(*window.key[:2]), window.first_step
            start: tuple[PythonProfileModes, int, StepPhase] = TRAIN, first, StepPhase.STEP_START
            end: tuple[PythonProfileModes, float, StepPhase] = (
                TRAIN,
                first + max(window.steps - 1, 0),
                StepPhase.STEP_END,
            )
            if event.data.get("part") == "start":
                start, end = (BEFORE, -1, StepPhase.START), (TRAIN, 0, StepPhase.STEP_START)
            elif event.data.get("part") == "end":
                start, end = (TRAIN, first - 1, StepPhase.STEP_END), (AFTER, math.inf, StepPhase.END)
            yield Profile(
                event.subject, "pytorch", f"{pid}-{node}", *start, window.start * 1e6, *end, window.end * 1e6, file
            )

    def _file(self, window: Window) -> str | None:
        if not window.files:
            return None
        file = self._records.location.profile(window.files[0])
        if not file.is_file():
            warnings.warn(f"{file} is missing, so that profile is left out.", stacklevel=2)
            return None
        if self._copies is None:
            return str(file)
        copy = self._copies / self._records.location.folder.path.name / file.name  # All runs name their files alike.
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not (copy.exists() and copy.samefile(file)):
            shutil.copyfile(file, copy)
        return str(copy)

    def _chosen(self, wanted: Callable[[Profile], bool], node_id: str, refresh_stats: bool) -> list[Profile]:
        """Of one process. "any" is the first that has such a profile, and "algo-1" the first on that node."""
        self._refresh(refresh_stats)
        found = [p for p in self.python_profile_stats if node_id in ("any", p.node_id, p.node_id.partition("-")[2])]
        found = list(filter(wanted, found))
        return [profile for profile in found if profile.node_id == found[0].node_id]

    def _result(self, profiles: list[Profile]) -> Any:
        return profiles

    def _result_or_none(self, profiles: list[Profile]) -> Any:
        if profiles:
            return self._result(profiles)
        print(f"No {self.name or 'Python'} profile covers that. list_profile_stats() gives those that there are.")
        return None

    def fetch_profile_stats_by_step(
        self,
        start_step: int,
        end_step: int | None = None,
        mode: PythonProfileModes = TRAIN,
        start_phase: StepPhase = StepPhase.STEP_START,
        end_phase: StepPhase = StepPhase.STEP_END,
        node_id: str = "any",
        refresh_stats: bool = True,
    ) -> Any:
        """The windows that cover any of these training steps. `end_step` is included, unless it ends at its start."""
        last = start_step if end_step is None else max(end_step - (end_phase is StepPhase.STEP_START), start_step)

        def wanted(p: Profile) -> bool:
            return _modes(p) == _known(mode, mode) and p.start_step <= last and p.end_step >= start_step

        profiles = self._chosen(wanted, node_id, refresh_stats)
        for wider in (p for p in profiles if p.start_step < start_step or p.end_step > last):
            print(f"This is the profile of steps {wider.start_step} to {wider.end_step}: a window cannot be split.")
        return self._result_or_none(profiles)

    def fetch_profile_stats_by_time(
        self,
        start_time_since_epoch_in_secs: float,
        end_time_since_epoch_in_secs: float,
        node_id: str = "any",
        refresh_stats: bool = True,
    ) -> Any:
        start, end = start_time_since_epoch_in_secs * 1e6, end_time_since_epoch_in_secs * 1e6

        def wanted(p: Profile) -> bool:
            return p.start_time_since_epoch_in_micros <= end and p.end_time_since_epoch_in_micros >= start

        return self._result_or_none(self._chosen(wanted, node_id, refresh_stats))

    def fetch_profile_stats_between_modes(
        self,
        start_mode: PythonProfileModes,
        end_mode: PythonProfileModes,
        node_id: str = "any",
        refresh_stats: bool = True,
    ) -> Any:
        modes = _known(start_mode, end_mode)
        return self._result_or_none(self._chosen(lambda p: _modes(p) == modes, node_id, refresh_stats))

    def fetch_pre_step_zero_profile_stats(self, node_id: str = "any", refresh_stats: bool = True) -> Any:
        return self.fetch_profile_stats_between_modes(BEFORE, TRAIN, node_id, refresh_stats)

    def fetch_post_hook_close_profile_stats(self, node_id: str = "any", refresh_stats: bool = True) -> Any:
        return self.fetch_profile_stats_between_modes(TRAIN, AFTER, node_id, refresh_stats)

    def list_profile_stats(self, refresh_stats: bool = True) -> pd.DataFrame:
        self._refresh(refresh_stats)
        columns = [field.name for field in dataclasses.fields(Profile)]
        rows = pd.DataFrame([vars(profile) for profile in self.python_profile_stats], columns=columns)
        return rows.assign(**{name: rows[name].map(python_profile_mode_to_str) for name in ("start_mode", "end_mode")})

    def list_available_node_ids(self, refresh_stats: bool = True) -> list[str]:
        self._refresh(refresh_stats)
        return sorted({profile.node_id for profile in self.python_profile_stats})


class cProfileAnalysis(PythonProfileAnalysis):
    name = CPROFILE_NAME

    def _result(self, profiles: list[Profile]) -> cProfileStats:
        total = pstats.Stats()
        for profile in profiles:
            try:
                total.add(profile.stats_path)
            except (OSError, EOFError, ValueError, TypeError, AttributeError) as error:
                raise StepscopeError(f"cannot read {profile.stats_path} ({reason(error)}). Profile anew.") from None
        return cProfileStats(total)

    def fetch_profile_stats_by_training_phase(
        self, node_id: str = "any", refresh_stats: bool = True
    ) -> dict[Modes, cProfileStats]:
        profiles = self._chosen(lambda _: True, node_id, refresh_stats)
        pairs = dict.fromkeys(map(_modes, profiles))
        return {pair: self._result([p for p in profiles if _modes(p) == pair]) for pair in pairs}

    def fetch_profile_stats_by_job_phase(
        self, node_id: str = "any", refresh_stats: bool = True
    ) -> dict[str, cProfileStats]:
        """`training_loop` is always there, if only empty."""
        found = self.fetch_profile_stats_by_training_phase(node_id, refresh_stats)
        found.setdefault((TRAIN, TRAIN), self._result([]))
        return {name: found[pair] for pair, name in _JOB_PHASES.items() if pair in found}


class PyinstrumentAnalysis(PythonProfileAnalysis):
    name = PYINSTRUMENT_NAME

    def _result(self, profiles: list[Profile]) -> list[PyinstrumentStepStats]:
        return [PyinstrumentStepStats(profile.stats_path) for profile in profiles]


def _modes(profile: Profile) -> Modes:
    return profile.start_mode, profile.end_mode


def _known(start: PythonProfileModes, end: PythonProfileModes) -> Modes:
    """Programs ask for GLOBAL where smdebug could not tell that a script was training."""
    start, end = (TRAIN if mode == PythonProfileModes.GLOBAL else mode for mode in (start, end))
    return start, end
