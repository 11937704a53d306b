"""Ends what a job's script has left running, such as ranks whose launcher was killed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from stepscope.format.job_state import JOB_VARIABLE
from stepscope.format.layout import RunFolder

_ROUNDS = 5  # A process may fork while it is being killed.


def end(folder: RunFolder, session: int | None, spared: Collection[int] = ()) -> None:
    """A process is the job's by its variable, which survives `setsid`, or by its session, which survives `env -i`.

    Only a member of the session may pass it: once it is empty, another may get its number.
    """
    import psutil  # The guard needs it only at the very end.

    for _ in range(_ROUNDS):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid in (os.getpid(), *spared) or process.status() == psutil.STATUS_ZOMBIE:
                    continue
                if os.getsid(process.pid) == session or process.environ().get(JOB_VARIABLE) == str(folder.path):
                    process.kill()
                    found.append(process)
        if not found:
            return
        psutil.wait_procs(found, timeout=0.2)
