"""One open profiling window, and the interface of what fills it."""

from __future__ import annotations

import bisect
import time
from pathlib import Path
from typing import Any

from stepscope.format.layout import RunFolder
from stepscope.format.profiling import WindowPlan
from stepscope.format.rows import Row
from stepscope.probe.recorder import Recorder

MOST_ROWS = 100_000
MOST_FILE_BYTES = 50_000_000
MODULE_MARK = "module: "
OUR_MARK = "stepscope"  # Names a range in a trace whose operators are ours.


class Window:
    def __init__(self, recorder: Recorder, number: int, plan: WindowPlan, step: int) -> None:
        self.number = number
        self.plan = plan
        self.first_step = self.step = step  # `step` is the one under way.
        self.start = time.time()
        self.rows = 0
        self.is_asked_for = True  # By the user, and not by a rule.
        self.is_over = False
        self.outcome = "done"  # Or "limit", "yielded", "stopped", "missed" or "failed".
        self.phases: list[tuple[str, float, float, int]] = []  # Each with its start, its end and its step.
        self.note: str | None = None
        self.files: list[str] = []
        self.recorder = recorder
        self._file_bytes = 0
        self._step_starts: list[tuple[float, int]] = [(0.0, step)]

    def advance(self, step: int) -> None:
        if step != self.step and not self.is_over:
            self.step = step
            self._step_starts.append((time.time(), step))

    def step_at(self, moment: float) -> int:
        return self._step_starts[bisect.bisect_left(self._step_starts, (moment,)) - 1][1]

    def give_up(self, outcome: str, note: str) -> None:
        self.is_over = True
        if self.outcome == "done":
            self.outcome, self.note = outcome, note

    def add(self, table: str, rows: list[Row]) -> None:
        kept = rows[: MOST_ROWS - self.rows]
        self.rows += len(kept)
        if len(kept) < len(rows):
            self.give_up("limit", f"it reached the limit of {MOST_ROWS:,} rows")
        if kept:  # Counted as one, since a full queue would drop the steps that follow.
            self.recorder.writer.defer(lambda rows, tables: tables[table].extend(rows), kept, 1)

    def event(self, kind: str, subject: str, where: str | None, data: dict[str, Any]) -> None:
        self.recorder.event(self.step, kind, subject, where, {"window": self.number, **data})

    def new_file(self, suffix: str) -> Path:
        """Where to write a profiler's own output. Hand it to `keep` afterwards."""
        folder: RunFolder = self.recorder.folder
        folder.profiles.mkdir(exist_ok=True)
        name = f"{self.recorder.record.key}.{self.number}.{self.plan.kind}-{len(self.files)}{suffix}"
        return folder.profiles / name

    def keep(self, path: Path) -> None:
        size = path.stat().st_size
        if self._file_bytes + size > MOST_FILE_BYTES:
            path.unlink()
            self.give_up("limit", f"its files reached the limit of {MOST_FILE_BYTES // 10**6} MB")
        else:
            self._file_bytes += size
            self.files.append(f"{path.parent.name}/{path.name}")


class Collector:
    """Fills one window. Every method runs on the training thread, between two batches."""

    slows_steps = False

    def open(self, window: Window) -> None:
        raise NotImplementedError

    def tick(self, window: Window) -> None:
        """A batch has ended, and the window stays open."""

    def hold(self, held: bool) -> None:
        """While held, this thread works for other windows."""

    def can_close(self) -> bool:
        """The window is over. This is asked at each turn until it says yes, or the script ends."""
        return True

    def abandon(self) -> None:
        """In a forked child: undo what `open` did, and write nothing."""

    def close(self, window: Window) -> None:
        """Undo all that `open` did, even if that failed half-way."""
        raise NotImplementedError
