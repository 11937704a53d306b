"""Follows model calls: where a batch begins, what is sampled, and where evaluation's loss is."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from stepscope.probe import callsite
from stepscope.probe.records import FORWARD
from stepscope.probe.torch import graph
from stepscope.probe.torch.activations import Activations
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.loaders import Loaders
from stepscope.probe.torch.losses import Losses
from stepscope.probe.torch.models import Layer, Model
from stepscope.probe.torch.origin import Origin
from stepscope.probe.torch.tensors import find_tensors

_MARKED_OUTPUTS = 4
_TRIES_PER_STEP = 2


class ModelCall(NamedTuple):
    layer: Layer
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool
    doubtful: bool  # This may well be evaluation.
    phase: int


class Forward:
    def __init__(self, context: Context, losses: Losses, origin: Origin, loaders: Loaders) -> None:
        self.activations: Activations | None = None
        self.trained: list[Model] = []  # The models that have built a graph since the last update.
        self.training_lines: list[str] = []
        self._context = context
        self._losses = losses
        self._origin = origin
        self._loaders = loaders
        self._sampled: dict[Layer, int] = {}
        self._sampled_step = 0
        self._unanswered = 0

    def begin(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> ModelCall:
        context = self._context
        timeline, model = context.timeline, layer.model
        grad, training, before = torch.is_grad_enabled(), module.training, timeline.batch
        timeline.before_forward(model.name, layer.path, grad, training)
        batch = timeline.batch
        if batch is not before:
            self._origin.forget()
        if grad and len(batch.models) == 1:
            self._unanswered += 1
        # Validation that lacks both no_grad and eval() shows only by graphs that no backward pass follows.
        doubtful = not grad or (timeline.trains_in_train_mode and not training) or self._unanswered > 1
        if doubtful and batch.source is None:
            batch.source = self._source()
            batch.dataset_size = None if self._loaders.latest is None else self._loaders.latest.size
        if grad:
            if model not in self.trained:
                self.trained = [m for m in self.trained if m.root() is not None] + [model]
            if context.publisher.sampled and self._is_due(layer, doubtful):
                self.activations = Activations(context, self._losses, layer, module)
                self.activations.begin(args, kwargs)
        call = ModelCall(layer, module, args, kwargs, grad, doubtful, timeline.phase)
        timeline.phase = FORWARD
        return call

    def _is_due(self, layer: Layer, doubtful: bool) -> bool:
        """Each model is sampled on its first pass of a sampled step."""
        timeline, step = self._context.timeline, self._context.publisher.steps
        if step != self._sampled_step:
            self._sampled, self._sampled_step = {}, step
        tries = self._sampled.get(layer, 0)
        if (doubtful and step > 0 and not timeline.batch.training) or tries >= _TRIES_PER_STEP:
            return False
        if tries and (timeline.step.batches or timeline.has_aside or timeline.holds_summaries()):
            return False
        self._sampled[layer] = tries + 1
        return True

    def _source(self) -> str | None:
        """The outermost line of the user's that leads here but not to training: the call of `evaluate`."""
        lines = callsite.user_lines()
        own = [line for line in lines if line not in self.training_lines]
        return own[-1] if own else lines[0] if lines else None

    def end(self, call: ModelCall, output: object) -> None:
        context = self._context
        activations, self.activations = self.activations, None
        context.gap.close()
        outputs = find_tensors(output)
        if activations is not None:
            activations.record(call.layer, call.module, output)
            self._declare(call, activations)
        if call.grad:
            marks = [graph.mark_graph(tensor) for _, tensor in outputs[:_MARKED_OUTPUTS]]
            batch = context.timeline.batch
            # An output that we cannot see into, such as a distribution, may hold a graph all the same.
            batch.marks += tuple(filter(None, marks)) if outputs else (object,)
            self._origin.remember(call.layer, call.module, call.args, call.kwargs, outputs)
        if not context.compiled:
            self._losses.after_model(outputs, activations is not None, call.doubtful)

    def _declare(self, call: ModelCall, activations: Activations) -> None:
        recorder, root = self._context.recorder, call.layer.model.root()
        if activations.layers_seen or root is None or not len(root._modules) or call.layer.path:
            recorder.saw("activations")
        else:
            why = "it is compiled or scripted, or its layers are not called as modules"
            recorder.missed(f"activations inside {call.layer.model.name}", why)

    def answered(self) -> None:
        """A backward pass has come."""
        self._unanswered = 0
