"""Statistics of the weights before an update, and of the update itself."""

from __future__ import annotations

from torch import Tensor

from stepscope.probe.faults import contained
from stepscope.probe.summaries import Label, Summary
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.reduce import spread_sample
from stepscope.probe.torch.tensors import Unseen, readable
from stepscope.probe.torch.updaters import Updater, Updaters

# An exact update needs a copy of the weights. Past this much, it is estimated from part of each tensor.
COPY_BYTES = 4 << 20
PART_ELEMENTS = 4096


class Weights:
    def __init__(self, context: Context, updaters: Updaters) -> None:
        self.faults = context.faults
        self._context = context
        self._updaters = updaters
        self._before: list[tuple[Summary, Tensor, Tensor, bool]] = []
        self._weights: list[Summary] = []

    @contained("weights")
    def before_update(self, updater: Updater, parameters: list[Tensor]) -> None:
        reducer, room = self._context.reducer, COPY_BYTES
        labelled: list[tuple[Label, Tensor]] = list(zip(self._updaters.labels(updater, parameters), parameters))
        self._before, self._weights = [], []
        with Unseen():
            for label, parameter in sorted(labelled, key=lambda pair: pair[1].numel()):
                weight = reducer.summarise("weight", label, parameter)
                if weight is None:
                    continue
                self._weights.append(weight)
                values = readable(parameter)
                if parameter.grad is None or values is None or not weight.elements:
                    continue
                room -= weight.elements * values.element_size()
                whole = room >= 0 or weight.elements <= PART_ELEMENTS
                copy = values.clone() if whole else spread_sample(values, PART_ELEMENTS)
                self._before.append((weight, parameter, copy, whole))

    @contained("weights")
    def after_update(self) -> None:
        context = self._context
        before, self._before = self._before, []
        summaries, self._weights = self._weights, []
        with Unseen():
            for weight, parameter, copy, whole in before:
                values = readable(parameter)
                if values is None or values.numel() != weight.elements or values.device != copy.device:
                    continue
                now = values if whole else spread_sample(values, PART_ELEMENTS)
                change = now.float() - copy.float() if now.element_size() < 4 else now - copy
                update = weight.twin("update")
                update.read = change.numel()
                context.reducer.measure(update, change)
                summaries.append(update)
        context.timeline.step.summaries += summaries
        if summaries:
            context.recorder.saw("weights")

    def discard(self) -> None:
        self._before, self._weights = [], []
