"""The hook's counters, kept beside the script's checkpoints so that a restarted job counts on from there."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from stepscope.compat.smdebug.core import config_constants as constants
from stepscope.compat.smdebug.core.json_config import local_path_in
from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.format.files import replace_file

_FILE = "metadata.json"
_KEYS = ("training-run", "latest-global-step-saved", "latest-global-step-seen", "latest-mode-step")
_STATES_KEPT = 100


class State(NamedTuple):
    training_run: int
    last_saved_step: int | None
    step: int
    mode_steps: dict[ModeKeys, int]


class StateStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen = self._checkpoints()
        self._states: list[State] = []
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            for stored in json.loads((folder / _FILE).read_bytes()):
                run, saved, seen, by_mode = (stored[key] for key in _KEYS)
                self._states.append(
                    State(int(run), saved, int(seen), {ModeKeys[m]: int(n) for m, n in by_mode.items()})
                )

    @classmethod
    def configured(cls) -> StateStore | None:
        file = os.environ.get(constants.CHECKPOINT_CONFIG_FILE_PATH_ENV_VAR, constants.DEFAULT_CHECKPOINT_CONFIG_FILE)
        folder = local_path_in(file)
        return None if folder is None else cls(Path(folder).absolute())

    def latest(self) -> State | None:
        return max(reversed(self._states), key=lambda state: state.step, default=None)

    def note_if_checkpointed(self, state: State) -> None:
        before, self._seen = self._seen, self._checkpoints()
        if self._seen and self._seen != before:
            self._states = [*self._states[-_STATES_KEPT:], state]
            rows = [(*each[:3], {mode.name: n for mode, n in each.mode_steps.items()}) for each in self._states]
            replace_file(self._folder / _FILE, json.dumps([dict(zip(_KEYS, row)) for row in rows]))

    def _checkpoints(self) -> dict[str, tuple[int, int]]:
        found = {}
        for directory, _, names in os.walk(self._folder):
            for name in names:
                if _FILE not in name and "sagemaker-uploaded" not in name:
                    with contextlib.suppress(OSError):
                        stat = os.stat(path := os.path.join(directory, name))
                        found[path] = stat.st_size, stat.st_mtime_ns
        return found
