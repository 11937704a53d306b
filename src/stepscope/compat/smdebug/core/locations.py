"""The folder behind a path or an `s3://` name."""

from __future__ import annotations

from stepscope.compat.smdebug.exceptions import SMDebugRuntimeError
from stepscope.format.errors import StepscopeError
from stepscope.format.home import local_path


def local_folder(place: str, action: str) -> str:
    """Raises for a bucket that is not local, which must never be taken for a folder here."""
    try:
        folder = local_path(place)
    except StepscopeError as error:
        raise SMDebugRuntimeError(f"cannot {action} {place}: {error}") from None
    if folder is None:
        raise SMDebugRuntimeError(
            f"cannot {action} {place}: only local folders and the local default bucket are supported. Use one of "
            "those, and copy the files."
        )
    return str(folder)
