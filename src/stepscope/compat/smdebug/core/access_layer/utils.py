"""Whether a run is over."""

from __future__ import annotations

import os

from stepscope.compat.smdebug.core import job
from stepscope.compat.smdebug.core.locations import local_folder
from stepscope.format.hook_names import END_MARKER
from stepscope.format.layout import RunFolder
from stepscope.format.processes import read_processes


def has_training_ended(trial_prefix: str | os.PathLike[str]) -> bool:
    folder = RunFolder(local_folder(os.fspath(trial_prefix), "read"))
    if (folder.path / END_MARKER).exists():
        return True
    if (state := job.state_of(folder)) is not None:
        return state.outcome is not None  # A job that was killed leaves no marker.
    records = [record for record in read_processes(folder) if record.role != "monitor"]
    return bool(records) and not any(record.is_alive() for record in records)
