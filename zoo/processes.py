"""Running a command on two cores and within a time limit, so that none of its processes outlives it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

import psutil

CORES = 2

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def run_alone(command, time_limit, **options):
    """The command's exit code, or None if it ran out of time. No other child of this process may start meanwhile."""
    # torchrun gives each rank a session of its own, so no process group holds them all. Orphans come to us instead.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    earlier = _descendants()
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_confine, **options
        )
        return process.wait(time_limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        while left := _descendants() - earlier:
            for straggler in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    straggler.kill()
            psutil.wait_procs(left, timeout=1)
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _descendants():
    return set(psutil.Process().children(recursive=True))


def _confine():
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # Should we be killed outright.
    if sys.platform == "linux":
        # Whether threads or workers are too many must not depend on the machine.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def _prctl(option, value):
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
