"""Notes in which mode, train or eval, a model is updated and evaluated."""

from __future__ import annotations

import collections
from typing import Any

from torch import nn

from stepscope.probe.faults import contained
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.models import Model
from stepscope.probe.torch.updaters import Updater

_SWITCHES = 8


class Modes:
    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self._context = context
        self._told: collections.Counter[str] = collections.Counter()

    @contained("train and eval modes")
    def after_update(self, model: Model, updater: Updater) -> None:
        """Call it when a model has run under another flag than at its last update."""
        root, held = model.root(), set(map(id, updater.parameters()))
        if updater.serial not in model.held_by:
            model.held_by[updater.serial] = any(id(p.tensor) in held for p in model.parameters())
        if root is None or not model.held_by[updater.serial]:
            return
        before, model.updated_training = model.updated_training, model.ran_training
        self._told[model.name] += 1
        if self._told[model.name] <= _SWITCHES:
            data = {"training": model.ran_training, "before": before, **dependence(root, training=False)}
            data["after_evaluation"] = self._context.publisher.evaluated_at == self._context.publisher.steps
            site = self._context.models.put_in_eval.get(root)
            self._context.note("training_mode", model.name, None if model.ran_training else site, data)


def dependence(root: nn.Module, training: bool) -> dict[str, Any]:
    """How many layers whose behaviour depends on the mode are in this one."""
    parts = [part for part in root.modules() if part.training == training]
    norms = [p for p in parts if isinstance(p, nn.modules.batchnorm._NormBase) and p.track_running_stats]
    rates = [getattr(p, "p" if isinstance(p, nn.modules.dropout._DropoutNd) else "dropout", 0) for p in parts]
    # Statistics that were neither loaded nor ever updated are still 0 and 1. This waits for the device, but rarely.
    untouched = not training and any(n.running_mean is not None and not n.running_mean.any() for n in norms[:1])
    dropouts = sum(isinstance(rate, float) and rate > 0 for rate in rates)
    return {"batch_norms": len(norms), "dropouts": dropouts, "untouched_statistics": bool(untouched)}
