"""Call code that may raise, exit or never return, and go on whatever it does."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

_Result = TypeVar("_Result")

# Time is counted in ticks, not by the clock, so that a process that was suspended blames nobody for it.
_TICK_SECONDS = 0.05


class _Batch(threading.Thread, Generic[_Result]):
    """One thread makes all calls in turn, which is much cheaper than one for each."""

    def __init__(self, calls: list[Callable[[], _Result]]) -> None:
        super().__init__(name="stepscope-limited", daemon=True)
        self.results: list[_Result | BaseException] = []
        self.beats = 0
        self._calls = calls
        self._abandoned = False

    def run(self) -> None:
        for call in self._calls:
            if self._abandoned:
                return
            try:
                self.results.append(call())
            except BaseException as error:
                self.results.append(error)

    def abandon(self) -> None:
        """A call that sleeps costs nothing, but one that spins would slow all others, so it gets an exception."""
        self._abandoned = True
        if self.is_alive():
            _interrupt(self.ident or 0)
            # That raises a flag for all threads, and on Python 3.11 one under a profiler or a debugger spins until it
            # is down. Any thread that takes such an exception lowers it, and a sleeper still gets its own on waking.
            other = threading.Thread(target=_take_an_interruption, daemon=True)
            other.start()
            other.join(1.0)


def _interrupt(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


def _take_an_interruption() -> None:
    with contextlib.suppress(SystemExit):
        _interrupt(threading.get_ident())
        for _ in range(1000):  # It strikes at a turn of a loop, if not before.
            pass


def note_progress() -> None:
    """Start the present call's time anew, since it is made of many calls of a user's code."""
    if isinstance(batch := threading.current_thread(), _Batch):
        batch.beats += 1


def call_each(calls: Mapping[str, Callable[[], _Result]], seconds: float) -> dict[str, _Result | BaseException]:
    """Each call's result, or what it raised, or a TimeoutError if it took over `seconds`."""
    results: list[_Result | BaseException] = []
    while len(results) < len(calls):
        batch = _Batch(list(calls.values())[len(results) :])
        batch.start()
        done, waited = 0, 0.0
        while batch.is_alive() and waited < seconds:
            batch.join(_TICK_SECONDS)
            now = len(batch.results) + batch.beats
            done, waited = now, waited + _TICK_SECONDS if now == done else 0.0
        results += batch.results
        if len(results) < len(calls):
            batch.abandon()
            results.append(TimeoutError(f"no answer within {seconds:g} s"))
    return dict(zip(calls, results, strict=True))


def call_within(call: Callable[[], _Result], seconds: float) -> _Result | BaseException:
    return call_each({"": call}, seconds)[""]
