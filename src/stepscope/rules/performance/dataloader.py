from __future__ import annotations

import collections
from dataclasses import dataclass

import numpy as np

from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Event, Tables

_LEAST_STEPS = 20
_LEAST_SECONDS = 1.0
_PAUSE_MS = 50.0
_RARE = 0.2


@dataclass
class _Waiting:
    steps: int = 0
    total_ms: float = 0.0
    wait_ms: float = 0.0
    longest_ms: float = 0.0
    pauses: int = 0
    pause_ms: float = 0.0


@dataclass
class Dataloader(Rule):
    """Much of each training step is spent waiting for the next batch.

    **Harm.** The processor or GPU that trains is idle meanwhile.

    **Fix.** Raise `num_workers`. If the wait comes at the start of each epoch, set `persistent_workers=True`.
    If every core is in use already, make the dataset cheaper: decode and resize once, and cache the result.

    **What can fool it.** Only time inside a `DataLoader` counts as waiting. The first step and the longest wait
    are left out, and so are waits too short for workers to help.
    """

    threshold: float = parameter(40.0, "percent of the step time that is spent waiting", most=100)
    min_wait_ms: float = parameter(3.0, "and the least wait per step that is worth mending")

    def __post_init__(self) -> None:
        self._waiting: dict[tuple[str, int], _Waiting] = collections.defaultdict(_Waiting)
        self._loaders: dict[tuple[str, int], Event] = {}

    def observe(self, new: Tables) -> None:
        for event in new.events("loader"):
            self._loaders[event.worker, event.attempt] = event
        for key, steps in new.training.items():
            later = steps.step > 0
            waits, waiting = steps.data_ms[later], self._waiting[key]
            pauses = waits[waits > _PAUSE_MS]
            waiting.steps += len(waits)
            waiting.total_ms += float(np.sum(steps.duration_ms[later] - steps.stepscope_ms[later]))
            waiting.wait_ms += float(waits.sum())
            waiting.longest_ms = float(waits.max(initial=waiting.longest_ms))
            waiting.pauses += len(pauses)
            waiting.pause_ms += float(pauses.sum())

    def findings(self) -> list[Finding]:
        ready = [key for key in self._loaders if self._waiting[key].steps >= _LEAST_STEPS]
        if not ready:
            raise NoData(f"it needs {_LEAST_STEPS} steps" if self._loaders else "no DataLoader fed the training")
        return [finding for key in ready if (finding := self._judge(self._loaders[key], self._waiting[key]))]

    def _judge(self, loader: Event, waiting: _Waiting) -> Finding | None:
        waited = waiting.wait_ms - waiting.longest_ms
        wait = waited / (waiting.steps - 1)
        total = wait + (waiting.total_ms - waiting.wait_ms) / waiting.steps
        if waited < 1e3 * _LEAST_SECONDS or wait < self.min_wait_ms or 100 * wait / total < self.threshold:
            return None
        workers, cores = loader.data["num_workers"], loader.data["cores"] or 1
        at_epoch_starts = waiting.pauses < _RARE * waiting.steps and waiting.pause_ms > waiting.wait_ms / 2
        if workers and at_epoch_starts and not loader.data["persistent_workers"]:
            fix = "Most of the wait comes in a few long pauses, as when workers start. Set persistent_workers=True."
        elif workers < cores:
            fix = f"Raise num_workers from {workers}: {cores} cores are available. Or make the dataset cheaper to read."
        else:
            fix = (
                f"The {workers} workers already use all {cores} cores. Make the dataset cheaper: decode and resize "
                "once and cache the result, or move it to a faster disk."
            )
        return self.finding(
            "warning",
            loader.step,
            loader.subject,
            message=f"{wait / total:.0%} of the training time is spent waiting for data: {wait:.3g} of "
            f"{total:.3g} ms a step. With no wait, it would run up to "
            f"{total / max(total - wait, 1e-3):.1f} times as fast.",
            fix=fix,
            where=loader.where,
            worker=loader.worker,
            attempt=loader.attempt,
            wait_share=wait / total,
            wait_ms=wait,
            num_workers=workers,
        )
