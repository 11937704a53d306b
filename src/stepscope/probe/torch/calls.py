"""An outermost call of a model, with all that it takes to run it once more."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepscope.probe.records import OTHER
from stepscope.probe.torch.models import Layer
from stepscope.probe.torch.randomness import RandomState


class ModelCall:
    layer: Layer
    module: weakref.ref[nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: Sequence[tuple[str, torch.dtype]] = ()
    random_state: RandomState | None = None  # None for a model that draws no random numbers.
    outputs: tuple[weakref.ref[Tensor], ...] = ()
    grad = True
    doubtful = False  # This may well be evaluation.
    phase = OTHER

    def plain_module(self) -> nn.Module | None:
        """What was called, without its DDP or compile wrapper."""
        return self.module() if self.layer.path else self.layer.model.root()
