"""Named HTTP servers on loopback, which run a user's handlers and outlive the process that started them.

A worker imports this package too, so it loads nothing but the standard library, and runs on Python 3.9.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

from stepscope.jobs.endpoints.state import Endpoint, names

__all__ = ["delete", "describe", "names"]

_END_SECONDS = 30.0  # More than the front gives its requests and its workers together.
_KILL_SECONDS = 5.0


def describe(name: str) -> dict[str, Any]:
    """`status` is starting, running or failed, and `failure` says why it failed. `created` is in Unix seconds."""
    endpoint = Endpoint(name)
    state = endpoint.state()
    return {
        "name": name,
        "status": state.status,
        "url": state.url,
        "created": state.created,
        "log": str(endpoint.log),
        "failure": state.failure,
    }


def delete(name: str) -> None:
    """Returns once its processes have ended and its folder is gone. On another machine, they end soon after."""
    import psutil

    endpoint = Endpoint(name)
    state = endpoint.state()
    # Before there is a URL, the process is the one that called `deploy`.
    if state.port is not None and state.process.is_alive_here():
        family = []
        with contextlib.suppress(psutil.Error):
            front = psutil.Process(state.process.pid)
            family = [front, *front.children(recursive=True)]
            front.terminate()
            _wait(family[:1], _END_SECONDS)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        _wait(family, _KILL_SECONDS)
    endpoint.remove()


def _wait(processes: list[Any], seconds: float) -> None:
    """psutil's own wait lasts until a process is reaped, and a container's first process may never do that."""
    import psutil

    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
