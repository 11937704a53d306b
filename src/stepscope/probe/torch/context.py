"""What the parts of the adapter share."""

from __future__ import annotations

from typing import Any

from stepscope.probe.publisher import Publisher
from stepscope.probe.recorder import Recorder
from stepscope.probe.stopwatch import Stopwatch
from stepscope.probe.timeline import Timeline
from stepscope.probe.torch.calls import ModelCall
from stepscope.probe.torch.courier import Courier
from stepscope.probe.torch.gap import Gap
from stepscope.probe.torch.holdings.watch import Watch
from stepscope.probe.torch.models import Models
from stepscope.probe.torch.reduce import Reducer


class Context:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.faults = recorder.faults
        self.courier = Courier()
        self.reducer = Reducer(recorder, self.courier)
        self.publisher = Publisher(recorder, self.courier)
        self.timeline = Timeline(self.publisher)
        self.stopwatch = Stopwatch(self.faults, self.courier.stamp)
        self.models = Models()
        self.gap = Gap()
        self.anomaly_line: str | None = None  # The user's line that last switched anomaly detection on.
        self.memory = Watch(self)
        self.publisher.on_memory = self.memory.after_reading
        self.replaying = False  # The models that run now are run by us.
        self.calls: list[ModelCall] = []  # Those of the batch under way, kept until its update.
        self.compiled = False  # Inside a call of something that `torch.compile` returned.
        self.met_compiled = False  # At some time since a sampled forward pass began.

    def note(self, kind: str, subject: str, where: str | None, data: dict[str, Any]) -> None:
        """Record a fact about the step under way."""
        self.recorder.event(self.publisher.steps, kind, subject, where, data)

    def choose_clock(self) -> None:
        """Before a step on an accelerator: let the device time it."""
        self.timeline.stopwatch, self.stopwatch.fine = self.stopwatch, self.publisher.reads
