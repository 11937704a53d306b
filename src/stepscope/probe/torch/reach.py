"""Finds layers that run and that an optimizer holds, but that the backward pass does not reach."""

from __future__ import annotations

from torch import Tensor

from stepscope.probe.faults import contained
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.models import Model
from stepscope.probe.torch.updaters import Updater, Updaters

_NAMES = 12
_TOLD = (1, 2, 3)  # The samples in a row at which an unchanged state is noted.


class Reach:
    def __init__(self, context: Context, updaters: Updaters) -> None:
        self.faults = context.faults
        self._context = context
        self._updaters = updaters

    @contained("the reach of gradients")
    def check(self, models: list[Model], updater: Updater, parameters: list[Tensor], site: str | None) -> None:
        held = set(map(id, parameters))
        for model in models:
            if all(parameter.grad is not None for parameter in parameters) and model.unreached.get(updater.serial) == (
                (),
                3,
            ):
                continue
            own = [p for p in model.parameters() if id(p.tensor) in held and p.tensor.requires_grad]
            if not own:
                continue
            reached = [p.label.position for p in own if p.tensor.grad is not None]
            missing = [
                p
                for p in own
                if p.tensor.grad is None and (not reached or p.label.name.rpartition(".")[0] in model.ran)
            ]
            names = tuple(p.label.name for p in missing)
            before, samples = model.unreached.get(updater.serial, (None, 0))
            samples = samples + 1 if names == before else 1
            model.unreached[updater.serial] = (names, min(samples, _TOLD[-1]))
            if samples not in _TOLD or (samples > 1 and not names):
                continue
            layers = {name.rpartition(".")[0] for name in names}
            cut = next((line for layer, line in model.detached.items() if layer in layers), None)
            data = {
                "missing": len(names),
                "names": names[:_NAMES],
                "reached": len(reached),
                "upstream": bool(missing) and missing[0].label.position < min(reached, default=1 << 60),
                "detached": cut is not None and missing[-1].label.position < max(reached, default=0),
                "checkpointed": any(model.ran.get(layer) for layer in layers),
                "samples": samples,
            }
            self._context.note("unreached", model.name, cut or site, data)
            self._context.publisher.budget.insist(bool(names) and samples < _TOLD[-1])

    @contained("the reach of gradients")
    def look_for_idle_optimizers(self) -> None:
        """One that never steps, although its parameters get gradients and no other optimizer holds them."""
        optimizers = self._updaters.optimizers()
        idle = [each for each in optimizers if not each.has_stepped and each.idle_since is not None]
        served = {id(p) for each in optimizers if each.has_stepped for p in each.parameters()} if idle else set()
        for updater in optimizers:
            parameters = [] if updater.has_stepped else updater.parameters()
            if not any(p.grad is not None and id(p) not in served for p in parameters):
                continue
            if updater.idle_since is None:
                updater.idle_since = self._context.publisher.steps
            else:
                data = {"serial": updater.serial, "since": updater.idle_since}
                self._context.note("idle_optimizer", updater.name, updater.site, data)
