"""A run may come from anyone, so the rule files that it names are only a wish. The local settings decide."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from stepscope.format.errors import StepscopeError
from stepscope.format.layout import RunFolder
from stepscope.format.settings import Settings
from stepscope.format.settings_file import find_settings, load_settings


def with_local_files(recorded: Settings, folder: RunFolder) -> tuple[Settings, list[str]]:
    """The run's settings with only local rule files, and the names of the files that were left out.

    Files are matched by name, so a run from another clone of the project is judged by this clone's copy.
    """
    if not recorded.rule_files:
        return recorded, []
    wished = [Path(file).name for file in recorded.rule_files]
    local = [file for file in _local_files(folder) if Path(file).name in wished]
    found = {Path(file).name for file in local}
    return replace(recorded, rule_files=local), [name for name in wished if name not in found]


def _local_files(folder: RunFolder) -> list[str]:
    with contextlib.suppress(StepscopeError):
        path = find_settings()
        # Settings inside the run came with it, even if that is the working directory.
        if path is not None and not path.parent.resolve().is_relative_to(folder.path.resolve()):
            return load_settings(path).rule_files
    return []
