"""Keeps our threads out of Python profiles. From Python 3.12, cProfile takes all threads' calls for one stack."""

from __future__ import annotations

import contextlib
import sys


def hide_this_thread() -> None:
    """The interpreter sends no events for a thread that it believes to be inside a profiler's callback."""
    if sys.version_info >= (3, 12):
        with contextlib.suppress(ImportError, AttributeError):
            import ctypes

            state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
            ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))(state)
