"""Numbers finished steps and batches, charges their cost to the budget, and turns them into rows."""

from __future__ import annotations

import collections
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from stepscope.format.rows import ScalarRow, StepRow
from stepscope.probe.budget import Budget
from stepscope.probe.recorder import Recorder
from stepscope.probe.records import OURS, Batch, Loss, Span, Step
from stepscope.probe.summaries import stat_rows
from stepscope.probe.values import number

MEMORY_SECONDS = 0.25
SPIKE = 3.0


class Device(Protocol):
    """What the publisher needs of a framework."""

    def when_delivered(self, action: Callable[[], object]) -> None:
        """Call `action` once every value that was asked for so far is on the host. Keeps the order."""

    def memory_bytes(self) -> float | None: ...


class Publisher:
    def __init__(self, recorder: Recorder, device: Device) -> None:
        self.budget = Budget(recorder.settings)
        self.steps = 0
        self.sampled = True  # Whether the training step under way gets statistics.
        self.hidden_cost = 0.0  # Ours, but spent inside the script's phases.
        self._recorder = recorder
        self._device = device
        self._batches: collections.Counter[str] = collections.Counter()
        self._background = 0.0
        self._memory_read = -math.inf
        self._typical_loss: float | None = None
        self._rivals_noted = False

    def step(self, step: Step) -> None:
        index, background = self.steps, self._recorder.writer.cpu_seconds
        self._reassign_hidden_cost(step)
        cost = step.seconds[OURS] + background - self._background
        self._background = background
        self.budget.pay(index, sum(step.seconds), cost, self.sampled)
        self.steps += 1
        self._device.when_delivered(functools.partial(self._write_step, step, index, *self._stamp(step)))
        self.sampled = self.budget.wants_sample(self.steps)

    def evaluation(self, batch: Batch) -> None:
        mode = "predict" if batch.loss is None else "eval"
        index = self._batches[mode]
        self._batches[mode] += 1
        self._reassign_hidden_cost(batch)
        write = functools.partial(self._write_batch, batch, mode, index, self.steps, *self._stamp(batch))
        self._device.when_delivered(write)

    def remainder(self, step: Step) -> None:
        """Keep the losses and facts of a step that never ended."""
        self._device.when_delivered(functools.partial(self._write_details, step, self.steps, time.time()))

    def _reassign_hidden_cost(self, span: Span) -> None:
        seconds = span.seconds
        longest = seconds.index(max(seconds[:OURS]))
        moved = min(self.hidden_cost, seconds[longest])
        seconds[longest] -= moved
        seconds[OURS] += moved
        self.hidden_cost = 0.0

    def _stamp(self, span: Span) -> tuple[float, float | None]:
        """The wall time at which a span ended, and the memory in use if that was not read just now."""
        ended = time.time() - (time.perf_counter() - span.end)
        if span.end - self._memory_read < MEMORY_SECONDS:
            return ended, None
        self._memory_read = span.end
        return ended, self._device.memory_bytes()

    def _write_step(self, step: Step, index: int, ended: float, memory: float | None) -> None:
        own = step.losses[: step.own_losses] if step.own_losses else step.losses
        by_site = self._write_details(step, index, ended)
        loss = sum((_by_site(own) if step.own_losses else by_site).values()) if own else None
        norm = math.hypot(*[number(n) / (1.0 if s is None else number(s) or math.nan) for n, s in step.norms])
        non_finite = (
            step.non_finite
            or not math.isfinite(sum(by_site.values()))
            or (math.isnan(norm) and step.loss_scale is None)  # An infinite norm may be its own overflow.
        )
        if len(own) < len(step.losses) and not self._rivals_noted:
            self._rivals_noted = True
            self._recorder.event(index, "several_objectives", step.model or "", step.losses[-1].site, {})
        if non_finite or self._is_spike(loss):
            self.budget.alarm(index)
        row = StepRow(
            "train",
            index,
            index,
            ended,
            step.model,
            own[0].site if own else None,
            loss,
            non_finite,
            None if step.lr is None else number(step.lr),
            norm if step.norms and step.norm_is_whole else None,
            None if step.loss_scale is None else number(step.loss_scale),
            number(step.skipped) != 0,
            step.batches,
            memory,
            *_milliseconds(step.seconds),
        )
        self._recorder.writer.put("steps", row)

    def _write_details(self, step: Step, index: int, ended: float) -> dict[str | None, float]:
        writer = self._recorder.writer
        for fact in step.facts:
            fact(index)
        by_site = _by_site(step.losses)
        for site, value in by_site.items():
            writer.put("scalars", ScalarRow("train", index, ended, f"loss@{site}", value))
        if step.summaries:
            writer.put("stats", functools.partial(stat_rows, "train", index, step.summaries), len(step.summaries))
        return by_site

    def _write_batch(
        self, batch: Batch, mode: str, index: int, train_step: int, ended: float, memory: float | None
    ) -> None:
        loss = None if batch.loss is None else number(batch.loss)
        source = batch.source
        if batch.dataset_size is not None:
            source = f"{source} ({batch.dataset_size:,} samples)"
        non_finite = loss is not None and not math.isfinite(loss)
        row = StepRow(
            mode, index, train_step, ended, batch.model, source, loss, non_finite,
            None, None, None, False, 1, memory, *_milliseconds(batch.seconds),
        )  # fmt: skip
        self._recorder.writer.put("steps", row)
        if loss is not None:
            name = f"loss@{batch.loss_site or batch.source}"
            self._recorder.writer.put("scalars", ScalarRow(mode, index, ended, name, loss))

    def _is_spike(self, loss: float | None) -> bool:
        if loss is None:
            return False
        size = abs(loss)
        typical = size if self._typical_loss is None else self._typical_loss
        self._typical_loss = typical + (size - typical) / 16
        return size > SPIKE * typical


def _milliseconds(seconds: Sequence[float]) -> tuple[float, float, float, float, float, float, float]:
    """The duration, then each phase. Whole microseconds are as much as the clock knows, and cheap to write."""
    data, forward, backward, optimizer, other, ours = [int(part * 1e6) / 1e3 for part in seconds]
    return int(sum(seconds) * 1e6) / 1e3, data, forward, backward, optimizer, other, ours


def _by_site(losses: Sequence[Loss]) -> dict[str | None, float]:
    """Each call site's loss over a step: the mean of its micro-batches, whoever did the dividing."""
    if len(losses) == 1:
        return {losses[0].site: number(losses[0].value)}
    parts: dict[str | None, list[Loss]] = {}
    for loss in losses:
        parts.setdefault(loss.site, []).append(loss)
    return {
        site: sum(number(loss.value) for loss in part) / (1 if any(p.divided for p in part) else len(part))
        for site, part in parts.items()
    }
