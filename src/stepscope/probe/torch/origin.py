"""Tells in which phase and layer the run's first non-finite value was born."""

from __future__ import annotations

import contextlib
import random
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepscope.probe.faults import contained
from stepscope.probe.summaries import Label
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.forward import Forward, ModelCall
from stepscope.probe.torch.models import join
from stepscope.probe.torch.tensors import Unseen, find_tensors, has_non_finite


class Origin:
    def __init__(self, context: Context, forward: Forward) -> None:
        self.faults = context.faults
        self.found = False
        self._context = context
        self._forward = forward

    @contained("the origin of a NaN")
    def in_loss(self, site: str | None) -> None:
        if not self.found:
            self._report(self._trace_forward(), site)

    @contained("the origin of a NaN")
    def in_abandoned_batch(self) -> None:
        """A script that checks its loss stops before the backward pass, which is where we would see it."""
        outputs = [tensor for call in self._forward.calls for kept in call.outputs if (tensor := kept()) is not None]
        with Unseen():
            spoiled = any(has_non_finite(tensor, masks_are_innocent=True) for tensor in outputs)
        if spoiled:
            self.in_loss(None)

    @contained("the origin of a NaN")
    def in_gradients(self, labels: list[Label], parameters: list[Tensor]) -> None:
        self._context.timeline.step.non_finite = True
        if self.found:
            return
        with Unseen():
            hit = [label for label, p in zip(labels, parameters) if p.grad is not None and has_non_finite(p.grad)]
        if hit:
            last = max(hit, key=lambda label: label.position)  # The backward pass reaches it first.
            layer = last.name.rpartition(".")[0] or last.name
            self._report({"phase": "backward", "model": last.model, "layer": layer, "gradients": len(hit)}, None)

    def _report(self, found: dict[str, Any], site: str | None) -> None:
        self.found = True
        context = self._context
        context.reducer.careful = True
        losses = context.timeline.batch.losses
        site = site or (losses[-1].site if losses else None)
        context.recorder.event(context.publisher.steps, "non_finite", found.get("layer") or "", site, found)

    def _trace_forward(self) -> dict[str, Any]:
        with Unseen():
            for call in self._forward.calls:
                for parameter in call.layer.model.parameters():
                    if has_non_finite(parameter.tensor, masks_are_innocent=True):
                        phase = "optimizer" if self._context.publisher.steps else "weights"
                        return {"phase": phase, "model": call.layer.model.name, "layer": parameter.label.name}
        unsure = not self._forward.calls
        for call in self._forward.calls:
            with Unseen():
                outputs = [tensor for kept in call.outputs if (tensor := kept()) is not None]
                spoiled = any(has_non_finite(tensor, masks_are_innocent=True) for tensor in outputs)
                if not spoiled and outputs and len(outputs) == len(call.outputs):
                    continue
                inputs = find_tensors(call.args) + find_tensors(call.kwargs)
                bad = [path for path, tensor in inputs if has_non_finite(tensor, masks_are_innocent=True)]
            replayed = self._replay(call)
            if replayed == {} and not spoiled:
                continue
            model = call.layer.model.name
            if bad:
                return {"phase": "input", "model": model, "layer": join(call.layer.path, "input" + bad[0])}
            if replayed:
                return {"model": model, **replayed}
            if spoiled:
                return {"phase": "forward", "model": model}
            unsure = True
        return {"phase": "forward or loss" if unsure else "loss"}

    def _replay(self, call: ModelCall) -> dict[str, Any] | None:
        """Run the call again, layer by layer. Gives {} if its output is finite, and None if it cannot run."""
        module, context = call.module(), self._context
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if call.layer.path == "":
            module = call.layer.model.root()  # Without its DDP or compile wrapper.
        # A model that talks to other ranks would wait for them for ever.
        if module is None or not context.recorder.settings.nan_replay or (distributed and _may_talk(module)):
            return None
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            return None  # Its buffers cannot be swapped.
        first: list[dict[str, Any]] = []
        thread = threading.get_ident()

        def inspect(part: nn.Module, inputs: Any, output: Any) -> None:
            layer = context.models.layers.get(part)
            if first or layer is None or threading.get_ident() != thread:
                return
            with Unseen():
                bad = [t for _, t in find_tensors(output) if has_non_finite(t, masks_are_innocent=True)]
                inherited = any(has_non_finite(t, masks_are_innocent=True) for _, t in find_tensors(inputs))
            if bad and all(tensor.dim() == 0 for tensor in bad):
                first.append({"phase": "loss"})
            elif bad:
                name = layer.path or layer.model.name
                first.append({"phase": "forward", "layer": name, "type": layer.type, "inherited": inherited})

        try:
            with _undisturbed(module, call), nn.modules.module.register_module_forward_hook(inspect):
                output = module(*call.args, **call.kwargs)
        except Exception:  # The script's own code, which need not work twice.
            return None
        with Unseen():
            spoiled = any(has_non_finite(tensor, masks_are_innocent=True) for _, tensor in find_tensors(output))
        return first[0] if first and spoiled else {}


def _may_talk(module: nn.Module) -> bool:
    return any(
        isinstance(part, nn.SyncBatchNorm)
        or "fsdp" in type(part).__module__
        or any(type(p) is not nn.Parameter for p in part._parameters.values() if p is not None)
        or not type(part).__module__.startswith(("torch.nn.modules", "transformers", "timm", "torchvision"))
        for part in module.modules()
    )


@contextlib.contextmanager
def _undisturbed(module: nn.Module, call: ModelCall) -> Iterator[None]:
    """Let a forward pass run under its first autocast, and leave no trace in buffers or random states."""
    tensors = [*module.parameters(), *module.buffers()]
    accelerators = {tensor.device for tensor in tensors if not tensor.is_cpu}
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in accelerators:
            backend = getattr(torch, device.type)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for part in module.modules():
            # Swapped for copies, since writing the old values back would invalidate graphs that saved them.
            stack.callback(_restore, vars(part), dict(vars(part)))
            vars(part)["_buffers"] = {name: None if b is None else b.clone() for name, b in part._buffers.items()}
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch._C._EnableTorchFunction())
        stack.enter_context(torch.no_grad())
        for kind, dtype in call.autocast:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(saved)
