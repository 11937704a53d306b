"""What a script does around its loop: making optimizers, schedulers and wrappers, loading state, switching modes.

A patch calls one of these methods after the script's call has succeeded, with that call's arguments and result.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stepscope.probe import callsite
from stepscope.probe.torch.checks import Checks
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.doors import door
from stepscope.probe.torch.updaters import Updaters

_door = door("the script's set-up")


class SetUp:
    def __init__(self, context: Context, updaters: Updaters, checks: Checks) -> None:
        self.faults = context.faults
        self._context = context
        self._updaters = updaters
        self._checks = checks

    @_door
    def new_optimizer(self, values: tuple[Any, ...], result: object) -> None:
        self._updaters.of(values[0]).site = callsite.user_line()

    @_door
    def optimizer_loaded(self, values: tuple[Any, ...], result: object) -> None:
        self._updaters.of(values[0]).was_restored = True

    @_door
    def new_scheduler(self, values: tuple[Any, ...], result: object) -> None:
        self._checks.schedules.made(values[0])

    @_door
    def model_loaded(self, values: tuple[Any, ...], result: object) -> None:
        given = next((value for value in values[1:] if isinstance(value, Mapping)), {})
        self._checks.model_state.loaded(values[0], given, result)

    @_door
    def model_replicated(self, values: tuple[Any, ...], result: object) -> None:
        self._checks.model_state.replicated(values[0])

    @_door
    def put_in_eval(self, values: tuple[Any, ...], result: object) -> None:
        self._context.models.put_in_eval.set(values[0], callsite.user_line())

    @_door
    def anomalies_asked_for(self, values: tuple[Any, ...], result: object) -> None:
        if not self._context.replaying and values[1:2] != (False,):
            self._context.anomaly_line = callsite.user_line()

    @_door
    def adopt(self, objects: tuple[object, ...]) -> None:
        """Take note of what was made before we were attached."""
        for found in objects:
            if isinstance(found, nn.Module):
                self._context.models.register(found)
        for found in gc.get_objects():
            if issubclass(type(found), Optimizer) and "state" in vars(found):
                self._updaters.of(found).was_restored |= bool(found.state)
