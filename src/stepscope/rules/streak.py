"""A condition that has held in every sample since some step."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


@dataclass
class Streak(Generic[_Value]):
    since: int
    last: int
    samples: int
    latest: _Value


class Streaks(Generic[_Key, _Value]):
    def __init__(self) -> None:
        self.has_data = False
        self._streaks: dict[_Key, Streak[_Value]] = {}

    def note(self, key: _Key, step: int, evidence: _Value | None) -> None:
        """`evidence` is None where the condition does not hold, which ends the streak."""
        self.has_data = True
        if evidence is None:
            self._streaks.pop(key, None)
        else:
            streak = self._streaks.setdefault(key, Streak(step, step, 0, evidence))
            streak.last, streak.samples, streak.latest = step, streak.samples + 1, evidence

    def lasting(self, samples: int, steps: int = 0) -> Iterator[tuple[_Key, Streak[_Value]]]:
        return ((key, s) for key, s in self._streaks.items() if s.samples >= samples and s.last - s.since >= steps)
