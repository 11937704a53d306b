"""Follows model calls: where a batch begins, what is sampled, and where evaluation's loss is."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from stepscope.probe import callsite
from stepscope.probe.torch import blind_spots, graph
from stepscope.probe.torch.activations import Activations
from stepscope.probe.torch.calls import ModelCall
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.evaluations import Evaluations
from stepscope.probe.torch.loaders import Loaders
from stepscope.probe.torch.losses import Losses
from stepscope.probe.torch.models import Layer, Model
from stepscope.probe.torch.randomness import is_same, random_state
from stepscope.probe.torch.tensors import autocast_state, find_tensors, size_of

_MARKED_OUTPUTS = 4
_TRIES_PER_STEP = 2
_CALLS = 8


class Forward:
    def __init__(self, context: Context, losses: Losses, loaders: Loaders) -> None:
        self.activations: Activations | None = None
        self.trained: list[Model] = []  # The models that have built a graph since the last update.
        self.training_lines: list[str] = []
        self.unanswered = 0  # Batches that have built a graph since the last backward pass.
        self.only_call: tuple[Layer, weakref.ref[nn.Module]] | None = None  # Of the last batch, if it had one.
        self._context = context
        self._losses = losses
        self._loaders = loaders
        self._evaluations = Evaluations(context)
        self._keeps_random_state = context.recorder.settings.nan_replay or context.recorder.settings.nan_scene
        self._sampled: dict[Layer, int] = {}
        self._sampled_step = 0

    def begin(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> ModelCall:
        context = self._context
        timeline, model = context.timeline, layer.model
        grad, training, before = torch.is_grad_enabled(), module.training, timeline.batch
        had_grad = before.grad
        timeline.before_forward(model.name, layer, grad, training)
        batch = timeline.batch
        if len(batch.models) == 1 or (grad and not had_grad):
            batch.size = size_of(args, kwargs)
        if batch is not before:
            self.forget_calls()
        if grad:
            root = model.root() if layer.path else None  # A part may be frozen in a model that trains.
            model.ran_training = training or (root is not None and root.training)
            self.unanswered += len(batch.models) == 1
            if model not in self.trained:
                self.trained = [*filter(Model.is_alive, self.trained), model]
        # Validation that lacks both no_grad and eval() shows only by graphs that no backward pass follows.
        doubtful = not grad or (timeline.trains_in_train_mode and not training) or self.unanswered > 1
        if doubtful and batch.source is None:
            batch.source = self._source()
            batch.dataset_size = None if self._loaders.latest is None else self._loaders.latest.size
        if doubtful:
            self._evaluations.may_begin(layer, module, args, kwargs)
        if context.publisher.reads or (doubtful and context.publisher.wishes.selections):
            self._start_reading(layer, module, args, kwargs, grad, doubtful)
        alone = grad and training and len(batch.models) == 1 and self.unanswered == 1
        self.only_call = (layer, weakref.ref(module)) if alone else None
        call = ModelCall()
        call.layer, call.args, call.kwargs, call.grad = layer, args, kwargs, grad
        call.doubtful, call.phase = doubtful, timeline.phase
        if grad and self._keeps_random_state and (model.is_random or self.activations is not None):
            model.device = model.device or next(module.parameters()).device
            call.random_state = random_state(model.device)
        return call

    def forget_calls(self) -> None:
        self._context.calls = []
        self._losses.taping.forget()

    def _start_reading(
        self, layer: Layer, module: nn.Module, args: Any, kwargs: Any, grad: bool, doubtful: bool
    ) -> None:
        context, publisher, batch = self._context, self._context.publisher, self._context.timeline.batch
        if grad and publisher.reads and self._is_due(layer, doubtful):
            sampled, wish = publisher.sampled, publisher.wish
        elif doubtful and publisher.wishes.selections:
            sampled, wish = False, publisher.evaluation_wish()
        else:
            return
        batch.wish = wish
        if sampled or (wish is not None and not wish.kinds.isdisjoint(("input", "activation", "prediction"))):
            self.activations = Activations(context, self._losses, layer, module, sampled, wish)
            self.activations.begin(args, kwargs)
            context.met_compiled = context.compiled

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
        line, split = own[-1] if own else lines[0] if lines else None, callsite.split_at_hand()
        return line if split is None else f"{line} ({split})"

    def end(self, call: ModelCall, module: nn.Module, output: object) -> None:
        context = self._context
        activations, self.activations = self.activations, None
        outputs = [output] if type(output) is Tensor else [tensor for _, tensor in find_tensors(output)]
        if activations is not None:
            context.gap.close()
            activations.record(call.layer, module, output)
            self._declare(call, activations)
            if call.random_state is not None and not call.layer.model.is_random:
                call.layer.model.is_random = not is_same(call.random_state, random_state(call.layer.model.device))
            if call.layer.model.sampled_passes == 1:
                blind_spots.declare(context.recorder, module)
        if call.grad:
            call.module, call.outputs = weakref.ref(module), tuple(map(weakref.ref, outputs))
            call.autocast = autocast_state() if torch._C._is_any_autocast_enabled() else []
            context.calls = [*context.calls[1 - _CALLS :], call]
            marks = [graph.mark_graph(tensor) for tensor in outputs[:_MARKED_OUTPUTS]]
            # An output that we cannot see into, such as a distribution, may hold a graph all the same.
            context.timeline.batch.marks += tuple(filter(None, marks)) if outputs else (object,)
        if context.compiled:
            return
        taping = self._losses.taping
        taped = call.grad and (taping.is_on or context.publisher.sampled)
        if taped:
            taping.after_model(call, outputs)
        if call.doubtful or activations is not None:
            self._losses.after_model(find_tensors(output), call.grad and activations is not None, call.doubtful)
        if taped and context.gap.listener is None:
            context.gap.open(taping.on_call)

    def outputs_in(self, output: object) -> tuple[weakref.ref[Tensor], ...]:
        return tuple([weakref.ref(tensor) for _, tensor in find_tensors(output)])

    def take_back(self, call: ModelCall, has_ended: bool) -> None:
        """Learn of a call that the routine has seen."""
        timeline = self._context.timeline
        timeline.before_forward(call.layer.model.name, call.layer, True, True)
        timeline.batch.size = size_of(call.args, call.kwargs)
        self.trained, self.unanswered = [call.layer.model], 1
        if has_ended:
            self._context.calls = [call]
            marks = [None if (output := kept()) is None else graph.mark_graph(output) for kept in call.outputs]
            # The graph may have outlived its outputs. A routine's call is training, unless it shows otherwise.
            timeline.batch.marks = tuple(filter(None, marks)) or (object,)

    def _declare(self, call: ModelCall, activations: Activations) -> None:
        recorder, root = self._context.recorder, call.layer.model.root()
        if self._context.met_compiled and activations.layers_seen:
            recorder.missed(
                f"activations inside compiled parts of {call.layer.model.name}", "looking would recompile them"
            )
        if activations.layers_seen or root is None or not len(root._modules) or call.layer.path:
            recorder.saw("activations")
        else:
            why = "it is compiled or scripted, or its layers are not called as modules"
            recorder.missed(f"activations inside {call.layer.model.name}", why)
