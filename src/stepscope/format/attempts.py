"""An attempt is one launch into a run: the first makes the folder, and each resume adds to it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import NamedTuple

from stepscope.format import control
from stepscope.format.errors import StepscopeError
from stepscope.format.layout import DEFAULT_ROOT, Manifest, RunFolder, create_run
from stepscope.format.processes import ProcessRecord, read_processes
from stepscope.format.settings import Settings
from stepscope.format.stop_request import retire_stop_request


class Attempt(NamedTuple):
    folder: RunFolder
    manifest: Manifest  # The run's, with this attempt's command and settings.
    launcher: ProcessRecord


def begin_attempt(out: str | os.PathLike[str] | None, manifest: Manifest, resume: bool) -> Attempt:
    """With `resume` and nothing to resume it starts a run, so that a job that is requeued needs one command only."""
    launcher = ProcessRecord("launcher", "launcher")
    folder = _run_to_resume(out, manifest.name) if resume else None
    if folder is None:
        folder = create_run(out, manifest)
        launcher.claim(folder)
        return Attempt(folder, manifest, launcher)
    first, earlier = folder.read_manifest(), read_processes(folder)
    launcher.attempt = max((record.attempt for record in earlier), default=0) + 1
    launcher.command, launcher.settings = manifest.command, manifest.settings.to_stored()
    folder.prepare(first)
    if any(record.role != "monitor" and record.is_alive() for record in earlier) or not launcher.claim(folder):
        raise StepscopeError(f"{folder} is still running, so it cannot be resumed. Wait for it to end, or stop it.")
    retire_stop_request(folder, max((r.attempt for r in earlier if r.role == "launcher"), default=0))
    return Attempt(folder, replace(first, command=manifest.command, settings=manifest.settings), launcher)


def _run_to_resume(out: str | os.PathLike[str] | None, name: str) -> RunFolder | None:
    if out is not None:
        return RunFolder(out) if RunFolder(out).manifest.is_file() else None
    created = {}
    for path in DEFAULT_ROOT.glob("*/run.json"):
        with contextlib.suppress(StepscopeError):
            if (manifest := RunFolder(path.parent).read_manifest()).name == name:
                created[manifest.created] = RunFolder(path.parent)
    return created[max(created)] if created else None


def latest_manifest(folder: RunFolder) -> Manifest:
    """The run's manifest, with the command and settings of its latest attempt, as `stepscope set` has left them."""
    manifest, attempt = folder.read_manifest(), 0
    for record in read_processes(folder, "launcher"):
        attempt = record.attempt
        if record.command and record.settings is not None:
            manifest = replace(manifest, command=record.command, settings=Settings.from_stored(record.settings))
    return replace(manifest, settings=control.after(manifest.settings, control.Inbox(folder, attempt).new()))
