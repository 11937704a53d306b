"""The snapshot of a job's code, so that an edit made after its start does not reach it."""

from __future__ import annotations

import difflib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stepscope.format.errors import StepscopeError
from stepscope.format.home import home, local_path
from stepscope.format.layout import DEFAULT_ROOT
from stepscope.jobs import archives, storage

LARGEST_BYTES = 2 * 1024**3

_LEFT_OUT = {".git", "__pycache__", ".ipynb_checkpoints", DEFAULT_ROOT.name}


def snapshot(entry_point: str, source: str | None, dependencies: Sequence[str], folder: Path) -> str:
    """Copy all of `source`, a folder or an archive, or else the script alone. Returns the script's name in `folder`."""
    files: dict[str, Path] = {}
    local = None if source is None else local_path(source)
    if source is None:
        script = Path(entry_point).expanduser()
        name = _checked_script(script.parent, script.name, entry_point)
        files[name] = script
    elif local is not None and local.is_dir():
        name = _checked_script(local, os.path.relpath(local / entry_point, local), f"{entry_point} in {source}")
        files |= _files(local, "")
    elif "://" in source or (local is not None and local.is_file()):
        with tempfile.TemporaryDirectory() as scratch:
            archives.unpack(storage.fetch(source, Path(scratch, "source")), folder, source)
        name = _checked_script(folder, os.path.normpath(entry_point), f"{entry_point} in {source}")
    else:
        raise StepscopeError(f"the source folder {source} does not exist. Check the path.")
    for dependency in dependencies:
        path = Path(os.path.abspath(os.path.expanduser(dependency)))
        if not path.exists():
            raise StepscopeError(f"the dependency {dependency} does not exist. Check the path.")
        files |= _files(path, f"{path.name}/") if path.is_dir() else {path.name: path}
    if (size := sum(file.stat().st_size for file in files.values())) > LARGEST_BYTES:
        raise StepscopeError(
            f"the code takes {size / 1024**3:.1f} GiB, and the limit is {LARGEST_BYTES / 1024**3:g}. "
            "Move data out of the source folder, and pass it as a channel."
        )
    for relative, file in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / relative)
    return name


def _checked_script(folder: Path, name: str, shown_as: str) -> str:
    if name.split("/")[0] == ".." or os.path.isabs(name):
        raise StepscopeError(f"the entry point {shown_as} lies outside that folder. Name a file inside it.")
    if not (folder / name).is_file():
        files = [file for place in (folder, (folder / name).parent) for file in place.glob("*") if file.is_file()]
        nearest = difflib.get_close_matches(name, [os.path.relpath(file, folder) for file in files], n=1, cutoff=0.5)
        way_out = f"Did you mean {nearest[0]}?" if nearest else "Name a script, relative to any source folder."
        raise StepscopeError(f"there is no entry point {shown_as}. {way_out}")
    return name


def _files(folder: Path, prefix: str, above: frozenset[Path] = frozenset()) -> dict[str, Path]:
    files, above = {}, above | {folder.resolve()}
    for entry in folder.iterdir():
        if entry.is_file():
            files[prefix + entry.name] = entry
        elif entry.name in _LEFT_OUT or (entry / "pyvenv.cfg").exists():
            continue
        elif entry.is_dir() and entry.resolve() not in (*above, home().resolve()):
            files |= _files(entry, f"{prefix}{entry.name}/", above)
    return files
