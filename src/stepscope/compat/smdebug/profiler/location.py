"""Finding the run behind a profiler's output path."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path

from stepscope.compat.smdebug.exceptions import SMDebugTypeError
from stepscope.format import home
from stepscope.format.errors import StepscopeError
from stepscope.format.layout import RunFolder
from stepscope.jobs import storage
from stepscope.store.catalog import find_run

_PART = re.compile(r"/(framework|system)(?=/|$)")  # smdebug keeps its files below these.
_JOBS_OUTPUT = re.compile(r"(.+)/([^/]+)/profiler-output")
_DOWNLOADED = ("run.json", "workers/", "live/", "tables/steps/", "tables/spans/", "tables/events/", "tables/system/")


class NoRunError(StepscopeError):
    pass


class Location:
    """A run on this machine. That of a job which is only starting may not be there yet."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)

    def refresh(self) -> None:
        """Bring the folder up to date."""

    def profile(self, name: str) -> Path:
        return self.folder.profiles / Path(name).name


class _Download(Location):
    """Of a remote run, the parts that hold times. Tensors stay where they are."""

    def __init__(self, uri: str) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="stepscope-")) / uri.rpartition("/")[2])
        atexit.register(shutil.rmtree, self.folder.path.parent, ignore_errors=True)
        self._uri = uri

    def refresh(self) -> None:
        names = [uri[len(self._uri) + 1 :] for uri in storage.find(self._uri + "/")]
        files = {storage.inside(self.folder.path, name): name for name in names if name.startswith(_DOWNLOADED)}
        for file, name in files.items():
            if not file.exists() or name.startswith(("workers/", "live/")):  # The others never change.
                storage.fetch(storage.join(self._uri, name), file)
        for journal in set(self.folder.live.glob("*")) - files.keys():
            journal.unlink()

    def profile(self, name: str) -> Path:
        file = super().profile(name)
        return file if file.exists() else storage.fetch(storage.join(self._uri, "profiles", file.name), file)


def locate(path: str | os.PathLike[str]) -> Location:
    if not isinstance(path, (str, os.PathLike)):
        raise SMDebugTypeError(f"the path is {path!r}, but must be a run's folder, or a job's profiler-output.")
    given = os.fspath(path).strip().rstrip("/") or "/"
    roots = [given, *(given[: part.start()] for part in reversed(list(_PART.finditer(given))))]
    for root in roots:
        local = home.local_path(root)
        if local is not None and (local / "run.json").is_file():
            return Location(local.resolve())
        if (run := _run_of_job(root)) is not None:
            return Location(run)
    for root in roots:
        if home.local_path(root) is None and f"{root}/run.json" in storage.find(f"{root}/run.json"):
            return _download(root)
    raise NoRunError(_absence(given))


@functools.cache
def _download(uri: str) -> _Download:
    return _Download(uri)


def _run_of_job(uri: str) -> Path | None:
    """A job of this machine is read where it runs, since a remote bucket gets its output only at the end."""
    from stepscope.compat.sagemaker.stored_job import StoredJob

    output, local = _JOBS_OUTPUT.fullmatch(uri), home.local_path(uri)
    name = output[2] if output else local.name if local and local.parent == home.runs_of_jobs() else ""
    with contextlib.suppress(StepscopeError, OSError, ValueError):
        job = StoredJob(name)
        base = (job.request().get("ProfilerConfig") or {}).get("S3OutputPath", "")
        if output is None or output[1].rstrip("/") == base.rstrip("/"):
            return job.run.path
    return None


def _absence(path: str) -> str:
    way_out = "Give a run's folder, or a job's profiler_s3_output_path."
    local = home.local_path(path)
    if local is None:
        return f"{path} holds no run of stepscope. {way_out}"
    if (local / "system").is_dir() or (local / "framework").is_dir():
        return f"{path} holds files of SageMaker's own profiler, which stepscope cannot read. {way_out}"
    try:
        find_run(local)
    except StepscopeError as error:
        return str(error)
    return f"{path} {'holds no run of stepscope' if local.exists() else 'does not exist'}. {way_out}"
