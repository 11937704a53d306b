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


def cpu_seconds(action):
    """This thread's CPU time, which leaves out what other processes take."""
    started = time.thread_time()
    action()
    return time.thread_time() - started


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


def with_background(sides, turns, watched_steps):
    """One round of "plain" and "watched". What other threads use meanwhile is charged to the watched steps."""
    before = time.process_time() - time.thread_time()
    (means,) = alternate(sides, 1, turns)
    means["background"] = (time.process_time() - time.thread_time() - before) / watched_steps
    means["watched"] += means["background"]
    return means
