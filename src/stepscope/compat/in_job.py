"""What a training job adds to each of its Python processes. It loads next to nothing until torch is imported."""

import os
import sys

from stepscope.compat import _SDK, _alias, host_names
from stepscope.probe.imports import ImportWatch
from stepscope.probe.startup import is_disabled


def attach() -> None:
    """Call it before the probe attaches, which must find the hook's wrappers in place."""
    _alias(*_SDK)
    host_names.resolve_locally()
    if os.environ.get("SMDEBUG_CONFIG_FILE_PATH") and not is_disabled():
        ImportWatch("torch", _attach_hook)


def _attach_hook() -> None:
    try:
        from stepscope.compat.smdebug.pytorch.automatic import patches

        patches.install()
    except Exception as error:
        sys.stderr.write(f"stepscope: this process saves no tensors ({error}). Training goes on.\n")
