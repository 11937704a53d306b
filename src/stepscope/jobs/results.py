"""What is done with a job's files once its script has ended. A step that fails leaves them where they were."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.hook_names import END_MARKER
from stepscope.format.layout import RunFolder
from stepscope.jobs import archives, storage


def close_hook_run(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):  # Journals are a whole run, so this is no reason to lose the model.
        folder.path.mkdir(parents=True, exist_ok=True)
        (folder.path / END_MARKER).touch()
        if folder.manifest.exists():
            from stepscope.store.seal import seal  # Late, since Arrow is large.

            seal(folder)


def pack_together(archive: str, folders: Sequence[str]) -> None:
    """Where hosts wrote files of one name, the first host's is taken."""
    first, *others = map(Path, folders)
    try:
        first.mkdir(parents=True, exist_ok=True)
        for other in others:
            for file in list(storage.files_in(other)):
                if not os.path.lexists(target := first / file.relative_to(other)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.symlink_to(file)
        archives.pack(first, Path(archive))
    except OSError as error:
        raise StepscopeError(f"cannot write {archive}: {reason(error)}. The files stay in {first}.") from None


def upload(folder: Path, uri: str) -> None:
    try:
        storage.upload(folder, uri)
    except (StepscopeError, OSError) as error:
        raise StepscopeError(f"{str(error).rstrip('.')}. The files stay in {folder}.") from None
