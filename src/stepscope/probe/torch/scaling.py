"""Follows a loss scaler, so that losses and gradients are recorded at their true size."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from stepscope.probe.torch.context import Context
from stepscope.probe.values import Number


class Scaling:
    def __init__(self, context: Context) -> None:
        self.in_use = False
        self._context = context
        self._pair: tuple[weakref.ref[Tensor], Tensor] | None = None
        self._scale: Number | None = None
        self._fresh = False
        self._unscaled: set[int] = set()

    def scaled(self, scaler: Any, loss: object, result: object) -> None:
        if result is loss or getattr(scaler, "_scale", None) is None:
            return
        self.in_use = True
        self._scale, self._fresh = self._context.courier.number(scaler._scale), True
        if isinstance(loss, Tensor) and isinstance(result, Tensor):
            self._pair = (weakref.ref(result), loss)

    def before_backward(self, loss: Tensor | None) -> Tensor | None:
        """The loss as it was before scaling."""
        pair, self._pair = self._pair, None
        if self._fresh:
            self._fresh = False
            self._unscaled.clear()
            self._context.timeline.step.loss_scale = self._scale
        return pair[1] if pair is not None and pair[0]() is loss else loss

    def unscaled(self, serial: int) -> None:
        self._unscaled.add(serial)

    def factor(self, serials: tuple[int, ...] | None = None) -> Number | None:
        """The scale that gradients still carry. Without `serials`, any optimizer's `unscale_` counts."""
        done = bool(self._unscaled) if serials is None else not self._unscaled.isdisjoint(serials)
        return None if done else self._context.timeline.step.loss_scale
