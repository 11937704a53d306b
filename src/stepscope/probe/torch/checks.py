"""The parts that each note one kind of fact about the loop, and when they are asked to."""

from __future__ import annotations

from torch import Tensor

from stepscope.probe.torch.clearing import Clearing
from stepscope.probe.torch.clipping import Clipping
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.coverage import Coverage
from stepscope.probe.torch.discards import Discards
from stepscope.probe.torch.gradients import Gradients
from stepscope.probe.torch.loaders import Loaders
from stepscope.probe.torch.model_state import ModelState
from stepscope.probe.torch.models import Model
from stepscope.probe.torch.modes import Modes
from stepscope.probe.torch.reach import Reach
from stepscope.probe.torch.schedules import Schedules
from stepscope.probe.torch.updaters import Updater, Updaters


class Checks:
    def __init__(self, context: Context, updaters: Updaters, gradients: Gradients, loaders: Loaders) -> None:
        self.clearing = Clearing(context, updaters)
        self.clipping = Clipping(context)
        self.discards = Discards(context, updaters, gradients)
        self.model_state = ModelState(context)
        self.schedules = Schedules(context, updaters, loaders)
        self._context = context
        self._updaters = updaters
        self._coverage = Coverage(context, updaters)
        self._modes = Modes(context)
        self._reach = Reach(context, updaters)
        self._samples = 0

    def before_sampled_update(self, models: list[Model], updater: Updater, parameters: list[Tensor]) -> None:
        context = self._context
        losses = context.timeline.batch.losses or context.timeline.step.losses
        if losses and self.discards.at_step != context.publisher.steps:
            self._reach.check(models, updater, parameters, losses[-1].site)

    def after_update(self, models: list[Model], updater: Updater, parameters: list[Tensor], in_trouble: bool) -> None:
        """`in_trouble` says that a NaN or an overflow has been seen."""
        self.clearing.after_update(updater, parameters, True)
        self.discards.used()
        for model in models:
            if model.ran_training != model.updated_training and model.held_by.get(updater.serial, True):
                self._modes.after_update(model, updater)
        if not self._context.publisher.sampled:
            return
        self._samples += 1
        self._coverage.check(models, updater)
        if self.schedules.known:
            self.schedules.look(False)
        if self._updaters.count() > 1:
            self._reach.look_for_idle_optimizers()
        for model in models if in_trouble or not self._samples % 16 else ():
            self.model_state.check_buffers(model)
