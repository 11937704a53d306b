"""Whether a run is over."""

from __future__ import annotations

import os

from stepscope.format.hook_names import END_MARKER
from stepscope.format.layout import RunFolder
from stepscope.format.processes import read_processes


def has_training_ended(trial_prefix: str | os.PathLike[str]) -> bool:
    folder = RunFolder(trial_prefix)
    records = [record for record in read_processes(folder) if record.role != "monitor"]
    if not records:
        return (folder.path / END_MARKER).exists()
    return not any(record.is_alive() for record in records)
