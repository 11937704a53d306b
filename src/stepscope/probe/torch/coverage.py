"""Finds parameters that get gradients, but that no optimizer holds and nothing else updates."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepscope.probe.faults import contained
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.models import ByIdentity, Model, Parameter
from stepscope.probe.torch.reduce import spread_sample
from stepscope.probe.torch.tensors import Unseen, readable
from stepscope.probe.torch.updaters import Updater, Updaters, differ

_NAMES = 12


class _Known:
    def __init__(self) -> None:
        self.reported: tuple[str, ...] | None = None
        self.suspected: tuple[str, ...] = ()
        self.sample: Tensor | None = None
        self.frozen: set[str] = set()


class Coverage:
    def __init__(self, context: Context, updaters: Updaters) -> None:
        self.faults = context.faults
        self._context = context
        self._updaters = updaters
        self._known: ByIdentity[_Known] = ByIdentity()

    @contained("optimizer coverage")
    def check(self, models: list[Model], updater: Updater) -> None:
        """Compare the models that have just run with what all live optimizers hold."""
        held = {id(p): p for each in self._updaters.optimizers() for p in each.parameters()}
        for model in models:
            known = self._known.get(model)
            if known is None:
                self._known.set(model, known := _Known())
            parameters = model.parameters()
            missing = [p for p in parameters if id(p.tensor) not in held and _gets_gradients(p.tensor)]
            known.frozen.update(p.label.name for p in parameters if not p.tensor.requires_grad)
            names = tuple(p.label.name for p in missing)
            if names != known.reported and (not missing or self._stand_still(known, names, missing)):
                known.reported = names
                data = self._describe(model, parameters, missing, held)
                context, twin = self._context, self._twin() if missing and not data["optimized"] else None
                data["held_twice"] = twin is not None
                data["optimizer"] = updater.name
                data["unfrozen"] = bool(names) and data["optimized"] > 0 and known.frozen.issuperset(names)
                context.note("coverage", model.name, (twin or updater).site, data)
                context.recorder.saw("optimizer coverage")
            model.has_trained = model.has_trained or any(id(p.tensor) in held for p in parameters)

    def _twin(self) -> Updater | None:
        """An optimizer that holds just what an earlier one does."""
        optimizers = sorted(self._updaters.optimizers(), key=lambda each: each.serial)
        contents = [frozenset(map(id, each.parameters())) for each in optimizers]
        return next((each for place, each in enumerate(optimizers) if contents[place] in contents[:place]), None)

    def _stand_still(self, known: _Known, names: tuple[str, ...], missing: list[Parameter]) -> bool:
        """Master weights in another precision, and updates by hand, move parameters that no optimizer holds."""
        with Unseen():
            values = readable(missing[-1].tensor)
            if values is None:
                return False
            then, known.sample = known.sample, spread_sample(values)
            again, known.suspected = known.suspected == names, names
            if not again or then is None:
                return False
            if differ(then, known.sample):
                known.reported = names
                return False
        return True

    def _describe(
        self, model: Model, parameters: list[Parameter], missing: list[Parameter], held: dict[int, Tensor]
    ) -> dict[str, Any]:
        models = self._context.models
        owned = {id(p.tensor) for other in models.alive() for p in other.parameters()}
        unowned = [list(tensor.shape) for key, tensor in held.items() if key not in owned and tensor.grad is None]
        optimized = [p.label.position for p in parameters if id(p.tensor) in held]
        shapes = [p.tensor.shape for p in parameters]
        return {
            "missing": len(missing),
            "names": [p.label.name for p in missing[:_NAMES]],
            "missing_elements": sum(p.tensor.numel() for p in missing),
            "model_elements": sum(p.tensor.numel() for p in parameters),
            "optimized": len(optimized),
            "all_upstream": bool(optimized) and all(p.label.position < min(optimized) for p in missing),
            "unregistered": any(not p.registered for p in missing),
            "held_but_unused": len(unowned),
            "in_eval_mode": all(not p.owner.training for p in missing),
            "loaded": "name_or_path" in vars(model.root() or self) or all(models.loaded.get(p.owner) for p in missing),
            "trained_before": model.has_trained and not optimized,
            "copy_of_another": any(
                other is not model and [p.tensor.shape for p in other.parameters()] == shapes
                for other in models.alive()
            ),
        }


def _gets_gradients(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.is_leaf and parameter.grad is not None
