"""Saves one step of models that are not registered, under the names that they would have if they were."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from stepscope.compat.smdebug.pytorch.hook import Hook
from stepscope.compat.smdebug.pytorch.taps import inputs_of
from stepscope.format.hook_names import GRADIENT_PREFIX
from stepscope.probe.torch.transforms import is_eager


class Saving:
    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self._only_losses = hook._prepared().has_only_losses_due()
        self._models: set[str] = set()
        self._names: dict[int, str] = {}
        self._untapped: list[tuple[str, nn.Parameter]] = []
        self._taps: list[RemovableHandle] = []

    @staticmethod
    def prepare(hook: Hook, model: nn.Module | None) -> None:
        """Fix the collections, some of which may have been given layers of the model."""
        registered = hook.module_maps
        if model is not None and any(getattr(each, "modules", None) for each in hook.get_collections().values()):
            hook.module_maps = {**dict(_named(model)), **registered}
        try:
            hook._prepared()
        finally:
            hook.module_maps = registered

    def add_model(self, model: nn.Module) -> None:
        """Two models of one class share their names, so the second is left out."""
        if self._only_losses or model._get_name() in self._models:
            return
        self._models.add(model._get_name())
        for module, name in _named(model):
            self._names[id(module)] = name
            self.hook._label_layer(model, module, name)
        for position, (name, parameter) in enumerate(model.named_parameters()):
            self.hook._label_parameter(model._get_name(), name, position)
            if self.hook._prepared().plan(f"{GRADIENT_PREFIX}{model._get_name()}_{name}"):
                self._untapped.append((f"{model._get_name()}_{name}", parameter))
        self.hook._log_params(model)

    def enter_model(self, model: nn.Module, called: nn.Module, inputs: tuple[Any, ...]) -> str:
        self.add_model(model)
        name = model._get_name() if self._only_losses and called is model else self._names.get(id(called), "")
        if name:
            self.hook._write_inputs(name, inputs)
        return name

    def enter_layer(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        name = self._names.get(id(module))
        if not name or not is_eager():
            return ""
        self.hook._write_inputs(name, inputs_of(args, kwargs))
        return name

    def leave_model(self) -> None:
        """A lazy parameter takes a hook only once its layer has run."""
        hook, waiting, self._untapped = self.hook, self._untapped, []
        for name, parameter in waiting:
            if is_lazy(parameter):
                self._untapped.append((name, parameter))
            elif parameter.requires_grad and parameter.is_leaf:
                self._taps.append(parameter.register_hook(hook.backward_hook(name)))
        hook._save_custom_tensors_post_step()
        hook.last_saved_step = hook.step

    def end(self) -> None:
        while self._taps:
            self._taps.pop().remove()


def _named(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(module, path or model._get_name()) for path, module in model.named_modules()]
