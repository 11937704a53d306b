"""Notes how a model is evaluated: in which mode, and on inputs of what scale."""

from __future__ import annotations

from typing import Any

from torch import nn

from stepscope.probe.faults import contained
from stepscope.probe.summaries import Label, stat_rows
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.models import Layer, join
from stepscope.probe.torch.modes import dependence
from stepscope.probe.torch.tensors import find_tensors

_FIRST_PASSES = 4
_SOURCES = 256


class Evaluations:
    """It looks at the first batch of a pass, in the first passes and then ever less often."""

    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self._context = context
        self._passes: dict[tuple[str, str | None, bool], tuple[int, int]] = {}

    @contained("evaluation")
    def may_begin(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> None:
        context, model = self._context, layer.model.name
        batch, step = context.timeline.batch, context.publisher.steps
        key = (model, batch.source, module.training)
        count, last = self._passes.get(key, (0, -1))
        if step == last or (not count and len(self._passes) >= _SOURCES):
            return
        self._passes[key] = (count := count + 1, step)
        if count > _FIRST_PASSES and count & (count - 1):
            return
        data = {"training": module.training, **(dependence(module, training=True) if module.training else {})}
        summaries = [
            context.reducer.summarise("input", Label(model, join(layer.path, "input" + path), 0, ""), tensor)
            for path, tensor in (find_tensors(args) + find_tensors(kwargs))[:1]
            if tensor.is_floating_point()
        ]

        def note() -> None:
            for row in stat_rows("eval", 0, [summary for summary in summaries if summary]) if any(summaries) else ():
                data["input"] = {"name": row.name, "elements": row.elements, "mean": row.mean, "norm": row.norm}
            context.recorder.event(step, "evaluation", model, batch.source and batch.source.partition(" (")[0], data)

        batch.if_evaluation += (note,)
