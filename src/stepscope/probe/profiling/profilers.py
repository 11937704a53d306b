"""cProfile and pyinstrument behind one interface. They profile the thread that starts them."""

from __future__ import annotations

import _lsprof
import collections
import functools
import marshal
import operator
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from stepscope.probe import callsite

if TYPE_CHECKING:
    from pathlib import Path

MOST_FUNCTIONS = 200

_Key = tuple[str, int, str]  # The file, the line and the name, as `pstats` has them.

_displaced: list[object] = []  # Freeing a profiler that was never switched off would switch off its successor.


class Unavailable(Exception):
    """The message says why this profiler cannot run now."""

    def __init__(self, outcome: str, why: str) -> None:
        super().__init__(why)
        self.outcome = outcome


class Profiler:
    """This one records nothing, for windows that only sample stacks."""

    suffix = ""
    displaced = False  # The script's own profiler has taken over.

    def start(self) -> None:
        """Begin afresh."""

    def stop(self) -> None:
        """May be called again."""

    def hold(self, held: bool) -> None:
        """Leave out a stretch, if following it is dear."""

    def functions(self) -> list[dict[str, Any]]:
        return []

    def save(self, path: Path) -> None:
        """Write the profile in its tool's own format."""


def make(name: str, timer: str) -> Profiler:
    return CProfile(timer) if name == "cprofile" else Pyinstrument() if name == "pyinstrument" else Profiler()


def _off_cpu_clock() -> Callable[[], float]:
    # Built of C functions alone: `torch.compile` would try to compile a Python one.
    return functools.partial(next, map(operator.sub, iter(time.perf_counter, None), iter(time.thread_time, None)))


class CProfile(Profiler):
    """Through `_lsprof`, since `cProfile` imports `profile`, which many a script has a file of its own for."""

    suffix = ".pstats"

    def __init__(self, timer: str) -> None:
        clocks = {"cpu": time.thread_time, "off_cpu": _off_cpu_clock()}
        self._profiler: Any = _lsprof.Profiler(clocks[timer]) if timer in clocks else _lsprof.Profiler()
        self._running = False

    def start(self) -> None:
        self.stop()
        self._profiler.clear()
        self._enable()

    def hold(self, held: bool) -> None:
        if held:
            self.stop()
        elif not (self._running or self.displaced):
            self._enable()

    def _enable(self) -> None:
        try:
            if sys.getprofile() is not None:
                raise ValueError
            self._profiler.enable()
        except ValueError:
            raise Unavailable("yielded", "another Python profiler was running") from None
        self._running = True

    def stop(self) -> None:
        if self._running and sys.version_info < (3, 12) and sys.getprofile() is not self._profiler:
            self.displaced = True
            _displaced.append(self._profiler)
        elif self._running:
            self._profiler.disable()
        self._running = False

    def functions(self) -> list[dict[str, Any]]:
        entries = self._profiler.getstats()
        return _dearest({_key(e.code): (e.callcount, e.inlinetime, e.totaltime) for e in entries})

    def save(self, path: Path) -> None:
        def figures(entry: Any) -> tuple[int, int, float, float]:
            return entry.callcount - entry.reccallcount, entry.callcount, entry.inlinetime, entry.totaltime

        entries = self._profiler.getstats()
        callers: dict[_Key, dict[_Key, object]] = collections.defaultdict(dict)
        for entry in entries:
            for call in entry.calls or ():
                primitive, calls, *times = figures(call)
                callers[_key(call.code)][_key(entry.code)] = (calls, primitive, *times)
        path.write_bytes(marshal.dumps({_key(e.code): (*figures(e), callers[_key(e.code)]) for e in entries}))


class Pyinstrument(Profiler):
    suffix = ".html"

    def __init__(self) -> None:
        try:
            import pyinstrument
        except ImportError:
            why = "the script's Python has no pyinstrument. Install it there, or use cprofile"
            raise Unavailable("failed", why) from None
        self._profiler: Any = pyinstrument.Profiler(async_mode="disabled")

    def start(self) -> None:
        self.stop()
        if sys.getprofile() is not None:
            raise Unavailable("yielded", "another Python profiler was running")
        self._profiler.reset()
        self._profiler.start()
        self._hook = sys.getprofile()

    def stop(self) -> None:
        if self._profiler.is_running and not self.displaced:
            # Another pyinstrument shares the hook, and stays on. Any other profiler has replaced it.
            self.displaced = type(sys.getprofile()) is not type(self._hook)
            if not self.displaced:
                self._profiler.stop()

    def functions(self) -> list[dict[str, Any]]:
        session = self._profiler.last_session
        sums: dict[_Key, tuple[int | None, float, float]] = {}
        for identifiers, seconds in session.frame_records if session else ():
            places = (identifier.split("\1")[0].split("\0") for identifier in identifiers[1:])
            keys = [(place[1], int(place[2]), place[0]) for place in places if len(place) == 3]
            for key in set(keys):
                _, own, total = sums.get(key, (None, 0.0, 0.0))
                sums[key] = (None, own + seconds * (key == keys[-1]), total + seconds)
        return _dearest(sums)

    def save(self, path: Path) -> None:
        path.write_text(self._profiler.output_html(), encoding="utf-8")


def _key(code: CodeType | str) -> _Key:
    return ("~", 0, code) if isinstance(code, str) else (code.co_filename, code.co_firstlineno, code.co_name)


def _dearest(figures: dict[_Key, tuple[Any, float, float]]) -> list[dict[str, Any]]:
    """By their own time, and the user's functions by their whole time as well."""
    keys = [key for key in figures if not callsite.is_ours(key[0]) and key[2] != "_stand_in"]
    users = [key for key in keys if key[1] and callsite.is_users(key[0])]
    kept = sorted(keys, key=lambda key: -figures[key][1])[: MOST_FUNCTIONS // 2]
    kept += sorted(users, key=lambda key: -figures[key][2])[: MOST_FUNCTIONS // 2]
    return [
        {
            "function": name,
            "where": f"{callsite.short_path(path)}:{line}" if line else None,
            "calls": figures[path, line, name][0],
            "self_ms": round(max(figures[path, line, name][1], 0) * 1e3, 3),
            "total_ms": round(max(figures[path, line, name][2], 0) * 1e3, 3),
        }
        for path, line, name in dict.fromkeys(kept)
    ]
