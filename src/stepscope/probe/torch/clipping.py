"""Notes whether each call that clips gradients comes at a moment when it can work."""

from __future__ import annotations

import collections

from torch import Tensor

from stepscope.probe import callsite
from stepscope.probe.faults import contained
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.updaters import Updater
from stepscope.probe.values import Number, number

_FACTS = 3


class Clipping:
    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self._context = context
        self._told: collections.Counter[tuple[str | None, str]] = collections.Counter()

    @contained("gradient clipping")
    def note(self, parameters: list[Tensor], limit: object, scale: Number | None, stepped: list[Updater]) -> None:
        """`stepped` are the optimizers that have used their gradients since the last backward pass."""
        if not isinstance(limit, (int, float)) or limit >= 1e9:
            return  # The script only wants the norm.
        first = next((parameter for parameter in parameters if parameter.grad is not None), None)
        if not parameters:
            moment = "no parameters"
        elif any(held is (parameters[0] if first is None else first) for u in stepped for held in u.parameters()):
            moment = "before backward" if self._context.timeline.batch.models else "after the step"
        elif first is None:
            moment = "no gradients"
        else:
            # A script may scale its limit instead of unscaling the gradients.
            moment = "in time" if scale is None or limit > number(scale) / 32 else "scaled"
        site = callsite.user_line()
        self._told[site, moment] += 1
        if self._told[site, moment] <= (1 if moment == "in time" else _FACTS):
            factor = number(scale) if moment == "scaled" and scale is not None else None
            self._context.note("clipping", "clipping", site, {"moment": moment, "limit": limit, "scale": factor})
