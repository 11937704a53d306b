from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field

from stepscope.rules import hangs
from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Tables


@dataclass
class _Start:
    launched: float = math.inf
    latest: float = -math.inf
    first_step: float = math.inf
    has_framework: bool = False
    worker: str = ""
    stacks: list[hangs.Seen] = field(default_factory=list)


@dataclass
class MaxInitializationTime(Rule):
    """The job takes long to reach its first step.

    **Harm.** Its machines are idle meanwhile, at every launch and at every resume.

    **Fix.** Prepare the data once, in a job of its own, or stream it. `--profile python@start` shows where the time
    goes.

    **What can fool it.** A program that imports PyTorch and is not meant to train.
    """

    threshold: float = parameter(20.0, "minutes from the launch to the end of the first step or batch")

    def __post_init__(self) -> None:
        self._starts: dict[int, _Start] = collections.defaultdict(_Start)

    def observe(self, new: Tables) -> None:
        for (_, attempt), (first, last) in new.extent("system").items():
            start = self._starts[attempt]
            start.launched, start.latest = min(start.launched, first), max(start.latest, last)
        for (worker, attempt), (first, _) in new.extent("steps").items():
            start = self._starts[attempt]
            start.first_step, start.has_framework = min(start.first_step, first), True
            start.worker = min(start.worker or worker, worker)
        for event in new.events("starting"):
            start = self._starts[event.attempt]
            start.has_framework, start.stacks = True, [hangs.Seen.of(group) for group in event.data["stacks"]]

    def findings(self) -> list[Finding]:
        timed = {key: start for key, start in self._starts.items() if start.has_framework and start.latest > -math.inf}
        found = [finding for attempt, start in timed.items() if (finding := self._judge(attempt, start))]
        if not found and not any(start.first_step < math.inf for start in timed.values()):
            raise NoData("it needs system samples and a first step")
        return found

    def _judge(self, attempt: int, start: _Start) -> Finding | None:
        reached = start.first_step < math.inf
        seconds = (start.first_step if reached else start.latest) - start.launched
        if seconds <= 60 * self.threshold:
            return None
        length = f"{seconds / 60:,.0f} minutes" if seconds >= 120 else f"{seconds:.0f} s"
        message = f"The first step came {length} after the launch." if reached else f"No step has come in {length}."
        verdict = hangs.verdict(start.stacks)
        if verdict is not None:
            message += f" When the limit was reached: {verdict.story}"
        return self.finding(
            "warning",
            0,
            "",
            message=message,
            fix="Prepare the data once, in a job of its own, or stream it. To see where the time goes, run with "
            "--profile python@start.",
            where=None if verdict is None else verdict.suspect.where,
            worker=start.worker if verdict is None else verdict.suspect.workers[0],
            attempt=attempt,
            seconds=seconds,
        )
