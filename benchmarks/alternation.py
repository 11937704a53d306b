"""Measuring a small difference on a noisy machine."""

import statistics
import time
from typing import NamedTuple


class Figure(NamedTuple):
    """The median of some rounds, with their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values):
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high)

    def text(self, unit, scale=1.0, digits=2):
        median, low, high = (f"{value * scale:.{digits}f}" for value in self)
        return f"{median}{unit} ({low} to {high})"


def cpu_seconds(action, clock=time.process_time):
    """CPU time leaves out what other processes take. By default it counts every thread of this one."""
    started = clock()
    action()
    return clock() - started


def alternate(sides, rounds, turns):
    """Each side's mean per round. A side is a function that takes one turn and returns its seconds."""
    names, means = list(sides), []
    for _ in range(rounds):
        totals = dict.fromkeys(names, 0.0)
        for _ in range(turns):
            names.reverse()
            for name in names:
                totals[name] += sides[name]() / turns
        means.append(totals)
    return means
