"""Statistics of a model's inputs and of each layer's output, during one sampled forward pass."""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from stepscope.probe.faults import contained
from stepscope.probe.records import FORWARD
from stepscope.probe.summaries import Label, Summary
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.loss_inputs import LossCall
from stepscope.probe.torch.losses import Losses
from stepscope.probe.torch.models import Layer, join
from stepscope.probe.torch.tensors import Unseen, find_tensors, readable

CALLS_PER_LAYER = 8
TENSORS_PER_CALL = 4
UNITS = 2048

_ADDS_NOTHING = (nn.modules.dropout._DropoutNd, nn.Identity, nn.Flatten, nn.Unflatten, nn.Sequential)
_RELU_MODULES = (nn.ReLU, nn.ReLU6)
_RELU_FUNCTIONS = {id(f) for f in (nn.functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)}
_CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)


class Activations:
    """One sampled forward pass. `DataParallel` calls it from several threads at once."""

    def __init__(self, context: Context, losses: Losses, top: Layer, module: nn.Module) -> None:
        self.faults = context.faults
        self.layers_seen = 0
        self._context = context
        self._losses = losses
        self._top = top
        self._module = module
        self._thread = threading.get_ident()
        self._open: list[Layer] = [top]
        self._calls: dict[str, itertools.count[int]] = {}
        self._last: tuple[weakref.ref[Tensor], int] | None = None
        self._last_path = top.path
        self._channels_first = False
        self._refreshed = False
        self._replicated: dict[int, Layer | None] | None = None

    @contained("activations")
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model = self._top.model
        inputs = find_tensors(args) + find_tensors(kwargs)
        with Unseen():
            for position, (path, tensor) in enumerate(inputs[:TENSORS_PER_CALL]):
                name = join(self._top.path, "input" + path)
                self._add("input", Label(model.name, name, position, model.type), tensor)

    @contained("activations")
    def enter(self, module: nn.Module) -> Layer | None:
        layer = self._context.models.layers.get(module) or self._name(module)
        if layer is None or "parametrizations" in layer.path:  # Those compute weights, not activations.
            return None
        layer.model.call_order.setdefault(layer.path, len(layer.model.call_order))
        if threading.get_ident() == self._thread:
            self._open.append(layer)
        return layer

    def _name(self, module: nn.Module) -> Layer | None:
        models, parent = self._context.models, self._open[-1]
        if getattr(module, "_is_replica", False):  # A replica shares its hook table with the original.
            if self._replicated is None:
                self._replicated = {id(m._forward_hooks): models.layers.get(m) for m in self._module.modules()}
            return self._replicated.get(id(module._forward_hooks))
        if next(module.parameters(), None) is None:  # Such as `nn.ReLU()(x)`, made on the spot.
            return Layer(parent.model, join(parent.path, f"<{type(module).__name__}>"), type(module).__name__)
        if not self._refreshed:
            self._refreshed = True
            models.refresh(parent.model)
        if models.layers.get(module) is None:
            models.adopt_stray(parent.model, module, parent.path)
        return models.layers.get(module)

    @contained("activations")
    def leave(self, layer: Layer, module: nn.Module, output: object) -> None:
        context = self._context
        on_our_thread = threading.get_ident() == self._thread
        if on_our_thread and len(self._open) > 1:
            self._open.pop()
        self.layers_seen += layer.path != self._top.path
        self.record(layer, module, output)
        # A Sequential calls nothing but modules.
        if on_our_thread and not context.compiled and self._open[-1].type != "Sequential":
            context.gap.open(self._between_layers)

    @contained("activations")
    def record(self, layer: Layer, module: nn.Module, output: object) -> None:
        if isinstance(module, _ADDS_NOTHING):
            return
        if len(module._parameters):
            self._channels_first = isinstance(module, _CHANNELS_FIRST)
            self._last_path = layer.path
        self._record(layer, output, isinstance(module, _RELU_MODULES))

    def _record(self, layer: Layer, output: object, is_relu: bool) -> None:
        call = next(self._calls.setdefault(layer.path, itertools.count()))
        if call >= CALLS_PER_LAYER:
            return
        order = layer.model.call_order
        position = order.setdefault(layer.path + " returned", len(order))
        with Unseen():
            for path, tensor in find_tensors(output)[:TENSORS_PER_CALL]:
                version = 0 if tensor.is_inference() else tensor._version
                if self._last is not None and self._last[0]() is tensor and self._last[1] == version:
                    continue  # A container that hands on its last child's output.
                self._last = (weakref.ref(tensor), version)
                label = Label(layer.model.name, (layer.path or "output") + path, position, layer.type)
                summary = self._add("activation", label, tensor)
                if summary is not None:
                    summary.call = call
                    if is_relu:
                        self._add_units(summary, tensor)

    def _add(self, kind: str, label: Label, tensor: Tensor) -> Summary | None:
        summary = self._context.reducer.summarise(kind, label, tensor)
        if summary is not None:
            self._context.timeline.batch.summaries.append(summary)
        return summary

    def _add_units(self, summary: Summary, tensor: Tensor) -> None:
        """Note which units fired for any sample: a channel after a convolution, and else a feature."""
        values = readable(tensor)
        if values is None or not values.numel() or not values.dim():
            return
        axis = 1 if self._channels_first and values.dim() > 2 else values.dim() - 1
        values = values.narrow(axis, 0, min(values.shape[axis], UNITS))
        others = [other for other in range(values.dim()) if other != axis]
        summary.active = self._context.courier.array(values.amax(others) if others else values.clone())

    @contained("activations")
    def _between_layers(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        call = None if id(func) in _RELU_FUNCTIONS else LossCall.of(func, args, kwargs)
        if call is None and id(func) not in _RELU_FUNCTIONS:
            return
        timeline = self._context.timeline
        timeline.pause()
        if call is not None:
            self._losses.describe_call(call, result)
        else:
            self._record(Layer(self._open[-1].model, join(self._last_path, "<relu>"), "relu"), result, True)
        timeline.resume(FORWARD)
