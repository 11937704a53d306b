"""Finds backward passes whose gradients are cleared before any update has used them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from stepscope.probe.faults import contained
from stepscope.probe.torch.calls import ModelCall
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.gradients import Gradients
from stepscope.probe.torch.reduce import spread_sample
from stepscope.probe.torch.tensors import find_tensors, readable
from stepscope.probe.torch.updaters import Updater, Updaters
from stepscope.probe.values import Number, number

_OPTIMIZERS = 8
_LEAST_UNUSED = 8


class _Witness(NamedTuple):
    """One gradient of each optimizer, as the backward pass left it."""

    updater: Updater
    place: int
    gradient: int
    gradient_version: int
    weight_version: int


class Discards:
    """A GAN drops one network's gradients on purpose. So a pass counts only if every optimizer's are gone."""

    def __init__(self, context: Context, updaters: Updaters, gradients: Gradients) -> None:
        self.faults = context.faults
        self.witnesses: list[_Witness] = []
        self.at_step = -1  # The latest step whose own gradients were gone.
        self._context = context
        self._updaters = updaters
        self._gradients = gradients
        self._site: str | None = None
        self._unused = 0
        self._first_step = self._last_step = -1
        self._steps = self._passes = 0

    @contained("discarded gradients")
    def after_backward(
        self, site: str | None, calls: list[ModelCall], is_training: bool, seen: tuple[Updater, int] | None
    ) -> None:
        """`seen` is a gradient that the routine saw this pass leave, and that may be gone by now."""
        self.witnesses, self._site = [], site
        # An attack or a saliency map wants the gradient of the input, and drops the rest.
        inputs = [tensor for call in calls for _, tensor in find_tensors(call.args)]
        if (
            is_training
            and self._updaters.count() <= _OPTIMIZERS
            and not any(t.is_leaf and t.requires_grad for t in inputs)
        ):
            self.look_again()
            if seen is not None and not self.witnesses:
                updater, place = seen
                self.witnesses = [
                    _Witness(updater, place, 0, 0, p._version) for p in updater.parameters()[place : place + 1]
                ]
            self._unused += bool(self.witnesses)
            if not self.witnesses and self._updaters.count():
                self._context.publisher.budget.alarm(self._context.publisher.steps)

    def look_again(self) -> None:
        self.witnesses = []
        for updater in self._updaters.optimizers():
            parameters = updater.parameters()
            place = self._gradients.sentinel_of(updater, parameters)
            if place is not None and (gradient := parameters[place].grad) is not None:
                self.witnesses.append(
                    _Witness(updater, place, id(gradient), gradient._version, parameters[place]._version)
                )

    @contained("discarded gradients")
    def check(self, before_update: bool) -> None:
        remains: list[Number] = []
        for witness in self.witnesses:
            parameters = witness.updater.parameters()
            # Weights that have moved did use the gradient, as in sharpness-aware minimisation.
            if witness.place >= len(parameters) or parameters[witness.place]._version != witness.weight_version:
                return
            gradient: Tensor | None = parameters[witness.place].grad
            if gradient is not None:
                untouched = (id(gradient), gradient._version) == (witness.gradient, witness.gradient_version)
                values = None if untouched or not witness.gradient else readable(gradient)
                if values is None or not values.numel():
                    return
                remains.append(self._context.courier.number(spread_sample(values).any()))
        if any(isinstance(remain, float) and remain for remain in remains):
            return
        site, name, self.witnesses = self._site, self.witnesses[0].updater.name, []

        def report(step: int) -> None:
            if not any(map(number, remains)):
                self._count(step, name, site, before_update)

        if before_update:
            self.at_step = self._context.publisher.steps
        if all(isinstance(remain, float) for remain in remains):
            report(self._context.publisher.steps)
        else:
            self._context.timeline.step.facts.append(report)

    def _count(self, step: int, name: str, site: str | None, before_update: bool) -> None:
        if step > self._last_step + 16 or self._first_step < 0:
            self._first_step, self._steps, self._passes = step, 0, 0
        self._steps += step != self._last_step
        self._passes, self._last_step = self._passes + 1, step
        if self._passes <= 16 or not self._passes & (self._passes - 1):
            data = {"since": self._first_step, "steps": self._steps, "passes": self._passes, "last": before_update}
            self._context.recorder.event(step, "discarded_gradients", name, site, data)

    def used(self) -> None:
        self.witnesses, self._unused = [], 0

    @contained("discarded gradients")
    def finish(self, usual_passes: int) -> None:
        if self._unused >= max(_LEAST_UNUSED, 8 * usual_passes):
            self._context.note("unused_gradients", "optimizer", self._site, {"passes": self._unused})
